"""Asking Optuna for the next trial's values, and whether to prune one.

Each question gets a new study in memory, made from the trials' own folders. So there is no second record that a kill
could leave out of step, and a sweep that was stopped chooses what it would have chosen anyway.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from hf_clm.sweep.space import Choices, Dimension, Range, Space
from hf_clm.system.sweep_record import Trial
from hf_clm.system.types import Json, JsonObject

_RANDOM_TRIALS = 5  # before TPE takes over
_FINISHED_BEFORE_PRUNING = 3
_WHOLE_RUN = 1000  # Optuna counts steps in whole numbers, so progress is in thousandths.
_PROGRESS_BEFORE_PRUNING = 200
# For values that no trial has yet, TPE is asked this often, and then chance is.
_ATTEMPTS_WITH_TPE = 5
_ATTEMPTS = 1000
_DIGITS = 3


class Curve(NamedTuple):
    """A trial's scores, each with the share of the run that was done. Trials may differ in their number of steps."""

    progress: list[float]
    scores: list[float]


def suggest(
    space: Space, trials: Sequence[Trial], scores: dict[str, float], *, greater_is_better: bool
) -> JsonObject | None:
    """Values that no trial has, or None if there are no more. `scores` has those of the finished trials, by name."""
    distributions = {dimension.key: _distribution(dimension.span) for dimension in space}
    study = _study(greater_is_better)
    for trial in trials:
        parameters = {dimension.key: _parameter(dimension, trial.values[dimension.key]) for dimension in space}
        if None in parameters.values():  # It is from before the user narrowed the sweep.
            continue
        score = scores.get(trial.name)
        if score is not None:
            state = TrialState.COMPLETE
        else:  # TPE keeps away from where trials were pruned, and would learn nothing from one that it knew as failed.
            state = TrialState.PRUNED if trial.has_ended else TrialState.RUNNING
        study.add_trial(optuna.create_trial(state=state, value=score, params=parameters, distributions=distributions))

    taken = [{key: trial.values[key] for key in distributions} for trial in trials]
    for attempt in range(_ATTEMPTS):
        seed = len(trials) * _ATTEMPTS + attempt
        if attempt < _ATTEMPTS_WITH_TPE:
            study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        else:
            study.sampler = optuna.samplers.RandomSampler(seed=seed)
        drawn = study.ask(distributions).params
        values = {dimension.key: _value(dimension.span, drawn[dimension.key]) for dimension in space}
        if values not in taken:
            return values
    return None


def should_prune(curve: Curve, finished: Sequence[Curve], *, greater_is_better: bool) -> bool:
    """Whether its best score so far is worse than the median of the finished trials at the same point of their runs."""
    now = curve.progress[-1]
    study = _study(greater_is_better)
    for other in finished:
        if other.progress and other.progress[0] <= now <= other.progress[-1]:
            score = float(np.interp(now, other.progress, other.scores))
            study.add_trial(optuna.create_trial(value=0.0, intermediate_values={round(now * _WHOLE_RUN): score}))
    so_far = {round(progress * _WHOLE_RUN): score for progress, score in zip(*curve, strict=True)}
    pruner = optuna.pruners.MedianPruner(_FINISHED_BEFORE_PRUNING, n_warmup_steps=_PROGRESS_BEFORE_PRUNING)
    return pruner.prune(study, optuna.create_trial(state=TrialState.RUNNING, intermediate_values=so_far))


def _study(greater_is_better: bool) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(direction="maximize" if greater_is_better else "minimize")


def _distribution(span: Choices | Range) -> BaseDistribution:
    if isinstance(span, Choices):  # Optuna gets each value's place, since a value may be a list or a mapping.
        return CategoricalDistribution(range(len(span.values)))
    if span.is_integer:
        return IntDistribution(int(span.low), int(span.high), log=span.log, step=int(span.step or 1))
    return FloatDistribution(span.low, span.high, log=span.log, step=span.step)


def _parameter(dimension: Dimension, value: Json) -> float | None:
    """What Optuna knows the value as. None if it is outside of the dimension."""
    span = dimension.span
    if isinstance(span, Choices):
        return span.values.index(value) if value in span.values else None
    if type(value) not in (int, float) or not span.low <= value <= span.high:
        return None
    if step := span.step or int(span.is_integer):
        steps = (value - span.low) / step
        if not math.isclose(steps, round(steps), abs_tol=1e-9):
            return None
    return value


def _value(span: Choices | Range, parameter: float) -> Json:
    """A number is cut to a few digits, so that the table shows all of it. A narrow range gets more."""
    if isinstance(span, Choices):
        return span.values[int(parameter)]
    if span.is_integer:
        return int(parameter)
    if span.step:
        return float(f"{parameter:.12g}")
    digits = _DIGITS + math.ceil(math.log10(max(1.0, abs(parameter) / (span.high - span.low))))
    return min(max(float(f"{parameter:.{digits}g}"), span.low), span.high)
