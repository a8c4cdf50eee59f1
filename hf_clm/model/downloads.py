"""Telling a cache that cannot be written from a model that does not exist, which transformers reports alike."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from hf_clm.errors import RunError, UserError

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_WRITABLE = (errno.EACCES, errno.EROFS)


@contextlib.contextmanager
def naming_cache_errors(cache_dir: str | None) -> Iterator[None]:
    """Replace a UserError that the cache has caused by an error that says so."""
    cache = Path(cache_dir or constants.HF_HOME).expanduser().resolve()
    try:
        yield
    except UserError as error:
        cause = _system_error_behind(error)
        if cause is None or cause.errno is None:
            raise
        problem = f"cannot write to the cache {cache}: {os.strerror(cause.errno)}."
        if cause.errno in _NO_SPACE:
            raise RunError(f"{problem} Free space, or set cache_dir.") from error
        if cause.errno in _NOT_WRITABLE and Path(str(cause.filename)).resolve().is_relative_to(cache):
            raise UserError(f"{problem} Set cache_dir to a folder that can be written.") from error
        raise


def _system_error_behind(error: Exception) -> OSError | None:
    """The first cause that has an errno. transformers raises OSErrors of its own, which have none."""
    cause = error.__cause__
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno:
            return cause
        cause = cause.__cause__ or cause.__context__
    return None
