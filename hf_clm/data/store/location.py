"""Where token stores are kept, and what the user is told if that folder cannot be written."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from hf_clm.errors import RunError, UserError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a failed write into an error that names the cause and the fix."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        problem = f"cannot write the token store {folder}: {cause}."
        if error.errno in _NO_ROOM:
            raise RunError(f"{problem} Free space, or set cache_dir.") from error
        raise UserError(f"{problem} Set cache_dir to a folder that can be written.") from error
