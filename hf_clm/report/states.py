"""The states that a run can be in, and how its folder tells them apart."""

import fcntl
from enum import StrEnum
from pathlib import Path

from hf_clm.system.run_files import LOCK
from hf_clm.system.types import JsonObject


class State(StrEnum):
    RUNNING = "running"
    WAITING = "waiting"  # a sweep's trial that has not begun
    PAUSED = "paused"
    KILLED = "killed"
    FAILED = "failed"
    PRUNED = "pruned"
    STOPPED_EARLY = "stopped early"
    FINISHED = "finished"
    EVALUATION_ONLY = "evaluation only"
    NOT_FINISHED = "not finished"  # on a disk without locks, where it may be running or killed
    NOT_RECORDED = "not recorded"  # the logs of a Trainer that the user's own program ran
    UNREADABLE = "unreadable"


CAN_GO_ON = (State.RUNNING, State.PAUSED, State.KILLED, State.NOT_FINISHED)
_STORED = (State.PAUSED, State.FAILED, State.FINISHED)


def state_of(folder: Path, record: JsonObject) -> State:
    """`record` is run.json. It still says "running" after a kill, but then nobody holds the folder's lock."""
    if record["status"] in _STORED:
        return State(record["status"])
    try:
        return State.RUNNING if is_locked(folder) else State.KILLED
    except OSError:
        return State.NOT_FINISHED


def is_locked(folder: Path) -> bool:
    """filelock would create the file and need to write to it, so this asks for a shared lock on it, read-only.

    That keeps out no other reader. It lasts an instant, and a run that is starting waits for seconds.
    """
    try:
        with open(folder / LOCK, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False
