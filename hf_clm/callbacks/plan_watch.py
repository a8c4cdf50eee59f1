"""Holding a run to its plan."""

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.evaluation.step_loss import StepLoss
from hf_clm.speed import usage
from hf_clm.system import console, internals

_FIRST_STEPS = 3
_TOO_MANY_COMPILING_STEPS = 3  # One or two may compile for a rare shape.


class PlanWatchCallback(TrainerCallback):
    """Warns if a speed-up that the plan named did not run in the first steps, or keeps recompiling."""

    def __init__(self, step_loss: StepLoss) -> None:
        self._step_loss = step_loss  # It holds the tuning that is in use, which a trainer may replace.
        self._ran: set[str] = set()
        self._steps = 0
        self._compiling_steps = 0
        self._compilations_before_step = 0

    def idle(self) -> list[str]:
        """The plan's words for the speed-ups that have not run so far."""
        tuning = self._step_loss.tuning
        return [label for speed_up, label in tuning.speed_ups if label and not speed_up.ran(tuning, self._ran)]

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        usage.ran.clear()  # What an evaluation or the start-up check ran does not count.
        self._compilations_before_step = len(usage.compiled)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._ran |= usage.ran
        self._steps += 1
        if len(usage.compiled) > self._compilations_before_step:
            self._count_compiling_step()
        is_last = state.global_step + 1 >= state.max_steps
        if self._steps == _FIRST_STEPS or (is_last and self._steps < _FIRST_STEPS):
            self._warn_of_idle_speed_ups()

    def _count_compiling_step(self) -> None:
        self._compiling_steps += 1
        if self._compiling_steps == _TOO_MANY_COMPILING_STEPS:
            console.warn(
                f"{usage.compiled[-1]} keeps recompiling, in {self._compiling_steps} of {self._steps} steps so far. "
                f"The last cause: {internals.last_recompile_cause()}."
            )

    def _warn_of_idle_speed_ups(self) -> None:
        idle = self.idle()
        steps = console.plural(self._steps, "step")
        for speed_up, label in self._step_loss.tuning.speed_ups:
            if label in idle:
                console.warn(f"the plan says '{label}', but that did not run in {steps}: {speed_up.why_idle}.")
