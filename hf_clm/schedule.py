"""OneCycle-linear and its beta1 cycle, as a function of the step, and how any schedule goes on after a resume."""

import inspect
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION, GreedyLR

from hf_clm.config.args_file import to_json_value
from hf_clm.config.recipe import Recipe
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.config.training_options import OurChoice
from hf_clm.errors import first_line

FOLLOW_SCORES = (ReduceLROnPlateau, GreedyLR)  # these step after each evaluation, from the rate that they find
_FROM_THE_RUN = ("optimizer", "last_epoch", "num_warmup_steps", "num_training_steps")
_EXAMPLES = {
    "warmup_stable_decay": '{"num_decay_steps": 100}',
    "cosine_with_min_lr": '{"min_lr_rate": 0.1}',
    "cosine_warmup_with_min_lr": '{"min_lr_rate": 0.1}',
}


class OneCycleLinear(LRScheduler):
    """From lr/25 up to lr over the first 1% of steps, then down to lr/250, while beta1 goes 0.95 → 0.85 → 0.95.

    Above 100 steps it equals torch's OneCycleLR with these settings. Below, where that one fails, it warms up for
    one step. `warmup_steps` replaces `pct_start`. `max_lr` defaults to the optimizer's own rate.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        *,
        max_lr: float | None = None,
        warmup_steps: int | None = None,
        cycle_beta1: bool = True,
        pct_start: float = 0.01,
        div_factor: float = 25.0,
        final_div_factor: float = 10.0,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
    ) -> None:
        self.optimizer, self.total_steps, self.cycle_beta1 = optimizer, total_steps, cycle_beta1
        self.base_lrs = [
            group.get("initial_lr", group["lr"]) if max_lr is None else max_lr for group in optimizer.param_groups
        ]
        self.first, self.last = 1 / div_factor, 1 / div_factor / final_div_factor
        self.momentum = max_momentum, base_momentum
        self.peak = pct_start * total_steps - 1 if warmup_steps is None else warmup_steps - 1
        if self.peak <= 0:
            self.peak = float(total_steps >= 3 and warmup_steps != 0)
        self.seek(0)

    def at(self, step: int) -> tuple[float, float]:
        """The share of the top rate, and beta1, for the update that follows `step` finished ones."""
        high, low = self.momentum
        if step < self.peak:
            risen = step / self.peak
            return self.first + (1 - self.first) * risen, high + (low - high) * risen
        fallen = min(1.0, (step - self.peak) / max(self.total_steps - 1 - self.peak, 1e-9))
        return 1 + (self.last - 1) * fallen, low + (high - low) * fallen

    def seek(self, step: int) -> None:
        self.last_epoch = step
        share, beta1 = self.at(step)
        for group, top in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["initial_lr"], group["lr"] = top, top * share
            if self.cycle_beta1 and "betas" in group:
                group["betas"] = (beta1, *group["betas"][1:])

    def step(self, epoch: int | None = None) -> None:
        self.seek(self.last_epoch + 1 if epoch is None else epoch)

    def get_lr(self) -> list[Any]:
        return [top * self.at(self.last_epoch)[0] for top in self.base_lrs]

    get_last_lr = get_lr

    def state_dict(self) -> dict[str, Any]:
        """Only the step, so that a resumed run can be longer or have another rate."""
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seek(state_dict["last_epoch"])


def onecycle(args: ClmTrainingArguments, recipe: Recipe, optimizer: Optimizer, steps: int) -> OneCycleLinear:
    """The top rate is the optimizer's, since a user's own optimizer may have one for each group."""
    return OneCycleLinear(
        optimizer,
        steps,
        warmup_steps=None if recipe.warmup is None else args.get_warmup_steps(steps),
        cycle_beta1=bool(args.cycle_beta1),
        **(args.lr_scheduler_kwargs or {}),
    )


def parameters_of(name: str) -> list[str]:
    """What the schedule of this `lr_scheduler_type` is built from."""
    classes = {OurChoice.ONECYCLE: OneCycleLinear, "reduce_lr_on_plateau": ReduceLROnPlateau, "greedy": GreedyLR}
    return list(inspect.signature(classes.get(name) or TYPE_TO_SCHEDULER_FUNCTION[name]).parameters)


def explain_failure(args: ClmTrainingArguments, error: Exception) -> str:
    name, shape = to_json_value(args.lr_scheduler_type), args.lr_scheduler_kwargs
    if not shape and name in _EXAMPLES:
        return f"lr_scheduler_type {name} needs lr_scheduler_kwargs, such as {_EXAMPLES[name]}."
    stated = f" with lr_scheduler_kwargs {shape}" if shape else ""
    taken = ", ".join(key for key in parameters_of(name) if key not in _FROM_THE_RUN) or "no keys"
    return (
        f"lr_scheduler_type {name} fails{stated}: {first_line(error)}. "
        f"Check learning_rate, warmup_steps and lr_scheduler_kwargs, which takes {taken}."
    )


def align(scheduler: Any, step: int) -> None:
    """Trainer holds a schedule back on a step that loss scaling skips. Ours is a function of the step alone."""
    scheduler = getattr(scheduler, "scheduler", scheduler)
    if isinstance(scheduler, OneCycleLinear):
        scheduler.seek(step)


def reach_each_layer(optimizer: Optimizer) -> None:
    """A layer-wise optimizer holds an optimizer for each parameter, and a schedule sets only the holder's rate."""
    for own in getattr(optimizer, "optimizer_dict", {}).values():
        for group in own.param_groups:
            group["lr"] = optimizer.param_groups[0]["lr"]


def move_to(scheduler: Any, step: int) -> None:
    """For a schedule that is a function of the step: ours, a LambdaLR, or one of DeepSpeed's."""
    if isinstance(scheduler, LambdaLR):
        scheduler.last_epoch = step - 1
        scheduler.step()
    else:
        scheduler.step(step)


def restart(scheduler: Any, learning_rate: float | None, stored_rate: float | None = None) -> None:
    """A restored schedule brings the rate that it was stored under, and the value that it had under the old length.

    Without a `learning_rate`, the stored one stays.
    """
    scheduler = getattr(scheduler, "scheduler", scheduler)
    if isinstance(scheduler, OneCycleLinear):
        return
    if isinstance(scheduler, LambdaLR):
        if learning_rate is not None and len(set(scheduler.base_lrs)) == 1:
            scheduler.base_lrs = [learning_rate] * len(scheduler.base_lrs)
        move_to(scheduler, scheduler.last_epoch)
    elif hasattr(scheduler, "last_batch_iteration"):  # one of DeepSpeed's
        move_to(scheduler, scheduler.last_batch_iteration)
    elif learning_rate is not None and stored_rate not in (None, learning_rate):
        _rescale(scheduler, learning_rate, stored_rate)


def _rescale(scheduler: Any, learning_rate: float, stored_rate: float | None) -> None:
    """For a schedule that goes on from its last rate. The cuts that it has made so far still hold."""

    def scaled(rate: float) -> float:
        return learning_rate * (rate / stored_rate) if stored_rate else learning_rate

    for group in scheduler.optimizer.param_groups:
        group["lr"] = scaled(group["lr"])
    state = scheduler.state_dict()
    for key in {"base_lrs", "_last_lr", "_init_lrs"} & state.keys():
        state[key] = [scaled(rate) for rate in state[key]]
    scheduler.load_state_dict(state)
