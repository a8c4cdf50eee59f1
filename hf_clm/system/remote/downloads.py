"""Whole copies of remote files that must be mapped, such as document indexes. They lie outside the cache's bound."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from hf_clm.errors import RunError
from hf_clm.system import disk
from hf_clm.system.remote import clients
from hf_clm.system.remote.access import RemoteFile

FOLDER = "downloads-v1"
_REQUEST_BYTES = 4 << 20
_CONCURRENT_REQUESTS = 8


def download(file: RemoteFile) -> Path:
    cache = file.access.cache
    assert cache is not None, "urls.begin_job names the cache"
    entry = cache / FOLDER / disk.digest_of(file.stamp)
    copy = entry / f"copy-{file.url.rpartition('/')[2]}"
    if file.access.hold:
        file.access.hold(cache, entry)
    if _is_whole(copy, file):
        return copy
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with FileLock(entry / "_lock"):
            if not _is_whole(copy, file):
                _write(file, copy)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise RunError(
            f"cannot keep a copy of {file.url} in {entry}: {cause}. Free space, or set cache_dir."
        ) from error
    return copy


def _is_whole(copy: Path, file: RemoteFile) -> bool:
    return copy.is_file() and copy.stat().st_size == file.size


def _write(file: RemoteFile, copy: Path) -> None:
    partial = copy.with_name("_partial")  # One name, so that what a kill has left is written over.

    def write_range(start: int) -> None:
        data = clients.fetch(file, start, min(start + _REQUEST_BYTES, file.size))
        with open(partial, "r+b") as target:
            target.seek(start)
            target.write(data)

    try:
        partial.write_bytes(b"")
        with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
            list(pool.map(write_range, range(0, file.size, _REQUEST_BYTES)))
        disk.sync(partial)
        partial.replace(copy)
    finally:
        partial.unlink(missing_ok=True)
