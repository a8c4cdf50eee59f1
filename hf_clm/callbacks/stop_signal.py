"""Stopping cleanly, on a signal or ahead of a time limit."""

import contextlib
import os
import signal
import threading
import time
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.checkpoints.state import finished_epoch, stopped_by
from hf_clm.system import closed_output, console, ranks

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
EXIT_STATUS = {"SIGHUP": 129, "SIGINT": 130, "SIGPIPE": 141, "SIGTERM": 143, "SIGUSR1": 143, "max_minutes": 0}


class StopSignalCallback(TrainerCallback):
    """When any rank gets a signal to stop, or `max_minutes` are about to pass, all finish the step and save.

    `state.stopped_by` then names the cause: SIGTERM, SIGINT, SIGUSR1, SIGHUP, or SIGPIPE for an output that was closed.
    A second Ctrl-C exits at once. `started` is a `time.time()`.
    """

    def __init__(self, max_minutes: float | None = None, started: float | None = None, save: bool = True) -> None:
        self.deadline = None if max_minutes is None else (started or time.time()) + 60 * max_minutes
        self.save, self.received, self.saved_at = save, 0, 0
        self.handlers: dict[int, Any] = {}
        self.output = contextlib.ExitStack()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.received, self.step_ended = 0, time.time()
        if threading.current_thread() is threading.main_thread() and not self.handlers:
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            numbers = [number for number in _SIGNALS if not (under_nohup and number == signal.SIGHUP)]
            self.handlers = {number: signal.signal(number, self._receive) for number in numbers}
            self.output.enter_context(closed_output.tolerated())

    def _receive(self, number: int, frame: Any) -> None:
        # torchrun answers a second Ctrl-C with SIGTERM.
        if self.received == signal.SIGINT and number in (signal.SIGINT, signal.SIGTERM):
            os._exit(EXIT_STATUS["SIGINT"])
        if not self.received and number == signal.SIGINT and console.prints_for_node():
            with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee` that reads this
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to exit at once, without saving.\n")
        self.received = self.received or number

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        now = time.time()
        late = self.deadline is not None and 2 * now - self.step_ended >= self.deadline  # another step would overrun
        self.step_ended = now
        steps_left = state.global_step < state.max_steps
        number, any_closed, any_late = ranks.largest(
            self.received, int(steps_left and closed_output.is_closed()), int(steps_left and late)
        )
        if any_closed and not number:
            number = signal.SIGPIPE
        if number or any_late:
            state.stopped_by = signal.Signals(number).name if number else "max_minutes"
            control.should_training_stop = True
            control.should_save |= self.save
            # Time is short, and a resume makes the evaluation up. Not so one that picks the best model.
            control.should_evaluate &= args.metric_for_best_model is not None

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.saved_at = state.global_step

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if stopped_by(state):
            whole = finished_epoch(state) is not None
            control.should_log &= whole
            control.should_save = self.save and (whole or self.saved_at != state.global_step)
            control.should_evaluate &= whole and args.metric_for_best_model is not None

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.close()

    def close(self) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        self.handlers = {}
        self.output.close()
