"""Building the optimizer and the schedule ahead of the run, so that their mistakes cost no loading and no training."""

import contextlib
import io
import math
import warnings
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedConfig
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from hf_clm import schedule
from hf_clm.config import deepspeed_file
from hf_clm.config.args_file import to_json_value
from hf_clm.config.recipe import Recipe
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.errors import UserError, first_line
from hf_clm.optim import deepspeed_blocks, idle_settings, stand_in
from hf_clm.system import console
from hf_clm.system.types import JsonObject

_EVENLY_SPACED_READINGS = 100
# Evaluation losses that fall, stall and rise, each for longer than the usual patience.
_SCORES = [*range(30, 0, -1), *[1] * 30, *range(1, 31)]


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
        self.args = args
        self.recipe = recipe
        self.given = given
        self.config = config
        self.model = stand_in.small_model(like=model)

    def check_settings(self) -> None:
        """All that does not depend on the run's length."""
        args = self.args
        _, scheduler = self.built(steps=None)
        deepspeed_config = deepspeed_file.config_of(args)
        with _quietly():
            notices = [
                *idle_settings.of_optimizer(args, self.model, given=self.given, deepspeed_config=deepspeed_config),
                *idle_settings.of_schedule(args, self.recipe, given=self.given, deepspeed_config=deepspeed_config),
            ]
        for notice in notices:
            console.note(notice)
        if isinstance(scheduler, schedule.FOLLOW_SCORES) and args.greater_is_better and scheduler.mode == "min":
            console.warn(
                f"the schedule cuts the rate when {args.metric_for_best_model} rises, though higher is better. "
                'Set lr_scheduler_kwargs to {"mode": "max"}.'
            )

    def check_schedule(self, steps: int) -> None:
        """Read the rate across the run, and once past its end, as Trainer does."""
        optimizer, scheduler = self.built(steps)
        with _quietly(), self._blaming_the_schedule():
            steps_to_read = _steps_to_read(steps, warmup=schedule.warmup_steps(self.args, self.recipe, steps) or 0)
            for step, rate in _rates(scheduler, optimizer, steps_to_read):
                is_usable = not isinstance(rate, complex) and 0 <= rate < math.inf
                if step < steps and not is_usable:
                    raise ValueError(f"the rate of step {step + 1} of {steps} would be {rate:.3g}")

    def built(self, steps: int | None) -> tuple[Optimizer, LRScheduler]:
        """The optimizer and the scheduler as they would be before step 1. `steps` is None until they are counted."""
        with _quietly():
            deepspeed_config: JsonObject = {}
            if deepspeed_file.config_of(self.args):
                deepspeed_config = deepspeed_blocks.checked_file(self.args, self.config, steps)
            optimizer = self._optimizer(deepspeed_config)
            return optimizer, self._scheduler(
                optimizer, deepspeed_config, steps or deepspeed_blocks.STEPS_UNTIL_COUNTED
            )

    def _optimizer(self, deepspeed_config: JsonObject) -> Optimizer:
        if "optimizer" in deepspeed_config:
            optimizer = deepspeed_blocks.optimizer(deepspeed_config, self.model)
            _check_epsilon(optimizer.param_groups)
            return optimizer
        try:
            optimizer = stand_in.optimizer(self.args, self.model)
        except Exception as error:  # Each optimizer's package raises its own kinds.
            raise UserError(
                f"{_optimizer_settings(self.args)}: {first_line(error)}. Correct that, or choose another optim."
            ) from error
        _check_epsilon(stand_in.group_settings(self.args, self.model))
        if isinstance(optimizer, LayerWiseDummyOptimizer):  # Any one of the layers' own optimizers gets the same rates.
            return next(iter(optimizer.optimizer_dict.values()))
        return optimizer

    def _scheduler(self, optimizer: Optimizer, deepspeed_config: JsonObject, steps: int) -> LRScheduler:
        if "scheduler" in deepspeed_config:
            return deepspeed_blocks.scheduler(deepspeed_config, optimizer)
        with self._blaming_the_schedule():
            scheduler = schedule.from_arguments(self.args, self.recipe, optimizer=optimizer, steps=steps)
        if "optimizer" in deepspeed_config and isinstance(scheduler, schedule.FOLLOW_SCORES):
            raise UserError(
                f"lr_scheduler_type {schedule.name_of(self.args)} follows the evaluation, which an "
                "optimizer that DeepSpeed builds cannot. Remove the optimizer block from the deepspeed file."
            )
        return scheduler

    @contextlib.contextmanager
    def _blaming_the_schedule(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A schedule does arithmetic on whatever it is given.
            if "scheduler" in deepspeed_file.config_of(self.args):
                raise UserError(f"deepspeed: scheduler: {first_line(error)}. Correct its params.") from error
            raise UserError(schedule.explain_failure(self.args, error)) from error


def _optimizer_settings(args: ClmTrainingArguments) -> str:
    settings = [f"optim {to_json_value(args.optim)}"]
    if args.optim_args:
        settings.append(f"optim_args {args.optim_args!r}")
    if args.optim_target_modules:
        settings.append(f"optim_target_modules {args.optim_target_modules!r}")
    return ", ".join(settings)


def _steps_to_read(steps: int, *, warmup: int) -> list[int]:
    edges = {0, 1, warmup - 1, warmup, warmup + 1, steps - 1, steps}
    spaced = {steps * reading // _EVENLY_SPACED_READINGS for reading in range(_EVENLY_SPACED_READINGS)}
    return sorted(step for step in edges | spaced if 0 <= step <= steps)


def _rates(scheduler: LRScheduler, optimizer: Optimizer, steps_to_read: list[int]) -> Iterator[tuple[int, float]]:
    """Each reading is the number of finished steps and the rate that follows them."""
    if isinstance(scheduler, schedule.FOLLOW_SCORES):
        for score in _SCORES:
            scheduler.step(score)
            yield 0, optimizer.param_groups[0]["lr"]
        return
    for step in steps_to_read:
        if schedule.is_function_of_step(scheduler):
            schedule.move_to(scheduler, step)
        elif step > 0:  # Any other can only go one step at a time.
            scheduler.step()
        yield step, optimizer.param_groups[0]["lr"]


def _check_epsilon(groups: Iterable[stand_in.Options]) -> None:
    for group in groups:
        epsilon = group.get("eps")
        if isinstance(epsilon, int | float) and epsilon < torch.finfo(torch.float32).tiny:
            raise UserError(
                f"the optimizer's epsilon is {epsilon:g}, so a weight without a gradient would become 0 / 0. "
                "Give adam_epsilon, or eps in optim_args, a value such as 1e-8."
            )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The real optimizer and schedule will print the same warnings."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        yield
