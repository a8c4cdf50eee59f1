"""The life of a process that a sweep has started: it imports the libraries, waits for one task, does it and exits."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from hf_clm.errors import RunError, UserError, first_line
from hf_clm.system.console import printable
from hf_clm.system.imports import import_without_collecting_garbage

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
SECONDS_TO_SAVE = 120  # for a trial whose sweep has been killed
POLL_SECONDS = 0.1


class Line:
    """A worker's end of the connection to its sweep."""

    def __init__(self, connection: Connection, sweep_pid: int) -> None:
        self._connection = connection
        self._sweep_pid = sweep_pid

    def is_dead(self) -> bool:
        """The connection itself does not show it, since other workers may have inherited the sweep's end."""
        return os.getppid() != self._sweep_pid

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def receive(self) -> object:
        """None once the sweep is gone."""
        with contextlib.suppress(EOFError, OSError):
            while not self.is_dead():
                if self._connection.poll(POLL_SECONDS):
                    return self._connection.recv()
        return None


@dataclass(frozen=True)
class Task:
    function: Callable[[Line], int]  # It returns the exit status.
    environment: dict[str, str]
    log: Path | None  # None leaves the output on the sweep's console


class Failure(NamedTuple):
    message: str
    is_users_mistake: bool


def serve(connection: Connection, sweep_pid: int, environment: dict[str, str]) -> None:
    """The sweep starts this with the stop signals blocked, so that none reaches a handler of the sweep's."""
    os.setsid()  # Ctrl-C then reaches only the sweep, and whatever this process starts can be ended with it.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    multiprocessing.set_start_method(None, force=True)  # A data loader would otherwise start its workers our way.
    os.environ.clear()
    os.environ.update(environment)
    line = Line(connection, sweep_pid)
    threading.Thread(target=_end_after_the_sweep, args=(line,), daemon=True).start()

    import_without_collecting_garbage("hf_clm.run")
    task = line.receive()
    if isinstance(task, Task):
        sys.exit(_do(task, line))


def _end_after_the_sweep(line: Line) -> None:
    """SIGTERM has a trial save a checkpoint and exit, and ends any other worker at once."""
    while not line.is_dead():
        time.sleep(POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_SAVE)
    os.killpg(os.getpid(), signal.SIGKILL)


def _do(task: Task, line: Line) -> int:
    os.environ.update(task.environment)
    try:
        if task.log is not None:
            _write_output_to(task.log)
        return task.function(line)
    except (UserError, RunError) as error:
        line.send(Failure(str(error), is_users_mistake=isinstance(error, UserError)))
        if task.log is not None:
            print(printable(f"hf-clm: error: {error}"), file=sys.stderr, flush=True)
    except Exception as error:  # Whatever ends a trial, the sweep goes on and names it.
        traceback.print_exc()
        line.send(Failure(f"{type(error).__name__}: {first_line(error)}", is_users_mistake=False))
    return 1


def _write_output_to(log: Path) -> None:
    """The descriptors are redirected too, since native code and child processes write to them."""
    file = open(log, "a", buffering=1, encoding="utf-8", errors="backslashreplace")  # noqa: SIM115
    os.dup2(file.fileno(), 1)
    os.dup2(file.fileno(), 2)
    sys.stdout = sys.stderr = file
