"""Holding a run to its plan."""

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.evaluation.step_loss import StepLoss
from hf_clm.speed import usage
from hf_clm.system import console, internals

_FIRST_STEPS = 3
_COMPILING_STEPS = 3  # one or two may compile for a rare shape


class PlanWatchCallback(TrainerCallback):
    """Says so, in one line each, if a part that the plan named did not run in the first steps, or keeps recompiling."""

    def __init__(self, step_loss: StepLoss) -> None:
        self.step_loss = step_loss  # which has the tuning that is in use
        self.reported: set[str] = set()
        self.steps = 0
        self.compiling_steps = 0

    def idle(self) -> list[str]:
        """The plan's words for the parts that have not run so far."""
        return [
            label
            for part, label in self.step_loss.tuning.speed_ups
            if label and not part.ran(self.step_loss.tuning, self.reported)
        ]

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        usage.ran.clear()  # what an evaluation or the start-up check ran does not count
        self.compiled_before = len(usage.compiled)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.reported |= usage.ran
        self.steps += 1
        if len(usage.compiled) > self.compiled_before:
            self.compiling_steps += 1
            if self.compiling_steps == _COMPILING_STEPS:
                console.warn(
                    f"{usage.compiled[-1]} keeps recompiling, in {self.compiling_steps} of {self.steps} steps so far. "
                    f"The last cause: {internals.last_recompile_cause()}."
                )
        is_last = state.global_step + 1 >= state.max_steps
        if self.steps == _FIRST_STEPS or (is_last and self.steps < _FIRST_STEPS):
            idle = self.idle()
            for part, label in self.step_loss.tuning.speed_ups:
                if label in idle:
                    steps = console.plural(self.steps, "step")
                    console.warn(f"the plan says '{label}', but that did not run in {steps}: {part.why_idle}.")
