"""Reading remote files in blocks: from the remote cache, from a request that is under way, or with a new request."""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeAlias

import xxhash

from hf_clm.errors import RunError, UserError
from hf_clm.system.remote import block_cache, clients
from hf_clm.system.remote.access import Access, RemoteFile

LARGE_BLOCK_BYTES = 256 << 10  # for reading in order, and for a corpus that fits in the cache
SMALL_BLOCK_BYTES = 8 << 10  # for scattered reads
REQUEST_BYTES = 2 << 20  # Neighbouring blocks are fetched together, up to this.
_MOST_BLOCKS_AHEAD = 65536

Blocks: TypeAlias = dict[int, bytes]  # by number


@dataclass(frozen=True)
class _Grid:
    """A file, cut into blocks of one size."""

    file: RemoteFile
    block_bytes: int

    @functools.cached_property
    def prefix(self) -> str:
        return xxhash.xxh3_128_hexdigest(f"{self.file.stamp}:{self.block_bytes}".encode())

    def name(self, number: int) -> str:
        return f"{self.prefix}-{number}"

    def numbers(self, start: int, end: int) -> range:
        end = min(end, self.file.size)
        return range(start // self.block_bytes, (end - 1) // self.block_bytes + 1) if start < end else range(0)

    def requests(self, numbers: Iterable[int]) -> Iterator[list[int]]:
        """Ascending numbers, in runs of neighbours."""
        run: list[int] = []
        for number in numbers:
            if run and (number != run[-1] + 1 or len(run) * self.block_bytes >= REQUEST_BYTES):
                yield run
                run = []
            run.append(number)
        if run:
            yield run


def read(file: RemoteFile, start: int, end: int, block_bytes: int = LARGE_BLOCK_BYTES) -> bytes:
    """Fewer bytes if the file ends before `end`."""
    grid = _Grid(file, block_bytes)
    numbers = grid.numbers(start, end)
    blocks = _fetcher().blocks(grid, numbers)
    offset = numbers.start * block_bytes
    return b"".join(blocks[number] for number in numbers)[start - offset : end - offset]


def fetch_ahead(file: RemoteFile, ranges: Iterable[tuple[int, int]], block_bytes: int = LARGE_BLOCK_BYTES) -> None:
    """Threads fetch these into the cache. What they fail to get is left to `read`, which retries and reports."""
    grid = _Grid(file, block_bytes)
    for start, end in ranges:
        _fetcher().hint(grid, grid.numbers(start, end))


def wait_for_hints() -> None:
    _fetcher().hints.join()


class _Fetcher:
    """One process's threads. They are daemons, so that no exit waits for blocks that nobody needs."""

    def __init__(self) -> None:
        self.hints: queue.Queue[tuple[_Grid, list[int], Future[Blocks]]] = queue.Queue()
        self._ahead: dict[str, Future[Blocks]] = {}  # by the block's name, while it is queued or being fetched
        self._bytes_ahead = 0
        self._threads = 0
        self._caches: dict[tuple[object, int], block_cache.BlockCache] = {}
        self._lock = threading.Lock()

    def blocks(self, grid: _Grid, numbers: range) -> Blocks:
        cache = self._cache(grid.file.access)
        found: Blocks = {}
        for number in numbers:
            ahead = self._ahead.get(grid.name(number))
            if ahead and not ahead.cancel():  # A hint that has not begun might wait behind many others.
                found |= ahead.result()
            if number not in found and cache and (data := cache.get(grid.name(number))):
                found[number] = data
        for run in grid.requests([number for number in numbers if number not in found]):
            found |= _fetch(grid, run, cache, patience=None)
        return found

    def hint(self, grid: _Grid, numbers: range) -> None:
        cache = self._cache(grid.file.access)
        if cache is None or not cache.can_write:
            return
        with self._lock:
            for run in grid.requests([number for number in numbers if grid.name(number) not in self._ahead]):
                size = len(run) * grid.block_bytes
                if self._bytes_ahead + size > cache.limit // 2 or len(self._ahead) >= _MOST_BLOCKS_AHEAD:
                    return  # More would push out blocks that have yet to be read.
                result: Future[Blocks] = Future()
                self._ahead |= {grid.name(number): result for number in run}
                self._bytes_ahead += size
                self.hints.put((grid, run, result))
                if self._threads < min(self.hints.unfinished_tasks, clients.CONCURRENT_REQUESTS):
                    self._threads += 1
                    threading.Thread(target=self._serve, name="hf-clm-fetch", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._follow(*self.hints.get())
            self.hints.task_done()

    def _follow(self, grid: _Grid, run: list[int], result: Future[Blocks]) -> None:
        found: Blocks = {}
        is_wanted = result.set_running_or_notify_cancel()
        try:
            cache = self._cache(grid.file.access)
            if is_wanted and cache:
                with contextlib.suppress(UserError, RunError):
                    for missing in grid.requests([number for number in run if not cache.has(grid.name(number))]):
                        found |= _fetch(grid, missing, cache, patience=0)
        finally:
            if is_wanted:
                result.set_result(found)
            with self._lock:
                self._bytes_ahead -= len(run) * grid.block_bytes
                for number in run:
                    del self._ahead[grid.name(number)]

    def _cache(self, access: Access) -> block_cache.BlockCache | None:
        if access.cache is None:
            return None
        key = (access.cache, access.cache_bytes)
        if key not in self._caches:
            folder = block_cache.folder_in(access.cache)
            if access.hold:
                access.hold(access.cache, folder)
            self._caches.setdefault(key, block_cache.BlockCache(folder, limit=access.cache_bytes))
        return self._caches[key]


_fetchers: dict[int, _Fetcher] = {}  # By process, since threads do not survive a fork.


def _fetcher() -> _Fetcher:
    process = os.getpid()
    return _fetchers.get(process) or _fetchers.setdefault(process, _Fetcher())


def _fetch(grid: _Grid, run: list[int], cache: block_cache.BlockCache | None, patience: float | None) -> Blocks:
    # Ranks read the same large blocks at the same time. Small ones are their own samples'.
    if cache is None or grid.block_bytes == SMALL_BLOCK_BYTES:
        return _request(grid, run, cache, patience)
    with cache.fetching(grid.name(run[0])):
        found = {number: data for number in run if (data := cache.get(grid.name(number)))}
        for missing in grid.requests([number for number in run if number not in found]):
            found |= _request(grid, missing, cache, patience)
        return found


def _request(grid: _Grid, run: list[int], cache: block_cache.BlockCache | None, patience: float | None) -> Blocks:
    size = grid.block_bytes
    data = clients.fetch(grid.file, run[0] * size, min((run[-1] + 1) * size, grid.file.size), patience)
    blocks = {number: data[index * size : (index + 1) * size] for index, number in enumerate(run)}
    if cache:
        cache.put({grid.name(number): block for number, block in blocks.items()})
    return blocks
