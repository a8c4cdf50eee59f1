"""What stops a sweep before its end: a signal, max_minutes, or an output that nobody reads any more."""

import contextlib
import signal
import time
from collections.abc import Iterator
from types import FrameType

from hf_clm.sweep.worker import STOP_SIGNALS
from hf_clm.system import closed_output


class Stop:
    def __init__(self, deadline: float | None) -> None:
        self.deadline = deadline  # a `time.time()`
        self.is_urgent = False  # After a second Ctrl-C, the trials get no time to save.
        self._cause: str | None = None

    def cause(self) -> str | None:
        """One of the causes for which a run stops, and so a key of EXIT_STATUS."""
        if self._cause is None and closed_output.is_closed():
            self._cause = "SIGPIPE"
        if self._cause is None and self.deadline is not None and time.time() >= self.deadline:
            self._cause = "max_minutes"
        return self._cause

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for number in STOP_SIGNALS:
                is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not is_under_nohup:
                    earlier_handler = signal.signal(number, self._receive)
                    undo.callback(signal.signal, number, earlier_handler or signal.SIG_DFL)
            yield

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._cause is None:
            self._cause = signal.Signals(number).name
        elif number == signal.SIGINT:
            self.is_urgent = True
