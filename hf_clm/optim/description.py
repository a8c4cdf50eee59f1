"""What an optimizer and its scheduler do, read from the objects and put in words."""

import copy
import itertools
import warnings
from typing import Any, NamedTuple, Self

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from hf_clm.schedule import FOLLOW_SCORES, OneCycleLinear, deepspeeds_count

_GRID = 256  # The search for the highest rate tries this many steps at a time.


class Update(NamedTuple):
    """The settings of one optimizer step, counted from 1."""

    step: int
    rate: float
    beta1: float | None

    @classmethod
    def of(cls, optimizer: Optimizer, step: int) -> Self:
        betas = _first_setting(optimizer.param_groups, "betas")
        beta1 = float(betas[0]) if betas else None
        return cls(step, float(optimizer.param_groups[0]["lr"]), beta1)


class Course(NamedTuple):
    """A stretch of steps, by its ends and the first step with its highest rate."""

    first: Update
    peak: Update
    last: Update

    def followed_by(self, update: Update) -> "Course":
        peak = update if update.rate > self.peak.rate else self.peak
        return Course(self.first, peak, update)


class Forecast:
    """Asks a copy of a scheduler about any step. The scheduler has taken `done` steps, and is left as it is."""

    def __init__(self, optimizer: Optimizer, scheduler: LRScheduler, done: int) -> None:
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.next = Update.of(optimizer, done + 1)
        self.follows_scores = isinstance(scheduler, FOLLOW_SCORES)
        self._copy = copy.copy(scheduler)
        self._copy.optimizer = Optimizer([{**group, "params": []} for group in optimizer.param_groups], {})
        self._lag = _lag(scheduler, done)

    def scheduled(self, step: int) -> Update:
        """What the schedule gives this step, be it past or still to come."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch advises against naming the step.
            self._copy.step(step - 1 - self._lag)
        return Update.of(self._copy.optimizer, step)

    def skip_to(self, done: int) -> None:
        """Go on as if this many steps had been taken."""
        if not self.follows_scores and done >= self.next.step:
            self.next = self.scheduled(done + 1)

    def at(self, step: int) -> Update:
        """The optimizer holds the next step's settings already."""
        return self.next if step == self.next.step else self.scheduled(step)

    def until(self, last_step: int) -> Course:
        if self.follows_scores or last_step <= self.next.step:
            return Course(self.next, self.next, self.next)
        return Course(self.next, self._peak_between(self.next.step, last_step), self.at(last_step))

    def _peak_between(self, first_step: int, last_step: int) -> Update:
        """A run may have millions of steps, so this tries a grid of them, and then a finer one around the best."""
        steps = np.unique(np.linspace(first_step, last_step, _GRID).round().astype(int)).tolist()
        best = int(np.argmax([self.at(step).rate for step in steps]))
        has_tried_every_step = last_step - first_step < _GRID
        if has_tried_every_step:
            return self.at(steps[best])
        return self._peak_between(steps[max(0, best - 1)], steps[min(len(steps) - 1, best + 1)])


def _lag(scheduler: LRScheduler, done: int) -> int:
    """How far the scheduler's own count is behind the run's. Loss scaling holds it back on each step that it skips."""
    if isinstance(scheduler, OneCycleLinear):  # `schedule.align` keeps it in step.
        return 0
    count = getattr(scheduler, "last_epoch", deepspeeds_count(scheduler))
    return 0 if count is None else done - count


def schedule_name(scheduler: LRScheduler, setting: str | None) -> str:
    """`setting` is the lr_scheduler_type that it was built from, if it was."""
    if isinstance(scheduler, OneCycleLinear):
        return "onecycle"
    is_one_of_trainers = isinstance(scheduler, (LambdaLR, *FOLLOW_SCORES))
    if is_one_of_trainers and setting is not None and setting != "onecycle":
        return setting
    return type(scheduler).__name__


def describe_rates(course: Course) -> str:
    first, peak, last = course
    phrases = [_rate_and_step(first)]
    if peak.step > first.step:
        phrases.append(f"up to {_rate_and_step(peak)}")
    if last.step > peak.step:
        direction = "down to" if last.rate < peak.rate else "and"
        phrases.append(f"{direction} {_rate_and_step(last)}")
    return ", ".join(phrases)


def _rate_and_step(update: Update) -> str:
    return f"{update.rate:.4g} at step {update.step:,}"


def decayed_parameters(optimizer: Optimizer, if_not_all: str) -> str:
    if all(group.get("weight_decay") for group in _groups_in_use(optimizer)):
        return "every parameter"
    return if_not_all


def describe_optimizer(name: str, optimizer: Optimizer, course: Course, decayed: str) -> str:
    groups = _groups_in_use(optimizer)
    phrases = [name]
    if betas := _first_setting(groups, "betas"):
        beta1_values = [f"{update.beta1:.4g}" for update in course if update.beta1 is not None]
        without_repeats = [value for value, _ in itertools.groupby(beta1_values)]
        phrases.append("beta1 " + " → ".join(without_repeats))
        for number, beta in enumerate(betas[1:], start=2):
            phrases.append(f"beta{number} {beta:g}")
    if momentum := _first_setting(groups, "momentum"):
        phrases.append(f"momentum {momentum:g}")
    distinct_decays = dict.fromkeys(f"{group['weight_decay']:g}" for group in groups if group.get("weight_decay"))
    if distinct_decays:
        phrases.append(f"decay {' and '.join(distinct_decays)} on {decayed}")
    else:
        phrases.append("no decay")
    return ", ".join(phrases)


def _groups_in_use(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [group for group in optimizer.param_groups if group["params"]]


def _first_setting(groups: list[dict[str, Any]], key: str) -> Any:
    """The groups may belong to different optimizers, as under Muon, and so have different keys."""
    for group in groups:
        if group.get(key):
            return group[key]
    return None
