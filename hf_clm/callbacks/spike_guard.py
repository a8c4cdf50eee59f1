"""Keeping a bad gradient away from the weights."""

import math
import statistics
from collections.abc import Callable, Collection
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.backends import backend_for
from hf_clm.checkpoints.state import run_state
from hf_clm.errors import RunError
from hf_clm.optim.clipping import is_fused_adam
from hf_clm.optim.wrappers import inner_optimizer
from hf_clm.system import console
from hf_clm.system.device import device_at

_WINDOW, _ENOUGH = 50, 5  # recent norms kept, and how many are needed to judge by
_PATIENCE = 10  # bad steps in a row; loss scaling gets five times as many to find its scale
_UNREAD = 16  # norms that may wait on a GPU


class Spike(RunError):
    """Raised on every rank, for whoever can enter `train()` again from a checkpoint."""

    def __init__(self, step: int, reason: str) -> None:
        super().__init__(f"step {step}: {reason}")
        self.step = step


class SpikeGuardCallback(TrainerCallback):
    """Skips and counts a step whose gradient is not finite, and stops a run that stays so.

    A norm over `factor` times the recent median is a spike: `mode` "skip" skips it too, and "rollback" raises Spike.
    A stock Trainer shows callbacks the gradient after clipping, so there spikes are seen only with max_grad_norm 0.
    """

    norm_before_clipping: torch.Tensor | float | None = None  # a ClmTrainer sets it ahead of each optimizer step

    def __init__(
        self,
        mode: str = "off",
        factor: float = 10.0,
        passed_over: Collection[int] = (),
        samples_of: Callable[[int], str] | None = None,
    ) -> None:
        self.mode, self.factor, self.passed_over, self.samples_of = mode, factor, passed_over, samples_of
        self.unread: list[tuple[int, Any]] = []

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        model, optimizer, step = kwargs["model"], inner_optimizer(kwargs["optimizer"]), state.global_step + 1
        norm, self.norm_before_clipping = self.norm_before_clipping, None
        has_stepped = backend_for(args).steps_in_backward
        if has_stepped:  # it has stepped by now, unless its own check found an overflow
            norm = math.nan if kwargs["optimizer"].step_was_skipped else norm
        elif norm is None:
            norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        on_device = self.mode == "off" and not has_stepped and not args.fp16 and is_fused_adam(optimizer)
        if on_device and device_at(args.device).fused_adam_scales:  # the optimizer decides, and the host need not wait
            optimizer.found_inf = (~torch.as_tensor(norm).isfinite()).float()
            self.unread.append((step, norm))
        elif step in self.passed_over or (norm is not None and self._judge(args, state, step, float(norm))):
            model.zero_grad(set_to_none=True)  # an optimizer leaves a parameter without a gradient alone

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        waits_anyway = control.should_log or control.should_save
        if device_at(args.device).is_cpu or waits_anyway or len(self.unread) >= _UNREAD:
            self.on_epoch_end(args, state, control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        unread, self.unread = self.unread, []
        for step, norm in unread:
            self._judge(args, state, step, float(norm))

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"] and (skipped := run_state(state).get("skipped_steps")):
            kwargs["logs"]["skipped_steps"] = state.log_history[-1]["skipped_steps"] = len(skipped)

    def _judge(self, args: TrainingArguments, state: TrainerState, step: int, norm: float) -> bool:
        """Whether to skip the step."""
        memory = run_state(state)
        recent = memory.setdefault("recent_norms", [])
        finite = math.isfinite(norm)
        usual = statistics.median(recent) if self.mode != "off" and len(recent) >= _ENOUGH else math.inf
        spike = finite and norm > self.factor * usual
        if finite and norm > 0:
            # Spikes count too: the median ignores a few, and follows a lasting change.
            memory["recent_norms"] = [*recent, norm][-_WINDOW:]
        memory["non_finite_run"] = 0 if finite else memory.get("non_finite_run", 0) + 1
        if finite and not spike:
            return False
        reason = (
            f"the gradient norm is {norm:.3g}, and lately it was {usual:.3g}" if spike else "the gradient is not finite"
        )
        scaling = args.fp16 and not finite  # overflows are how loss scaling finds its scale
        if self.mode == "rollback" and not scaling:
            raise Spike(step, reason)
        memory.setdefault("skipped_steps", []).append(step)
        run = memory["non_finite_run"]
        if run >= min(_PATIENCE * (5 if scaling else 1), math.inf if scaling else max(2, state.max_steps)):
            first = step - run + 1
            samples = f" Step {first} held {self.samples_of(first)}." if self.samples_of else ""
            raise RunError(
                f"the gradient has not been finite since step {first}, for {run} steps, none of which changed the "
                "weights."
                f"{samples} Lower learning_rate, check that data, or try spike_guard: rollback."
            )
        if not scaling:
            console.warn(f"skipping step {step}: {reason}.")
        return True
