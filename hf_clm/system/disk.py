"""Small files and checksums. A write is atomic: a kill or a power cut leaves the old file or the new one."""

import errno
import json
import math
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from hf_clm.system.types import Json

# Network and FUSE file systems answer with these when they lack an operation. A failed write has other numbers.
_NOT_SUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EPERM, errno.EACCES, errno.EISDIR)
_READ_BYTES = 2**20
# Stored digests depend on these two.
_STRETCHES = 256
_STRETCH_BYTES = 4096


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    if os.name == "nt":  # Windows cannot flush through a read-only handle.
        return
    with where_supported():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def where_supported() -> Iterator[None]:
    """Go on without an operation that this file system lacks."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NOT_SUPPORTED:
            raise


def write_text(path: Path, text: str, scratch_folder: Path | None = None) -> None:
    """The text is first written to a temporary file, in `scratch_folder` or else beside `path`."""
    partial = (scratch_folder or path.parent) / f"_{path.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        partial.write_text(text, encoding="utf-8")
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    write_text(path, to_json(value, indent) + "\n")


def read_json(path: Path) -> Json:
    return json.loads(path.read_text(encoding="utf-8"))


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(finite_or_null(value), indent=indent, allow_nan=False)


def finite_or_null(value: object) -> Json:
    """NaN and infinity are not JSON, and must not pass for measurements."""
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_null(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(_READ_BYTES):
            digest.update(block)
    return digest.hexdigest()


def sampled_digest(path: Path, whole_up_to: int) -> str:
    """A file of up to `whole_up_to` bytes counts whole. Of a larger one, its size and evenly spread stretches do."""
    size = path.stat().st_size
    if size <= whole_up_to:
        return file_digest(path)
    digest = xxhash.xxh3_128(str(size).encode())
    with open(path, "rb") as file:
        for offset in range(0, size, size // _STRETCHES):
            file.seek(offset)
            digest.update(file.read(_STRETCH_BYTES))
    return digest.hexdigest()


def digest_of(value: object) -> str:
    """A short name for a value, whatever the order of its keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())
