"""The processes that do one task for a sweep, as the sweep sees them."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import cast

from hf_clm.errors import RunError
from hf_clm.sweep import worker
from hf_clm.sweep.placement import Slot
from hf_clm.sweep.worker import Failure, Line, Task
from hf_clm.system import device

# With any of these, all trials would log to one wandb run, or under one name.
_VARIABLES_OF_ONE_RUN = ("WANDB_RUN_ID", "WANDB_NAME")
_STACK_BYTES = 64 * 2**20  # A fork keeps its thread's stack, which by default may be far smaller than a process's.


class Crew:
    """One worker for each rank. They start ahead of their task, so that they import while another trial trains."""

    def __init__(self, slot: Slot) -> None:
        self.failure: Failure | None = None
        self._processes: list[BaseProcess] = []
        self._connections: list[Connection] = []
        self._status: int | None = None
        inherited = {name: value for name, value in os.environ.items() if name not in _VARIABLES_OF_ONE_RUN}
        for _ in range(slot.processes):
            self._start_worker(inherited | slot.environment)

    def _start_worker(self, environment: dict[str, str]) -> None:
        context = multiprocessing.get_context("fork") if _may_fork() else multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=worker.serve, args=(theirs, os.getpid(), environment))
        _start_from_new_thread(process)
        theirs.close()
        self._processes.append(process)
        self._connections.append(ours)

    def assign(self, function: Callable[[Line], int], *, log: Path | None, as_ranks: bool) -> None:
        """`as_ranks` gives the workers the variables that torchrun would."""
        environments = _rank_variables(len(self._processes)) if as_ranks else [{}]
        for connection, environment in zip(self._connections, environments, strict=True):
            with contextlib.suppress(OSError):  # The worker has died, which `status` shows.
                connection.send(Task(function, environment=environment, log=log))

    def waitables(self) -> list[Connection | int]:
        """For `multiprocessing.connection.wait`: one is ready when a worker has sent something or has exited."""
        sentinels = [process.sentinel for process in self._processes if process.exitcode is None]
        return [*(connection for connection in self._connections if not connection.closed), *sentinels]

    def messages(self) -> Iterator[object]:
        """Those that have arrived. The first failure among them is kept in `failure`."""
        for connection in self._connections:
            while not connection.closed and connection.poll():
                try:
                    message = connection.recv()
                except (EOFError, OSError):
                    connection.close()
                    break
                if isinstance(message, Failure):
                    self.failure = self.failure or message
                else:
                    yield message

    def answer(self, message: object) -> None:
        """Only the first rank asks."""
        with contextlib.suppress(OSError):
            self._connections[0].send(message)

    def status(self) -> int | None:
        """The exit status, or minus the signal's number, once all have exited or one has exited with an error."""
        if self._status is None:
            statuses = [process.exitcode for process in self._processes]
            errors = [status for status in statuses if status]
            if errors:
                self._status = min(errors)  # A rank that is killed makes the others fail, so a signal is the cause.
            elif None not in statuses:
                self._status = 0
        return self._status

    def terminate(self) -> None:
        for process in self._processes:
            process.terminate()

    def kill(self) -> None:
        """End the workers and all that they have started, such as a data loader's workers."""
        for process in self._processes:
            process.kill()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(cast(int, process.pid), signal.SIGKILL)
            process.join()

    def close(self) -> None:
        self.kill()
        for connection in self._connections:
            connection.close()


def _start_from_new_thread(process: BaseProcess) -> None:
    """OpenMP keeps a pool for each thread that has used it, and in a fork of that thread waits for it for ever."""

    def start() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, worker.STOP_SIGNALS)
        process.start()

    thread = threading.Thread(target=start)
    usual_stack = threading.stack_size(_STACK_BYTES)
    try:
        thread.start()
    finally:
        threading.stack_size(usual_stack)
    thread.join()
    if process.pid is None:
        raise RunError("a process for a trial could not be started, for the reason above. Lower sweep_parallel.")


def _may_fork() -> bool:
    """A fork has the libraries imported already, which saves seconds. GPU drivers and macOS do not survive one."""
    return sys.platform == "linux" and not device.has_accelerator()


def _rank_variables(processes: int) -> list[dict[str, str]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]
