"""Turning the outcome of a command into one message and an exit status."""

import contextlib
import hashlib
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from hf_clm.errors import RunError, UserError
from hf_clm.system.console import printable

_WAIT_FOR_RANKS_SECONDS = 8


def exit_status(command: Callable[[], int]) -> int:
    try:
        return command()
    except (UserError, RunError) as error:
        _report_once(printable(f"hf-clm: error: {error}"))
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 130


def _report_once(message: str) -> None:
    """Print the message once per node, on whichever rank meets it first.

    The ranks may have no process group yet, so they meet in a folder. They wait for each other because
    the launcher kills the rest when one exits, which would hide both the message and their status.
    """
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE", 1)))
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        pointer = 'None. The cause is printed above this report, on the line that starts with "hf-clm:".'
        details = {"py_callstack": pointer, "timestamp": str(int(time.time()))}
        with contextlib.suppress(OSError):
            Path(error_file).write_text(json.dumps({"message": {"message": pointer, "extraInfo": details}}))
    if ranks == 1:
        print(message, file=sys.stderr, flush=True)
        return
    import psutil

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    launcher = psutil.Process().parent()
    launch = (launcher.pid, launcher.create_time(), os.environ.get("TORCHELASTIC_RESTART_COUNT"))
    meeting = Path(tempfile.gettempdir(), "hf-clm-" + hashlib.sha256(repr((launch, message)).encode()).hexdigest()[:24])
    try:
        meeting.mkdir(mode=0o700)
    except FileExistsError:
        with contextlib.suppress(OSError):
            (meeting / str(os.getpid())).touch()
        return
    except OSError:
        print(message, file=sys.stderr, flush=True)
        return
    print(f"\n{message}\n", file=sys.stderr, flush=True)
    deadline = time.monotonic() + _WAIT_FOR_RANKS_SECONDS
    while len(arrived := list(meeting.iterdir())) < ranks - 1 and time.monotonic() < deadline:
        time.sleep(0.05)
    if len(arrived) == ranks - 1:
        for mark in arrived:
            mark.unlink()
        meeting.rmdir()
