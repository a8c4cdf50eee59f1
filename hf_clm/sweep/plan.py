"""The table that describes a sweep before its first trial."""

from collections import Counter

from hf_clm.report.scores import Metric
from hf_clm.sweep.mirror import SweepMirror
from hf_clm.sweep.placement import Slot
from hf_clm.sweep.request import shown
from hf_clm.sweep.space import Choices, Range
from hf_clm.sweep.trials import Trials
from hf_clm.system import console


def show(trials: Trials, metric: Metric, slots: list[Slot], mirror: SweepMirror | None = None) -> None:
    request = trials.request
    rows = [(dimension.key, _span_in_words(dimension.span)) for dimension in request.space]
    rows += [
        ("Trials", _trials_in_words(trials)),
        ("Score", f"{metric.name}, the {'higher' if metric.greater_is_better else 'lower'} the better"),
        ("At a time", _slots_in_words(slots)),
        ("Folder", str(trials.folder)),
    ]
    if mirror:
        rows.append(("Mirror", str(mirror.storage)))
    console.table("Sweep", rows)


def _span_in_words(span: Choices | Range) -> str:
    if isinstance(span, Choices):
        has_long_values = any(isinstance(value, list | dict) for value in span.values)
        return ("\n" if has_long_values else ", ").join(map(shown, span.values))
    text = f"{'whole numbers ' if span.is_integer else ''}from {span.low} to {span.high}"
    if span.step:
        return f"{text}, in steps of {span.step}"
    return f"{text}, on a {'logarithmic' if span.log else 'linear'} scale"


def _trials_in_words(trials: Trials) -> str:
    request = trials.request
    text = f"a grid of {len(trials.wanted)}" if request.is_grid else f"{request.trial_count}, chosen by Optuna"
    if request.prunes:
        text += ", with pruning"
    states = Counter(trial.state for trial in trials.wanted if trial.state != "waiting")
    if states:
        text += f"; {', '.join(f'{count} {state}' for state, count in states.items())} already"
    if outside := len(trials.all) - len(trials.wanted):
        text += f"; {outside} more from an earlier grid"
    return text


def _slots_in_words(slots: list[Slot]) -> str:
    text = f"{console.plural(len(slots), 'trial')}, on {'; '.join(dict.fromkeys(map(str, slots)))}"
    return text if slots[0].processes == 1 else f"{text}, with {slots[0].processes} processes each"
