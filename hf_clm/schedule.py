"""OneCycle-linear and its beta1 cycle, as a function of the step, and how any schedule goes on after a resume."""

import inspect
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from transformers import SchedulerType, get_scheduler
from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION, GreedyLR

from hf_clm.config.args_file import to_json_value
from hf_clm.config.recipe import Recipe
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.config.training_options import OurChoice
from hf_clm.errors import first_line
from hf_clm.system.types import JsonObject

Rate = TypeVar("Rate")

FOLLOW_SCORES = (ReduceLROnPlateau, GreedyLR)  # These step after each evaluation, from the rate that they find.
# The key that marks a parameter group whose top rate is embedding_learning_rate. Checkpoints store it.
OWN_RATE = "embeddings"
_PARAMETERS_FROM_THE_RUN = ("optimizer", "last_epoch", "num_warmup_steps", "num_training_steps")
# For each schedule that cannot do without lr_scheduler_kwargs.
_EXAMPLE_KWARGS = {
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
        self.optimizer = optimizer
        self.total_steps = total_steps
        self.cycle_beta1 = cycle_beta1
        self.base_lrs = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
        if max_lr is not None:
            self.base_lrs = _with_main_rates_changed(self.base_lrs, optimizer, lambda _: max_lr)
        # These two are shares of the top rate.
        self._first_share = 1 / div_factor
        self._last_share = 1 / div_factor / final_div_factor
        self._beta1_at_the_ends = max_momentum
        self._beta1_at_the_peak = base_momentum
        self._peak_step = _peak_step(total_steps, warmup_steps, pct_start)
        self.seek(0)

    def at(self, step: int) -> tuple[float, float]:
        """The share of the top rate, and beta1, for the update that follows `step` finished ones."""
        if step < self._peak_step:
            risen = step / self._peak_step
            share = _between(self._first_share, 1, risen)
            beta1 = _between(self._beta1_at_the_ends, self._beta1_at_the_peak, risen)
        else:
            falling_steps = max(self.total_steps - 1 - self._peak_step, 1e-9)
            fallen = min(1.0, (step - self._peak_step) / falling_steps)
            share = _between(1, self._last_share, fallen)
            beta1 = _between(self._beta1_at_the_peak, self._beta1_at_the_ends, fallen)
        return share, beta1

    def seek(self, step: int) -> None:
        self.last_epoch = step  # torch's schedulers say "epoch" for a step.
        share, beta1 = self.at(step)
        for group, top_rate in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["initial_lr"] = top_rate
            group["lr"] = top_rate * share
            if self.cycle_beta1 and "betas" in group:
                group["betas"] = (beta1, *group["betas"][1:])

    def step(self, epoch: int | None = None) -> None:
        self.seek(self.last_epoch + 1 if epoch is None else epoch)

    def get_lr(self) -> list[float | Tensor]:
        share, _ = self.at(self.last_epoch)
        return [top_rate * share for top_rate in self.base_lrs]

    get_last_lr = get_lr

    def state_dict(self) -> dict[str, int]:
        """Only the step, so that a resumed run can be longer or have another rate."""
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.seek(state_dict["last_epoch"])


def _with_main_rates_changed(rates: Sequence[Rate], optimizer: Optimizer, change: Callable[[Rate], Rate]) -> list[Rate]:
    """`rates` has one for each group. Those of the embeddings, where they have their own, stay."""
    with_own_rate = _groups_with_own_rate(optimizer)
    return [rate if number in with_own_rate else change(rate) for number, rate in enumerate(rates)]


def _groups_with_own_rate(optimizer: Optimizer) -> set[int]:
    return {number for number, group in enumerate(optimizer.param_groups) if group.get(OWN_RATE)}


def _peak_step(total_steps: int, warmup_steps: int | None, pct_start: float) -> float:
    """Counted from 0. As in torch's OneCycleLR, it may lie between two steps."""
    rising_steps = pct_start * total_steps if warmup_steps is None else warmup_steps
    if rising_steps > 1:
        return rising_steps - 1
    # A rise and a fall need three steps between them.
    if warmup_steps == 0 or total_steps < 3:
        return 0.0
    return 1.0


def _between(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


# Building a schedule from the settings


def warmup_steps(args: ClmTrainingArguments, recipe: Recipe, steps: int) -> int | None:
    """The warm-up's length in a run of `steps`, counted as Trainer counts it. None leaves it to the schedule."""
    if recipe.warmup is None:
        return None
    return args.get_warmup_steps(steps)


def onecycle(args: ClmTrainingArguments, recipe: Recipe, optimizer: Optimizer, steps: int) -> OneCycleLinear:
    """The top rate is the optimizer's, since a user's own optimizer may have one for each group."""
    return OneCycleLinear(
        optimizer,
        steps,
        warmup_steps=warmup_steps(args, recipe, steps),
        cycle_beta1=bool(args.cycle_beta1),
        **kwargs_of(args),
    )


def from_arguments(args: ClmTrainingArguments, recipe: Recipe, *, optimizer: Optimizer, steps: int) -> LRScheduler:
    """The scheduler that a ClmTrainer would build."""
    if args.lr_scheduler_type == OurChoice.ONECYCLE:
        return onecycle(args, recipe, optimizer=optimizer, steps=steps)
    return get_scheduler(
        name_of(args),
        optimizer,
        num_warmup_steps=warmup_steps(args, recipe, steps) or 0,
        num_training_steps=steps,
        scheduler_specific_kwargs=kwargs_of(args),
    )


def name_of(args: ClmTrainingArguments) -> str:
    return to_json_value(args.lr_scheduler_type)


def kwargs_of(args: ClmTrainingArguments) -> JsonObject:
    """They may be given as JSON text, which the arguments parse when they are made."""
    return cast(JsonObject, args.lr_scheduler_kwargs or {})


def parameters_of(name: str) -> list[str]:
    """What the schedule of this `lr_scheduler_type` is built from."""
    # Trainer's functions for the last two only hand their keywords on to these classes.
    classes = {OurChoice.ONECYCLE: OneCycleLinear, "reduce_lr_on_plateau": ReduceLROnPlateau, "greedy": GreedyLR}
    builder = classes.get(name) or TYPE_TO_SCHEDULER_FUNCTION[SchedulerType(name)]
    return list(inspect.signature(cast(Callable[..., object], builder)).parameters)


def explain_failure(args: ClmTrainingArguments, error: Exception) -> str:
    name = name_of(args)
    kwargs = kwargs_of(args)
    if not kwargs and name in _EXAMPLE_KWARGS:
        return f"lr_scheduler_type {name} needs lr_scheduler_kwargs, such as {_EXAMPLE_KWARGS[name]}."
    stated = f" with lr_scheduler_kwargs {kwargs}" if kwargs else ""
    known_keys = ", ".join(key for key in parameters_of(name) if key not in _PARAMETERS_FROM_THE_RUN)
    return (
        f"lr_scheduler_type {name} fails{stated}: {first_line(error)}. "
        f"Check learning_rate, warmup_steps and lr_scheduler_kwargs, which takes {known_keys or 'no keys'}."
    )


# Moving a schedule. These take the scheduler itself, without accelerate's wrapper.


def align(scheduler: LRScheduler, step: int) -> None:
    """Trainer holds a schedule back on a step that loss scaling skips. Ours is a function of the step alone."""
    if isinstance(scheduler, OneCycleLinear):
        scheduler.seek(step)


def reach_each_layer(optimizer: Optimizer) -> None:
    """A layer-wise optimizer holds an optimizer for each parameter, and a schedule sets only the holder's rate."""
    for layers_optimizer in getattr(optimizer, "optimizer_dict", {}).values():
        for group in layers_optimizer.param_groups:
            group["lr"] = optimizer.param_groups[0]["lr"]


def deepspeeds_count(scheduler: LRScheduler) -> int | None:
    """DeepSpeed's schedulers count their steps under another name than torch's, and from -1. None for any other."""
    return getattr(scheduler, "last_batch_iteration", None)


def is_function_of_step(scheduler: LRScheduler) -> bool:
    return isinstance(scheduler, LambdaLR | OneCycleLinear) or deepspeeds_count(scheduler) is not None


def move_to(scheduler: LRScheduler, step: int) -> None:
    """For a schedule that `is_function_of_step`."""
    if isinstance(scheduler, LambdaLR):
        scheduler.last_epoch = step - 1
        scheduler.step()
    else:
        scheduler.step(step)


def restart(scheduler: LRScheduler, learning_rate: float | None, stored_rate: float | None = None) -> None:
    """A restored schedule brings the rate that it was stored under, and the value that it had under the old length.

    Without a `learning_rate`, the stored one stays.
    """
    if isinstance(scheduler, OneCycleLinear):  # It stores neither.
        return
    count = deepspeeds_count(scheduler)
    if isinstance(scheduler, LambdaLR):
        with_own_rate = _groups_with_own_rate(scheduler.optimizer)
        main_rates = {rate for number, rate in enumerate(scheduler.base_lrs) if number not in with_own_rate}
        if learning_rate is not None and len(main_rates) == 1:
            scheduler.base_lrs = _with_main_rates_changed(
                scheduler.base_lrs, scheduler.optimizer, lambda _: learning_rate
            )
        move_to(scheduler, scheduler.last_epoch)
    elif count is not None:
        move_to(scheduler, count)
    elif learning_rate is not None and stored_rate is not None and stored_rate != learning_rate:
        _rescale(scheduler, learning_rate, stored_rate)


def _rescale(scheduler: LRScheduler, learning_rate: float, stored_rate: float) -> None:
    """For a schedule that goes on from its last rate. The cuts that it has made so far still hold."""

    def scaled(rate: float) -> float:
        return learning_rate * (rate / stored_rate) if stored_rate else learning_rate

    for group in scheduler.optimizer.param_groups:
        if not group.get(OWN_RATE):
            group["lr"] = scaled(group["lr"])
    state = scheduler.state_dict()
    for key in ("base_lrs", "_last_lr", "_init_lrs"):
        if key in state:
            state[key] = _with_main_rates_changed(state[key], scheduler.optimizer, scaled)
    scheduler.load_state_dict(state)
