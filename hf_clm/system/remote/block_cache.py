"""The remote cache: blocks of remote files on a node's disk, within a bound, for all of the node's processes.

Each block is a file in one of a few generations, which are folders. New blocks go into the newest generation, and room
is made by removing the oldest one whole. So nothing is ever scanned, and a lookup tries a few folders.
A tally says how much each generation holds. Room is entered there before it is used, so a kill cannot break the bound.
Any of these files may be deleted at any time.
"""

import contextlib
import json
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import filelock
import xxhash

from hf_clm.system import console, disk

FOLDER = "remote-v1"
_TALLY = "tally.json"
_GENERATIONS = 8
_FILES_IN_A_GENERATION = 16384  # Or more in a large cache; small blocks must not use up a disk's inodes.
_USUAL_FILE_BYTES = 256 << 10
_DISK_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = 8
_FETCH_LOCKS = 256
_LOCK_SECONDS = 30
_POLL_SECONDS = 0.005
_ABANDONED_AFTER_SECONDS = 24 * 3600


@dataclass
class _Generation:
    number: int
    size: int = 0
    files: int = 0


def folder_in(cache: Path) -> Path:
    """Nodes that share a cache_dir each have a folder, so that none waits for another or pushes its blocks out."""
    return cache / FOLDER / disk.digest_of(socket.gethostname())


class BlockCache:
    """Each process has its own object. No method fails for the disk's sake, since a block can be fetched again."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self.limit = limit
        self.can_write = True
        self._thread_lock = threading.Lock()
        self._tally_lock = _lock_on(folder / "tally.lock")

    def get(self, name: str) -> bytes | None:
        for path in self._places_of(name):
            try:
                with open(path, "rb") as file:
                    checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            except OSError:
                continue
            if checksum == _checksum(name, data):  # Blocks are not flushed, so a power cut may damage one.
                return data
        return None

    def has(self, name: str) -> bool:
        return any(os.path.exists(path) for path in self._places_of(name))

    def put(self, blocks: Mapping[str, bytes]) -> None:
        size = sum(_size_on_disk(data) for data in blocks.values())
        if size > self.limit:
            return
        try:
            generation = self._reserve(size, files=len(blocks))
            with contextlib.suppress(FileNotFoundError):  # The generation has been removed since.
                for name, data in blocks.items():
                    partial = generation / f"_{uuid.uuid4().hex}"
                    partial.write_bytes(_checksum(name, data) + data)
                    partial.replace(generation / name)
            self.can_write = True
        except OSError as error:
            self.can_write = False
            cause = os.strerror(error.errno) if error.errno else "it stays locked"
            console.note(
                f"cannot write the remote cache {self.folder}: {cause}. Data at URLs is read without it, "
                "which is slow. Free space, lower remote_cache_gb, or set cache_dir."
            )

    @contextlib.contextmanager
    def fetching(self, name: str) -> Iterator[None]:
        """Of the processes that want a block at the same moment, one fetches it while the others wait."""
        number = xxhash.xxh3_64_intdigest(name.encode()) % _FETCH_LOCKS
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(_lock_on(self.folder / "locks" / str(number)))
            yield

    def _places_of(self, name: str) -> list[str]:
        return [f"{self.folder}/{number}/{name}" for number in reversed(self._numbers_on_disk())]

    def _numbers_on_disk(self) -> list[int]:
        try:
            return sorted(int(name) for name in os.listdir(self.folder) if name.isdecimal())
        except OSError:
            return []

    def _reserve(self, size: int, files: int) -> Path:
        with self._thread_lock, self._tally_lock:
            generations = self._read_tally()
            if not generations or self._is_full(generations[-1], size):
                newest = generations[-1].number if generations else max(self._numbers_on_disk(), default=0)
                generations.append(_Generation(newest + 1))
                _remove_abandoned(self.folder.parent)
            generations[-1].size += size
            generations[-1].files += files
            while sum(generation.size for generation in generations) > self.limit or len(generations) > _GENERATIONS:
                del generations[0]
            for number in set(self._numbers_on_disk()) - {generation.number for generation in generations}:
                shutil.rmtree(self.folder / str(number), ignore_errors=True)
            self._write_tally(generations)
            folder = self.folder / str(generations[-1].number)
            folder.mkdir(exist_ok=True)
            return folder

    def _is_full(self, generation: _Generation, size_to_add: int) -> bool:
        share = self.limit // _GENERATIONS
        most_files = max(_FILES_IN_A_GENERATION, 2 * share // _USUAL_FILE_BYTES)
        return generation.size + size_to_add > share or generation.files >= most_files

    def _read_tally(self) -> list[_Generation]:
        """Without a whole tally the cache starts empty."""
        try:
            return [_Generation(*map(int, row)) for row in json.loads((self.folder / _TALLY).read_bytes())]
        except (FileNotFoundError, ValueError, TypeError):
            return []

    def _write_tally(self, generations: list[_Generation]) -> None:
        """In place and in one write. Renaming over a file makes ext4 flush it, which takes far longer."""
        rows = [[generation.number, generation.size, generation.files] for generation in generations]
        with open(os.open(self.folder / _TALLY, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(json.dumps(rows).encode().ljust(_DISK_BLOCK_BYTES))


def _remove_abandoned(root: Path) -> None:
    """A container gets another host name each time, and would leave a full cache behind each time."""
    for tally in root.glob(f"*/{_TALLY}"):
        with contextlib.suppress(OSError):
            last_used = max(tally.stat().st_mtime, tally.parent.stat().st_mtime)
            if time.time() - last_used > _ABANDONED_AFTER_SECONDS and tally.parent != folder_in(root.parent):
                shutil.rmtree(tally.parent)


def _lock_on(file: Path) -> filelock.BaseFileLock:
    # The soft fallback takes a file's existence for the lock, so a killed process would hold it for ever.
    return filelock.FileLock(file, timeout=_LOCK_SECONDS, poll_interval=_POLL_SECONDS, fallback_to_soft=False)


def _checksum(name: str, data: bytes) -> bytes:
    return xxhash.xxh3_64_digest(data, seed=xxhash.xxh3_64_intdigest(name.encode()))


def _size_on_disk(data: bytes) -> int:
    """It rounds up, and leaves some room for the file's entry in its folder."""
    return ((len(data) + _CHECKSUM_BYTES) // _DISK_BLOCK_BYTES + 1) * _DISK_BLOCK_BYTES + 128
