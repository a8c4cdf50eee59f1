"""Keeping a second live run out of a folder."""

import errno
import fcntl
import time
from pathlib import Path
from typing import TextIO

from hf_clm.errors import UserError
from hf_clm.system import console

NAME = "_lock"
_PATIENCE_SECONDS = 3  # the ranks of a run that was just killed take a moment to go


def take(folder: Path) -> TextIO:
    """The lock lasts until the file is closed or the process ends, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = open(folder / NAME, "a")  # noqa: SIM115
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}"
        raise UserError(f"cannot write to the run folder {folder} ({cause}). Choose another output_dir.") from error
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                console.warn(f"{folder} cannot be locked here. Take care that no other run uses it.")
                return file
        if time.monotonic() > deadline:
            file.close()
            raise UserError(
                f"{folder} is in use by another run that is still running. Stop that one, or choose another run_name."
            )
        time.sleep(0.1)
