"""Keeping a bad gradient away from the weights."""

import math
import os
import shlex
import statistics
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.backends import backend_for
from hf_clm.callbacks.events import Event, add_to_log
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import run_state
from hf_clm.errors import RunError
from hf_clm.optim.clipping import gradient_norm, is_fused_adam, skip_step_unless_finite
from hf_clm.optim.wrappers import inner_optimizer
from hf_clm.system import console
from hf_clm.system.device import device_at

_NORMS_KEPT = 50
_NORMS_NEEDED = 5  # With fewer, nothing counts as a spike.
_PATIENCE = 10  # This many steps in a row without a finite gradient end the run.
_PATIENCE_UNDER_LOSS_SCALING = 50  # Overflows are how it finds its scale.
_MOST_UNREAD_NORMS = 16
_SAMPLES_SHOWN = 3  # By the command that a message gives. All of a step's would push its ranking off the screen.


class Spike(RunError):
    """Raised on every rank, for whoever can enter `train()` again from a checkpoint."""

    def __init__(self, step: int, reason: str, advice: str = "") -> None:
        super().__init__(f"step {step}: {reason}")
        self.step = step
        self.advice = advice  # It ends a message, with the command that shows the step's rows on a line of its own.


class SpikeGuardCallback(TrainerCallback):
    """Skips and counts a step whose gradient is not finite, and stops a run that stays so.

    A norm over `factor` times the recent median is a spike: `mode` "skip" skips it too, and "rollback" raises Spike.
    A stock Trainer shows callbacks the gradient after clipping, so there spikes are seen only with max_grad_norm 0.
    `passed_over` lists the steps that a rollback has omitted, and `samples_of` names a step's samples for an error.
    """

    norm_before_clipping: Tensor | float | None = None  # A ClmTrainer sets it ahead of each optimizer step.

    def __init__(
        self,
        mode: str = "off",
        factor: float = 10.0,
        passed_over: Collection[int] = (),
        samples_of: Callable[[int], str] | None = None,
    ) -> None:
        self.mode = mode
        self.factor = factor
        self.passed_over = passed_over
        self.samples_of = samples_of
        # By step. They are still on the device, and reading one would make the host wait.
        self._unread_norms: dict[int, Tensor | float] = {}

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        event = Event(kwargs)
        step = state.global_step + 1
        norm = self.norm_before_clipping
        self.norm_before_clipping = None

        if backend_for(args).steps_in_backward:
            # The backend has stepped by now, unless its own check found an overflow.
            if getattr(event.optimizer, "step_was_skipped", False):
                norm = math.nan
        else:
            if norm is None:
                norm = gradient_norm(event.model.parameters())
            optimizer = inner_optimizer(event.optimizer)
            if self._can_leave_it_to(optimizer, args):
                skip_step_unless_finite(optimizer, torch.as_tensor(norm))
                self._unread_norms[step] = norm
                return

        is_omitted = step in self.passed_over
        if is_omitted or (norm is not None and self._judge(float(norm), step=step, args=args, state=state)):
            event.model.zero_grad(set_to_none=True)  # An optimizer leaves a parameter without a gradient alone.

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        host_waits_anyway = device_at(args.device).is_cpu or control.should_log or control.should_save
        if host_waits_anyway or len(self._unread_norms) >= _MOST_UNREAD_NORMS:
            self._judge_unread_norms(args, state)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._judge_unread_norms(args, state)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        logs = Event(kwargs).logs
        skipped_steps = run_state(state).get("skipped_steps")
        if "loss" in logs and skipped_steps:
            add_to_log(logs, state.log_history, {"skipped_steps": len(skipped_steps)})

    def _can_leave_it_to(self, optimizer: Optimizer, args: TrainingArguments) -> bool:
        """Whether the optimizer can make the decision on the device, so that the host need not wait for the norm."""
        only_finiteness_matters = self.mode == "off" and not args.fp16
        return only_finiteness_matters and is_fused_adam(optimizer) and device_at(args.device).fused_adam_scales

    def _judge_unread_norms(self, args: TrainingArguments, state: TrainerState) -> None:
        norms = self._unread_norms
        self._unread_norms = {}
        for step, norm in norms.items():
            self._judge(float(norm), step=step, args=args, state=state)

    def _judge(self, norm: float, *, step: int, args: TrainingArguments, state: TrainerState) -> bool:
        """Record the step's norm, and return whether the step is to be skipped."""
        usual_norm = self._usual_norm(state)
        _record_norm(state, norm)
        if not math.isfinite(norm):
            reason = "the gradient is not finite"
        elif norm > self.factor * usual_norm:
            reason = f"the gradient norm is {norm:.3g}, and lately it was {usual_norm:.3g}"
        else:
            return False

        is_loss_scale_overflow = args.fp16 and not math.isfinite(norm)
        if self.mode == "rollback" and not is_loss_scale_overflow:
            raise Spike(step, reason, advice=_advice(step, args))
        run_state(state).setdefault("skipped_steps", []).append(step)
        if is_loss_scale_overflow:
            self._stop_if_stuck(state, step, args=args, patience=_PATIENCE_UNDER_LOSS_SCALING)
        else:
            # A run that is shorter than the patience must fail too, if none of its steps is finite.
            self._stop_if_stuck(state, step, args=args, patience=min(_PATIENCE, max(2, state.max_steps)))
            console.warn(f"skipping step {step}: {reason}.{_advice(step, args)}")
        return True

    def _usual_norm(self, state: TrainerState) -> float:
        recent_norms = run_state(state).get("recent_norms", [])
        if self.mode == "off" or len(recent_norms) < _NORMS_NEEDED:
            return math.inf
        return statistics.median(recent_norms)

    def _stop_if_stuck(self, state: TrainerState, step: int, *, args: TrainingArguments, patience: int) -> None:
        steps_in_a_row = run_state(state)["non_finite_run"]
        if steps_in_a_row < patience:
            return
        first = step - steps_in_a_row + 1
        samples = f" Step {first} held {self.samples_of(first)}." if self.samples_of else ""
        raise RunError(
            f"the gradient has not been finite since step {first}, for {steps_in_a_row} steps, none of which changed "
            f"the weights.{samples} Lower learning_rate, check that data, or try spike_guard: rollback."
            + _advice(first, args)
        )


def _advice(step: int, args: TrainingArguments) -> str:
    """It is empty where the folder does not tell the data, as that of a trainer that is used on its own."""
    folder = Path(os.path.abspath(str(args.output_dir)))  # So that the command works in any directory.
    started = RunFolder(folder).read().get("started", {})
    if not started.get("can_be_inspected"):
        return ""
    command = ["hf-clm", "inspect", str(folder), "--step", str(step), "--score", "-n", str(_SAMPLES_SHOWN)]
    if started.get("trusts_remote_code"):  # The command takes that from no folder.
        command.append("--trust_remote_code")
    return f" To find the rows behind it:\n  {shlex.join(command)}"


def _record_norm(state: TrainerState, norm: float) -> None:
    stored = run_state(state)
    recent_norms = stored.setdefault("recent_norms", [])
    if not math.isfinite(norm):
        stored["non_finite_run"] = stored.get("non_finite_run", 0) + 1
        return
    stored["non_finite_run"] = 0
    if norm > 0:  # A spike counts too, since the median ignores a few and follows a lasting change.
        stored["recent_norms"] = [*recent_norms, norm][-_NORMS_KEPT:]
