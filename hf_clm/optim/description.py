"""What an optimizer and its scheduler do, read from the objects and put in words."""

import copy
import itertools
import warnings
from typing import NamedTuple

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from hf_clm.schedule import FOLLOW_SCORES, OneCycleLinear

_GRID = 256  # steps that are tried at a time in the search for the highest rate


class Update(NamedTuple):
    """The settings of one optimizer step, counted from 1."""

    step: int
    rate: float
    beta1: float | None

    @classmethod
    def of(cls, optimizer: Optimizer, step: int) -> "Update":
        groups = optimizer.param_groups
        beta1 = next((float(group["betas"][0]) for group in groups if "betas" in group), None)
        return cls(step, float(groups[0]["lr"]), beta1)


class Course(NamedTuple):
    """A stretch of steps, by its ends and the first step with its highest rate."""

    first: Update
    peak: Update
    last: Update

    def followed_by(self, update: Update) -> "Course":
        return Course(self.first, update if update.rate > self.peak.rate else self.peak, update)


class Forecast:
    """Asks a copy of a scheduler about any step. The scheduler has taken `done` steps, and is left as it is."""

    def __init__(self, optimizer: Optimizer, scheduler: LRScheduler, done: int) -> None:
        self.optimizer, self.scheduler = optimizer, scheduler
        self.next = Update.of(optimizer, done + 1)
        self.follows_scores = isinstance(scheduler, FOLLOW_SCORES)
        self._twin = copy.copy(scheduler)
        self._twin.optimizer = Optimizer([{**group, "params": []} for group in optimizer.param_groups], {})
        # DeepSpeed's schedulers count under another name and from -1, and loss scaling may have held a count back.
        count = getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", done))
        self._lag = 0 if isinstance(scheduler, OneCycleLinear) else done - count

    def scheduled(self, step: int) -> Update:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch advises against naming the step
            self._twin.step(step - 1 - self._lag)
        return Update.of(self._twin.optimizer, step)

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
        low, high = self.next.step, last_step
        while True:
            steps = np.unique(np.linspace(low, high, _GRID).round().astype(int)).tolist()
            best = int(np.argmax([self.at(step).rate for step in steps]))
            if high - low < _GRID:
                return Course(self.next, self.at(steps[best]), self.at(last_step))
            low, high = steps[max(0, best - 1)], steps[min(len(steps) - 1, best + 1)]


def schedule_name(scheduler: LRScheduler, setting: str | None) -> str:
    """`setting` is the lr_scheduler_type that it was built from, if it was."""
    if isinstance(scheduler, OneCycleLinear):
        return "onecycle"
    if setting not in (None, "onecycle") and isinstance(scheduler, (LambdaLR, *FOLLOW_SCORES)):
        return str(setting)
    return type(scheduler).__name__


def describe_rates(course: Course) -> str:
    first, peak, last = course
    parts = [f"{first.rate:.4g} at step {first.step:,}"]
    if peak.step > first.step:
        parts.append(f"up to {peak.rate:.4g} at step {peak.step:,}")
    if last.step > peak.step:
        parts.append(f"{'down to' if last.rate < peak.rate else 'and'} {last.rate:.4g} at step {last.step:,}")
    return ", ".join(parts)


def decayed_parameters(optimizer: Optimizer, if_not_all: str) -> str:
    groups = [group for group in optimizer.param_groups if group["params"]]
    return "every parameter" if all(group.get("weight_decay") for group in groups) else if_not_all


def describe_optimizer(name: str, optimizer: Optimizer, course: Course, decayed: str) -> str:
    groups = [group for group in optimizer.param_groups if group["params"]]
    parts = [name]
    if betas := next((group["betas"] for group in groups if "betas" in group), None):
        values = [f"{update.beta1:.4g}" for update in course if update.beta1 is not None]
        parts.append("beta1 " + " → ".join(value for value, _ in itertools.groupby(values)))
        parts += [f"beta{number} {beta:g}" for number, beta in enumerate(betas[1:], 2)]
    if momentum := next((group["momentum"] for group in groups if group.get("momentum")), None):
        parts.append(f"momentum {momentum:g}")
    decays = dict.fromkeys(f"{group['weight_decay']:g}" for group in groups if group.get("weight_decay"))
    parts.append(f"decay {' and '.join(decays)} on {decayed}" if decays else "no decay")
    return ", ".join(parts)
