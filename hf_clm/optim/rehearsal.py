"""Building the optimizer and the schedule ahead of the run, so that their mistakes cost no loading and no training."""

import contextlib
import io
import math
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedConfig, TrainingArguments, get_scheduler
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from hf_clm import schedule
from hf_clm.config import deepspeed_file
from hf_clm.config.args_file import to_json_value
from hf_clm.config.recipe import Recipe
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.config.training_options import OurChoice
from hf_clm.errors import UserError, first_line
from hf_clm.optim import deepspeed_blocks, stand_in
from hf_clm.system import console

_ANY_LENGTH = 1000  # steps, until the data has been counted
_STOPS = 100  # evenly spaced steps at which a schedule is read, besides its edges
# Evaluation losses that fall, stall and rise, each for longer than the usual patience.
_SCORES = [*range(30, 0, -1), *[1] * 30, *range(1, 31)]
_PROBES = {"adam_beta1": 0.123, "adam_beta2": 0.456, "adam_epsilon": 0.789, "optim_target_modules": None}


class Rehearsal:
    """`given` names the keys that the user set. `model` is needed, without weights, only by `optim_target_modules`."""

    def __init__(
        self,
        args: ClmTrainingArguments,
        recipe: Recipe,
        *,
        given: Collection[str],
        config: PreTrainedConfig,
        model: nn.Module | None,
    ) -> None:
        self.args, self.given, self.config = args, given, config
        self.recipe = recipe
        self.model = stand_in.small_model(like=model)
        self.file: dict[str, Any] = deepspeed_file.config_of(args)

    def check_settings(self) -> None:
        """All that does not depend on the run's length."""
        with _quietly():
            scheduler = self._scheduler(self._optimizer(None), None)
            notices = [*self._idle_optimizer_settings(), *self._idle_schedule_settings()]
        for notice in notices:
            console.note(notice)
        if isinstance(scheduler, schedule.FOLLOW_SCORES) and self.args.greater_is_better and scheduler.mode == "min":
            console.warn(
                f"the schedule cuts the rate when {self.args.metric_for_best_model} rises, though higher is better. "
                'Set lr_scheduler_kwargs to {"mode": "max"}.'
            )

    def check_schedule(self, steps: int) -> None:
        """Read the rate across the run, and once past its end, as Trainer does."""
        with _quietly():
            optimizer = self._optimizer(steps)
            scheduler = self._scheduler(optimizer, steps)
            with self._blaming_the_schedule():
                for step, rate in _rates(scheduler, optimizer, _stops(steps, self.args.get_warmup_steps(steps))):
                    if step < steps and (isinstance(rate, complex) or not 0 <= rate < math.inf):
                        raise ValueError(f"the rate of step {step + 1} of {steps} would be {rate:.3g}")

    def built(self, steps: int) -> tuple[Optimizer, Any]:
        """The optimizer and the scheduler as they would be before step 1."""
        with _quietly():
            optimizer = self._optimizer(steps)
            return optimizer, self._scheduler(optimizer, steps)

    def _optimizer(self, steps: int | None) -> Optimizer:
        args = self.args
        if self.file:
            self.file = deepspeed_blocks.checked_file(args, self.config, steps)
        if "optimizer" in self.file:
            optimizer = deepspeed_blocks.optimizer(self.file, self.model)
            _check_epsilon(optimizer.param_groups)
            return optimizer
        try:
            optimizer = stand_in.optimizer(args, self.model)
        except Exception as error:  # each optimizer's package has its own kinds
            keys = [key for key in ("optim_args", "optim_target_modules") if getattr(args, key)]
            stated = "".join(f", {key} {getattr(args, key)!r}" for key in keys)
            raise UserError(
                f"optim {to_json_value(args.optim)}{stated}: {first_line(error)}. "
                "Correct that, or choose another optim."
            ) from error
        _check_epsilon(stand_in.group_settings(args, self.model))
        if isinstance(optimizer, LayerWiseDummyOptimizer):  # any one of the layers' own optimizers gets the same rates
            return next(iter(optimizer.optimizer_dict.values()))
        return optimizer

    def _scheduler(self, optimizer: Optimizer, steps: int | None) -> Any:
        if "scheduler" in self.file:
            return deepspeed_blocks.scheduler(self.file, optimizer)
        with self._blaming_the_schedule():
            scheduler = _build(self.args, self.recipe, optimizer, steps or _ANY_LENGTH)
        if "optimizer" in self.file and isinstance(scheduler, schedule.FOLLOW_SCORES):
            raise UserError(
                f"lr_scheduler_type {to_json_value(self.args.lr_scheduler_type)} follows the evaluation, which an "
                "optimizer that DeepSpeed builds cannot. Remove the optimizer block from the deepspeed file."
            )
        return scheduler

    @contextlib.contextmanager
    def _blaming_the_schedule(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a schedule does arithmetic on whatever it is given
            if "scheduler" in self.file:
                raise UserError(f"deepspeed: scheduler: {first_line(error)}. Correct its params.") from error
            raise UserError(schedule.explain_failure(self.args, error)) from error

    def _idle_optimizer_settings(self) -> Iterator[str]:
        """Found by experiment: a setting is idle if another value gives the same optimizer."""
        args = self.args
        if "optimizer" in self.file:
            for key in {"optim", "optim_args", "optim_target_modules"} & set(self.given):
                yield f"{key} has no effect: the deepspeed file has an optimizer block."
            return
        reason = f"has no effect on optim {to_json_value(args.optim)}."
        for key, other in _PROBES.items():
            stated = key in self.given and getattr(args, key) != getattr(TrainingArguments, key)
            if stated and self._same_optimizer(**{key: other}):
                yield f"{key} {reason}"
        entries = args.optim_args.replace(" ", "").split(",") if args.optim_args else []
        for entry in entries:
            key, rest = entry.partition("=")[0], [other for other in entries if other != entry]
            # Leaving it out shows nothing where it states the default, so it is also given another value.
            if all(self._same_optimizer(optim_args=",".join(tried)) for tried in (rest, [*rest, f"{key}=7"])):
                yield f"optim_args: {key} {reason}"

    def _same_optimizer(self, **changes: object) -> bool:
        try:
            theirs = stand_in.group_settings(stand_in.changed(self.args, **changes), self.model)
        except (ValueError, TypeError, AttributeError):
            return False
        return theirs == stand_in.group_settings(self.args, self.model)

    def _idle_schedule_settings(self) -> Iterator[str]:
        args = self.args
        if "scheduler" in self.file:
            for key in {"lr_scheduler_type", "lr_scheduler_kwargs"} & set(self.given):
                yield f"{key} has no effect: the deepspeed file has a scheduler block."
            return
        name, shape = to_json_value(args.lr_scheduler_type), args.lr_scheduler_kwargs or {}
        taken = schedule.parameters_of(name)
        if args.warmup_steps and name != OurChoice.ONECYCLE and "num_warmup_steps" not in taken:
            hint = " constant_with_warmup has a warm-up." if name == "constant" else ""
            yield f"warmup_steps has no effect on lr_scheduler_type {name}.{hint}"
        for key in shape:
            if key not in taken:
                yield f"lr_scheduler_kwargs: {key} has no effect on lr_scheduler_type {name}."
            elif key == "pct_start" and self.recipe.warmup is not None:
                yield "lr_scheduler_kwargs: pct_start has no effect beside warmup_steps."
            elif key.endswith("_momentum") and not args.cycle_beta1:
                yield f"lr_scheduler_kwargs: {key} has no effect without cycle_beta1."


def _build(args: ClmTrainingArguments, recipe: Recipe, optimizer: Optimizer, steps: int) -> Any:
    if args.lr_scheduler_type == OurChoice.ONECYCLE:
        return schedule.onecycle(args, recipe, optimizer, steps)
    return get_scheduler(
        args.lr_scheduler_type,
        optimizer,
        num_warmup_steps=args.get_warmup_steps(steps),
        num_training_steps=steps,
        scheduler_specific_kwargs=args.lr_scheduler_kwargs,
    )


def _stops(steps: int, warmup: int) -> list[int]:
    edges = {0, 1, warmup - 1, warmup, warmup + 1, steps - 1, steps}
    spaced = {steps * part // _STOPS for part in range(_STOPS)}
    return sorted(step for step in edges | spaced if 0 <= step <= steps)


def _rates(scheduler: Any, optimizer: Optimizer, stops: list[int]) -> Iterator[tuple[int, float]]:
    if isinstance(scheduler, schedule.FOLLOW_SCORES):
        for score in _SCORES:
            scheduler.step(score)
            yield 0, optimizer.param_groups[0]["lr"]
        return
    for step in stops:
        if isinstance(scheduler, LambdaLR | schedule.OneCycleLinear) or hasattr(scheduler, "last_batch_iteration"):
            schedule.move_to(scheduler, step)
        elif step:  # any other can only go one step at a time
            scheduler.step()
        yield step, optimizer.param_groups[0]["lr"]


def _check_epsilon(groups: Iterable[dict[str, Any]]) -> None:
    for group in groups:
        if isinstance(epsilon := group.get("eps"), int | float) and epsilon < torch.finfo(torch.float32).tiny:
            raise UserError(
                f"the optimizer's epsilon is {epsilon:g}, so a weight without a gradient would become 0 / 0. "
                "Give adam_epsilon, or eps in optim_args, a value such as 1e-8."
            )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The real optimizer and schedule will say their piece."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        yield
