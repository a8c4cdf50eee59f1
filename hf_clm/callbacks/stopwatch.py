"""Timing a run's steps as they really go: the device is waited for at the two ends, and not in between."""

import time

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.system.device import Device


class StopwatchCallback(TrainerCallback):
    """Ends the run after `steps`. The first `warm_up` of them are not timed, and none evaluates, saves or logs."""

    def __init__(self, device: Device, steps: int, warm_up: int) -> None:
        self.device = device
        self.steps = steps
        self.warm_up = warm_up
        self.finished: dict[int, float] = {}  # For each step that was waited for, the `time.time()` of its end.

    @property
    def seconds(self) -> float:
        """The time that the steps after the warm-up took."""
        return self.finished[self.steps] - self.finished[self.warm_up]

    def after_step(self, step: int) -> None:
        if step in (0, 1, self.warm_up, self.steps):
            self.device.synchronize()
            self.finished[step] = time.time()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.after_step(0)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.after_step(state.global_step)
        _only_train(control)
        if state.global_step >= self.steps:
            control.should_training_stop = True

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        _only_train(control)


def _only_train(control: TrainerControl) -> None:
    control.should_evaluate = False
    control.should_save = False
    control.should_log = False
