"""Byte ranges of many files, local or at URLs, with no descriptor held open."""

import os
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from hf_clm.system.remote import blocks, downloads, listings
from hf_clm.system.urls import DataPath, RemotePath

MOST_MAPS = 16384  # for each process, a quarter of what Linux allows by default
_SHARE_OF_THE_CACHE_FOR_WHOLE_CORPORA = 3 / 4

_maps: "OrderedDict[tuple[object, int], np.ndarray]" = OrderedDict()  # the one last used comes last


class ByteRanges:
    """Files are known by their number in `paths`. It pickles without any of their bytes."""

    def __init__(self, paths: Sequence[DataPath]) -> None:
        self.paths = list(paths)
        self._owner = object()  # Maps are not shared, since another reader may have come for a newer file.
        remote_files = [path.file for path in self.paths if isinstance(path, RemotePath)]
        self.is_remote = bool(remote_files)
        self._demand = listings.current().add_demand(remote_files)

    def __del__(self) -> None:
        if _maps:  # It is None while the interpreter shuts down.
            for number in range(len(self.paths)):
                _maps.pop((self._owner, number), None)

    def read(self, number: int, start: int, end: int) -> np.ndarray:
        """Read-only bytes, fewer if the file ends before `end`. Those of a local file are a view of its map."""
        path = self.paths[number]
        if isinstance(path, RemotePath):
            return np.frombuffer(blocks.read(path.file, int(start), int(end), self._block_bytes(path)), np.uint8)
        key = (self._owner, number)
        content = _maps.pop(key, None)
        if content is None:
            content = mapped(path)
            if len(_maps) >= MOST_MAPS:
                _maps.popitem(last=False)
        _maps[key] = content
        return content[start:end]

    def fetch_ahead(self, numbers: Iterable[int], starts: Iterable[int], ends: Iterable[int]) -> None:
        """A hint that these ranges will be read soon, by any process of the node. It neither waits nor fails."""
        if not self.is_remote:
            return
        ranges = defaultdict(list)
        for number, start, end in zip(numbers, starts, ends, strict=True):
            ranges[int(number)].append((int(start), int(end)))
        for number, ranges_of_file in ranges.items():
            path = self.paths[number]
            if isinstance(path, RemotePath):
                blocks.fetch_ahead(path.file, ranges_of_file, self._block_bytes(path))

    def _block_bytes(self, path: RemotePath) -> int:
        """Where the job's corpora do not fit in the cache, the rest of a large block would be gone before its turn."""
        fits = self._demand.size <= path.file.access.cache_bytes * _SHARE_OF_THE_CACHE_FOR_WHOLE_CORPORA
        return blocks.LARGE_BLOCK_BYTES if fits else blocks.SMALL_BLOCK_BYTES


def read_few(path: DataPath, start: int, end: int) -> bytes:
    """A small range, such as a header, without the large block around it."""
    if isinstance(path, RemotePath):
        return blocks.read(path.file, start, end, blocks.SMALL_BLOCK_BYTES)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(end - start)


def mapped(path: Path) -> np.ndarray:
    """A local file's bytes, read-only. Unlike numpy's and Python's maps, Arrow's keeps no descriptor."""
    with pa.memory_map(os.fspath(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


def local_copy(path: DataPath) -> Path:
    """A local file as it is, or a remote one downloaded whole, once. Such a copy lies outside the cache's bound."""
    return downloads.download(path.file) if isinstance(path, RemotePath) else path
