"""The runs' scores against each setting that is swept or differs."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from hf_clm.report.axes import Axis, Tick, category_axis, linear_axis, log_axis
from hf_clm.report.charts import Dot, Figure, Mark
from hf_clm.report.differences import is_bookkeeping, natural_order
from hf_clm.report.states import State
from hf_clm.report.study import Study
from hf_clm.system.types import Json

_RATIO_FOR_LOG_SCALE = 8  # of a setting's highest value to its lowest
_CHARACTERS_ACROSS = 56  # as many as fit below a chart
_LEAST_TICK_DISTANCE = 0.13  # of the axis
_OUTLIER_FACTOR = 6  # times the distance from the best score to the median


def score_figures(study: Study, marks: Sequence[Mark]) -> Iterator[Figure]:
    """`marks` has one for each entry. A line joins the runs that differ in nothing but the chart's setting."""
    scores = [entry.score.value for entry in study.entries if entry.score]  # Their entries come first.
    if len(scores) < 2:
        return
    entries = study.entries[: len(scores)]
    labels = {}
    for key, all_labels in study.setting_labels().items():
        if len(set(all_labels[: len(scores)])) > 1 and (key in study.swept_keys or not is_bookkeeping(key)):
            labels[key] = all_labels[: len(scores)]
    companions = _companions(labels, study.swept_keys)
    y = _score_axis(scores, study)
    for key in companions:
        values = [entry.settings[key] for entry in entries]
        if all(_is_number(value) for value in values):
            figure = Figure(f"Score by {key}", _number_axis(key, values, labels[key], study), y)
            places = values
        else:
            figure, places = _of_categories(key, values, labels[key], y)
        if companions[key]:
            figure.remarks.append(f"These change with it: {', '.join(companions[key])}.")

        alike = defaultdict(list)
        for number, entry in enumerate(entries):
            label = f"{marks[number].label}\n{key}: {labels[key][number]}\nscore: {scores[number]:.5g}"
            dot = Dot(marks[number]._replace(label=label), x=places[number], y=scores[number])
            dot.is_hollow = entry.run.state not in (State.FINISHED, State.STOPPED_EARLY, State.EVALUATION_ONLY)
            figure.dots.append(dot)
            if not dot.is_hollow:
                other_settings = tuple(labels[other][number] for other in companions if other != key)
                alike[entry.group, other_settings].append(dot)
        for dots in alike.values():
            if len({dot.x for dot in dots}) == len(dots) > 1:
                figure.links.append(sorted(dots, key=lambda dot: dot.x))
        yield figure


def _companions(labels: dict[str, list[str]], swept_keys: list[str]) -> dict[str, list[str]]:
    """The keys that get a chart, each with those that divide the runs in the same way and would only repeat it."""
    companions: dict[str, list[str]] = {}
    first_key_by_division: dict[tuple[int, ...], str] = {}
    for key, by_run in labels.items():
        division = tuple(by_run.index(label) for label in by_run)
        first_key = first_key_by_division.setdefault(division, key)
        # Two keys that have another value in each run divide them alike, but may put them in other orders.
        is_different_in_each = len(set(by_run)) == len(by_run) > 2
        if key == first_key or key in swept_keys or is_different_in_each:
            companions[key] = []
        else:
            companions[first_key].append(key)
    return companions


def _is_number(value: Json) -> bool:
    return type(value) in (int, float)


def _score_axis(scores: list[float], study: Study) -> Axis:
    """A diverged run's loss would press all others into one line, so it is shown at the edge."""
    low, high = min(scores), max(scores)
    if not study.metric.greater_is_better and len(scores) > 2:
        limit = low + max(_OUTLIER_FACTOR * (statistics.median(scores) - low), 0.1 * abs(low))
        high = max(score for score in scores if score <= limit)
    return linear_axis(low, high, title=study.metric.name)


def _number_axis(key: str, values: list[float], labels: list[str], study: Study) -> Axis:
    low, high = min(values), max(values)
    wants_log = key in study.log_keys or key.endswith("learning_rate") or high >= _RATIO_FOR_LOG_SCALE * low
    axis = log_axis(low, high, title=key) if low > 0 and wants_log else linear_axis(low, high, title=key)
    # A grid's own values say more than round ones, where there is room for them.
    ticks = sorted({Tick(value, label) for value, label in zip(values, labels, strict=True)})
    places = axis.share([tick.value for tick in ticks])
    if min(places[1:] - places[:-1]) >= _LEAST_TICK_DISTANCE:
        return dataclasses.replace(axis, ticks=ticks)
    return axis


def _of_categories(key: str, values: list[Json], labels: list[str], y: Axis) -> tuple[Figure, list[float]]:
    """The figure without its dots, and each run's place across it. Long names are listed below the chart."""
    value_of = dict(zip(labels, values, strict=True))
    categories = sorted(value_of, key=natural_order)
    categories.sort(key=lambda label: value_of[label] if _is_number(value_of[label]) else 0)
    names = ["not set" if value_of[label] is None else label for label in categories]
    remarks = []
    if len(names) * (max(map(len, names)) + 1) > _CHARACTERS_ACROSS:
        letters = [_letters(index) for index in range(len(names))]
        remarks = [f"{letter}: {name}" for letter, name in zip(letters, names, strict=True)]
        names = letters
    figure = Figure(f"Score by {key}", category_axis(names, title=key), y, remarks=remarks)
    return figure, [categories.index(label) for label in labels]


def _letters(index: int) -> str:
    rounds, letter = divmod(index, 26)
    return f"{chr(ord('A') + letter)}{rounds or ''}"
