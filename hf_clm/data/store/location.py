"""Where token stores are kept, and what the user is told if that folder cannot be written."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from hf_clm.errors import RunError, UserError
from hf_clm.system import console

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class NoRoom(RunError):
    """The cache's disk is full."""


def cache_folder(cache_dir: str | None) -> Path:
    return Path(cache_dir or constants.HF_HOME).expanduser() / "hf-clm"


def check_cache_folder(cache_dir: str | None) -> None:
    """Call it before the first download. It does not try to write, since a full store needs no writing."""
    folder = cache_folder(cache_dir)
    for path in (folder, *folder.parents):
        if os.path.isdir(path):
            return
        if os.path.lexists(path):
            key = "cache_dir" if cache_dir else "HF_HOME"
            raise UserError(f"cannot write the token store {folder}: {path} is not a folder. Set {key} to a folder.")


def is_read_only(folder: Path) -> bool:
    """If it does not exist, the nearest folder above it tells."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.isdir(path))
    return not os.access(existing, os.W_OK)


def spare_cache(cache: Path) -> Path:
    """Where the arrays go that a read-only cache lacks. A node's ranks share it, and a later start finds it."""
    user = os.getuid() if hasattr(os, "getuid") else 0  # Windows has a temporary folder for each user.
    folder = Path(tempfile.gettempdir(), f"hf-clm-{user}")
    with writing_to(folder, "the folder"):
        folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != user:
        raise UserError(f"{cache} cannot be written, and {folder} is another user's. Set cache_dir, or TMPDIR.")
    console.note(f"{cache} cannot be written, so the arrays that it lacks are kept in {folder}.")
    return folder


@contextlib.contextmanager
def writing_to(folder: Path, what: str = "the token store") -> Iterator[None]:
    """Turn a failed write into an error that names the cause and the fix."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        problem = f"cannot write {what} {folder}: {cause}."
        if error.errno in _NO_ROOM:
            raise NoRoom(f"{problem} Free space, or set cache_dir.") from error
        raise UserError(f"{problem} Set cache_dir to a folder that can be written.") from error
