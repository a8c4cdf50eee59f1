"""Naming the real cause of a failed write."""

import errno
import os
import shutil
from pathlib import Path

from hf_clm.errors import RunError, first_line
from hf_clm.system import console

_ADVICE = {
    errno.ENOSPC: "Make space",
    errno.EDQUOT: "Raise the quota or make space",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another file system",
    errno.EACCES: "Correct the folder's permissions",
    errno.EROFS: "Mount the disk for writing",
    errno.EIO: "Check the disk or its connection",
    errno.ESTALE: "Check the disk or its connection",
}
# torch.save says no more than this, whatever the system's reason was.
_TORCH_WRITE_FAILED = ("PytorchStreamWriter failed writing", "unexpected pos", "iostream error")
_NEXT = "Earlier checkpoints are whole, and the same command continues from them."


def is_the_disks(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_error(path: Path, error: Exception) -> RunError:
    """The disk is blamed only where the system blamed it."""
    number = _error_number(error)
    if number == errno.ENOSPC:
        return RunError(f"cannot write {path}: {os.strerror(number)}. {_free(path)}, so make space. {_NEXT}")
    if number is not None:
        return RunError(f"cannot write {path}: {os.strerror(number)}. {_ADVICE[number]}. {_NEXT}")
    if any(sign in str(error) for sign in _TORCH_WRITE_FAILED):
        return RunError(
            f"cannot write {path}: the disk refused the data. {_free(path)}; if it is full, make space. {_NEXT}"
        )
    return RunError(f"cannot write {path}: {type(error).__name__}: {first_line(error)}. Earlier checkpoints are whole.")


def _error_number(error: BaseException | None) -> int | None:
    """safetensors has the system's reason only in its text, and torch only in an earlier error."""
    while error is not None:
        for number in _ADVICE:
            if getattr(error, "errno", None) == number or f"(os error {number})" in str(error):
                return number
        error = error.__cause__ or error.__context__
    return None


def _free(path: Path) -> str:
    existing = next(folder for folder in path.absolute().parents if folder.exists())
    return f"The disk has {console.size(shutil.disk_usage(existing).free)} free"
