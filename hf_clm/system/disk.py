"""Writing files so that a kill or a power cut leaves either the old one or the new one."""

import errno
import json
import math
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

# How network and FUSE file systems say that they do not do this. A failed write has other numbers, and is raised.
_NOT_SUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EPERM, errno.EACCES, errno.EISDIR)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    if os.name == "nt":  # Windows cannot flush through a read-only handle
        return
    with where_supported():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NOT_SUPPORTED:
            raise


def write_text(path: Path, text: str, scratch_folder: Path | None = None) -> None:
    partial = (scratch_folder or path.parent) / f"_{path.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        partial.write_text(text, encoding="utf-8")
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, to_json(value, indent) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(finite_or_null(value), indent=indent, allow_nan=False)


def finite_or_null(value: Any) -> Any:
    """NaN and infinity are not JSON, and must not pass for measurements."""
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def sampled_digest(path: Path, whole_up_to: int) -> str:
    """Of a larger file, only the size and 256 stretches spread through it count."""
    size = path.stat().st_size
    if size <= whole_up_to:
        return file_digest(path)
    digest = xxhash.xxh3_128(str(size).encode())
    with open(path, "rb") as file:
        for offset in range(0, size, size // 256):
            file.seek(offset)
            digest.update(file.read(4096))
    return digest.hexdigest()


def digest_of(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())
