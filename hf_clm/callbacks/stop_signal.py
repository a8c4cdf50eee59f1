"""Stopping cleanly, on a signal or ahead of a time limit."""

import contextlib
import os
import signal
import threading
import time
from types import FrameType

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.checkpoints.state import finished_epoch, start_state, stopped_by
from hf_clm.system import closed_output, console, ranks

EXIT_STATUS = {"SIGHUP": 129, "SIGINT": 130, "SIGPIPE": 141, "SIGTERM": 143, "SIGUSR1": 143, "max_minutes": 0}
_NO_SIGNAL = 0


class StopSignalCallback(TrainerCallback):
    """When any rank gets a signal to stop, or `max_minutes` are about to pass, all finish the step and save.

    `state.stopped_by` then names the cause: SIGTERM, SIGINT, SIGUSR1, SIGHUP, SIGPIPE for an output that was closed,
    or max_minutes. A second Ctrl-C exits at once. `started` is a `time.time()`.
    """

    def __init__(self, max_minutes: float | None = None, started: float | None = None, save: bool = True) -> None:
        self.deadline: float | None = None
        if max_minutes is not None:
            self.deadline = (started or time.time()) + 60 * max_minutes
        self.save = save
        self._received = _NO_SIGNAL
        self._last_saved_step = 0
        self._last_step_ended = 0.0
        self._is_listening = False
        self._undo_listening = contextlib.ExitStack()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._received = _NO_SIGNAL
        self._last_step_ended = time.time()
        may_set_handlers = threading.current_thread() is threading.main_thread()
        if may_set_handlers and not self._is_listening:
            self._listen()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        cause = self._cause_on_any_rank(state)
        if cause is None:
            return
        start_state(state)["stopped_by"] = cause
        control.should_training_stop = True
        if self.save:
            control.should_save = True
        if not _evaluation_picks_best_model(args):  # Time is short, and a resume makes the evaluation up.
            control.should_evaluate = False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self._last_saved_step = state.global_step

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """Trainer ends the epoch after a stop, also in its middle, and would log, evaluate and save for it."""
        if not stopped_by(state):
            return
        is_whole_epoch = finished_epoch(state) is not None
        if not is_whole_epoch:
            control.should_log = False
        if not is_whole_epoch or not _evaluation_picks_best_model(args):
            control.should_evaluate = False
        control.should_save = self.save and (is_whole_epoch or self._last_saved_step != state.global_step)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.close()

    def close(self) -> None:
        self._undo_listening.close()
        self._is_listening = False

    def _listen(self) -> None:
        self._undo_listening.enter_context(closed_output.tolerated())
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        if not is_under_nohup:
            numbers.append(signal.SIGHUP)
        for number in numbers:
            earlier_handler = signal.signal(number, self._receive)  # It is None if it was not set from Python.
            self._undo_listening.callback(signal.signal, number, earlier_handler or signal.SIG_DFL)
        self._is_listening = True

    def _receive(self, number: int, frame: FrameType | None) -> None:
        # torchrun answers a second Ctrl-C with SIGTERM.
        if self._received == signal.SIGINT and number in (signal.SIGINT, signal.SIGTERM):
            os._exit(EXIT_STATUS["SIGINT"])
        if self._received != _NO_SIGNAL:
            return
        if number == signal.SIGINT and console.prints_for_node():
            with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee` that reads this.
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to exit at once, without saving.\n")
        self._received = number

    def _cause_on_any_rank(self, state: TrainerState) -> str | None:
        now = time.time()
        step_seconds = now - self._last_step_ended
        self._last_step_ended = now
        has_steps_left = state.global_step < state.max_steps
        would_overrun = has_steps_left and self.deadline is not None and now + step_seconds >= self.deadline
        output_is_closed = has_steps_left and closed_output.is_closed()

        received, any_output_is_closed, any_would_overrun = ranks.largest(
            self._received, int(output_is_closed), int(would_overrun)
        )
        if received != _NO_SIGNAL:
            return signal.Signals(received).name
        if any_output_is_closed:
            return "SIGPIPE"
        if any_would_overrun:
            return "max_minutes"
        return None


def _evaluation_picks_best_model(args: TrainingArguments) -> bool:
    return args.metric_for_best_model is not None
