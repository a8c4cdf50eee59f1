"""The thread that keeps a mirror up to date. It watches the run folder, so training never calls it or waits for it."""

import contextlib
import threading
import time
from collections.abc import Callable

from hf_clm.checkpoints.mirror.sending import NotOurs, Sender, Stopped, in_words
from hf_clm.checkpoints.mirror.survey import FolderChanged
from hf_clm.errors import RunError, UserError
from hf_clm.system import console, urls
from hf_clm.system.run_files import RECORD

POLL_SECONDS = 0.5
LOGS_EVERY_SECONDS = 300.0
_LONGEST_PAUSE_SECONDS = 30.0
_LONGEST_PAUSE_AT_THE_END_SECONDS = 2.0
_SHOWN_PARTS = 8
_SURVEYS = 5


class BackgroundSender:
    """Nothing is sent until `has_begun` says that the folder holds this start's run."""

    def __init__(self, sender: Sender, has_begun: Callable[[], bool], problem: str | None = None) -> None:
        self.sender = sender
        self.problem = problem  # why the mirror is falling behind, once that has been said
        self.has_given_way = False  # The mirror holds work that must stay, so sending again would not help.
        self._has_begun = has_begun
        self._is_behind = False
        self._ending_since: float | None = None
        self._wake_up = threading.Event()
        self._is_done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hf-clm-mirror", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """A request may hang, so this does not wait for the thread. It changes nothing more in the mirror."""
        self.sender.stopped.set()
        self._wake_up.set()

    def is_worth_waiting_for(self, patience: float) -> bool:
        """Whether something is yet to go, and something went within the last `patience` seconds."""
        if self._is_done.is_set() or self.sender.stopped.is_set():
            return False
        if self._ending_since is None:
            return self._is_behind and time.monotonic() - self.sender.last_progress < patience
        return time.monotonic() - max(self._ending_since, self.sender.last_progress) < patience

    def finish(self, patience: float, at_most: float | None = None) -> bool:
        """Send all that is left. Returns whether that is done. It may be called again after `at_most` seconds."""
        began = time.monotonic()
        if self._ending_since is None:
            self._ending_since = began
            self._wake_up.set()
        while self.is_worth_waiting_for(patience) and (at_most is None or time.monotonic() - began < at_most):
            self._is_done.wait(0.05)
        return self._is_done.is_set()

    def missing_in_words(self) -> str:
        """Empty if all that is left is to remove something."""
        for _ in range(_SURVEYS):
            with contextlib.suppress(FolderChanged, NotOurs, OSError):
                missing = self.sender.missing()
                names = [in_words(part) for part in missing]
                if len(names) > _SHOWN_PARTS:
                    names[_SHOWN_PARTS:] = [f"{len(names) - _SHOWN_PARTS} more"]
                return f"{', '.join(names)} ({console.size(sum(missing.values()))})" if missing else ""
        return "the latest files"

    def _run(self) -> None:
        sent: object = None
        sent_at = time.monotonic()
        pause = POLL_SECONDS
        while not self.sender.stopped.is_set():
            is_ending = self._ending_since is not None
            state = self._state_of_folder()
            logs_are_due = time.monotonic() - sent_at > LOGS_EVERY_SECONDS
            if is_ending or (self._has_begun() and (state != sent or logs_are_due)):
                self._is_behind = True
                began = time.monotonic()
                if self._catch_up():
                    self._is_behind = False
                    sent, sent_at, pause = state, began, POLL_SECONDS
                    if is_ending:
                        self._is_done.set()
                        return
                elif self.problem:
                    pause = min(2 * pause, _LONGEST_PAUSE_AT_THE_END_SECONDS if is_ending else _LONGEST_PAUSE_SECONDS)
            self._wake_up.wait(pause)
            self._wake_up.clear()

    def _catch_up(self) -> bool:
        try:
            while not self.sender.send():
                self._note_recovery()
        except (FolderChanged, Stopped):
            return False
        except Exception as error:  # Whatever it is, training must go on.
            problem = cause_of(error)
            if self.problem is None and not self.sender.stopped.is_set():
                outlook = " Training goes on." if self._ending_since is None else ""
                console.warn(f"the mirror {self.sender.storage} is falling behind: {problem}{outlook}")
            self.problem = problem
            if isinstance(error, NotOurs) and self._ending_since is not None:
                self.has_given_way = True
                self.stop()
            return False
        self._note_recovery()
        return True

    def _note_recovery(self) -> None:
        if self.problem is not None:
            self.problem = None
            console.say(f"The mirror {self.sender.storage} works again.")

    def _state_of_folder(self) -> object:
        """It changes whenever the run gives a file its name, and not when a log grows."""
        path = self.sender.folder.path
        with contextlib.suppress(OSError):
            return path.stat().st_mtime_ns, (path / RECORD).stat().st_size
        return None


def cause_of(error: Exception) -> str:
    """One or more sentences, without any secret."""
    if isinstance(error, UserError | RunError):
        return str(error).removesuffix(" Check the connection, and start again.")
    return f"{urls.without_secrets(error)}."
