"""A download that fails for the cache's sake must not pass for a model that does not exist."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from hf_clm.errors import RunError, UserError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def naming_cache_errors(cache_dir: str | None) -> Iterator[None]:
    cache = Path(cache_dir or constants.HF_HOME).expanduser().resolve()
    try:
        yield
    except UserError as error:
        cause = error.__cause__
        while cause is not None and not (isinstance(cause, OSError) and cause.errno):
            cause = cause.__cause__ or cause.__context__
        if cause is None or cause.errno is None:
            raise
        problem = f"cannot write to the cache {cache}: {os.strerror(cause.errno)}."
        if cause.errno in _FULL:
            raise RunError(f"{problem} Free space, or set cache_dir.") from error
        if cause.errno in (errno.EACCES, errno.EROFS) and Path(str(cause.filename)).resolve().is_relative_to(cache):
            raise UserError(f"{problem} Set cache_dir to a folder that can be written.") from error
        raise
