"""Reading the bodies of a source's units. Every read verifies the pages that it touches."""

import itertools
import os
import random
import statistics
import time
from functools import cached_property

import numpy as np

from hf_clm.data.prepared import damage, layout
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.layout import PAGE_BYTES, UnitShape, page_checksum
from hf_clm.data.prepared.stored_file import ListedFile
from hf_clm.system import byte_ranges, urls
from hf_clm.system.byte_ranges import ByteRanges

_CHECKSUM_BYTES = layout.CHECKSUM_TYPE.itemsize
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_BYTES_LIKELY_IN_MEMORY = 1 << 28
_READS_TIMED = 5
_SLOW_READ_SECONDS = 0.0003  # A local SSD is faster, and a network's file system slower.


class UnitPages:
    """A unit is known by its place among the source's. Making this touches no local unit."""

    def __init__(
        self, folder: CorpusFolder, names: list[str], shapes: list[UnitShape], page_checksums: ListedFile
    ) -> None:
        self.is_remote = folder.is_remote
        self.body_bytes = [shape.body_bytes for shape in shapes]
        self._folder = folder
        self._names = names
        self._prefix = f"{folder.path}/"
        self._first_pages = [0, *itertools.accumulate(shape.pages for shape in shapes)]
        self._page_checksums = page_checksums
        self._remote: ByteRanges | None = None
        if folder.is_remote:  # The page checksums come last.
            self._remote = ByteRanges([*(folder.path / name for name in names), page_checksums.path])
            for unit, size in enumerate(self.body_bytes):
                if urls.size_of(self._remote.paths[unit]) < size:  # The listing has told it.
                    raise damage.damaged(self._label(unit), "it is cut off")

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in self.__dict__.items() if key != "_mapped_checksums"}

    @cached_property
    def is_quick(self) -> bool:
        """Whether a read takes so little time that a thread to read ahead would cost more than it saves."""
        if self.is_remote:
            return False
        if sum(self.body_bytes) <= _BYTES_LIKELY_IN_MEMORY:
            return True
        draw = random.Random()  # It is its own, so that no seeded generator is drawn from.
        seconds = []
        for unit in draw.choices(range(len(self._names)), weights=self.body_bytes, k=_READS_TIMED):
            start = draw.randrange(self.body_bytes[unit])
            began = time.perf_counter()
            self._bytes(unit, start, start + 1)
            seconds.append(time.perf_counter() - began)
        return statistics.median(seconds) < _SLOW_READ_SECONDS

    def read(self, unit: int, start: int, count: int, dtype: np.dtype) -> np.ndarray:
        """`count` items from byte `start` on."""
        first_page = start // PAGE_BYTES
        end_page = -(-(start + count * dtype.itemsize) // PAGE_BYTES)
        first_byte = first_page * PAGE_BYTES
        end_byte = min(end_page * PAGE_BYTES, self.body_bytes[unit])
        content = self._bytes(unit, first_byte, end_byte)
        offset = 0
        for checksum in self._checksums(self._first_pages[unit] + first_page, end_page - first_page):
            if page_checksum(content[offset : offset + PAGE_BYTES]) != checksum:
                raise self._mismatch(unit, first_byte + offset)
            offset += PAGE_BYTES
        return np.frombuffer(content, dtype, count, start - first_byte)

    def fetch_ahead(self, ranges: list[tuple[int, int, int]]) -> None:
        """Each is a unit with a first byte and an end."""
        assert self._remote is not None
        wanted = []
        for unit, start, end in ranges:
            first_page, end_page = start // PAGE_BYTES, -(-end // PAGE_BYTES)
            wanted.append((unit, first_page * PAGE_BYTES, min(end_page * PAGE_BYTES, self.body_bytes[unit])))
            before = self._first_pages[unit]
            wanted.append(
                (len(self._names), (before + first_page) * _CHECKSUM_BYTES, (before + end_page) * _CHECKSUM_BYTES)
            )
        if wanted:
            self._remote.fetch_ahead(*zip(*wanted, strict=True))

    def _bytes(self, unit: int, start: int, end: int) -> memoryview:
        if self._remote is not None:
            content = self._remote.read(unit, start, end).data
        else:
            try:
                content = memoryview(_read_file(self._prefix + self._names[unit], start, end - start))
            except OSError as error:
                raise damage.unreadable(self._label(unit), error) from error
        if len(content) < end - start:
            raise damage.damaged(self._label(unit), "it is cut off")
        return content

    def _checksums(self, first: int, count: int) -> list[int]:
        if self._remote is None:
            return self._mapped_checksums[first : first + count].tolist()  # type: ignore[no-any-return]
        content = self._remote.read(len(self._names), first * _CHECKSUM_BYTES, (first + count) * _CHECKSUM_BYTES)
        return content.view(layout.CHECKSUM_TYPE).tolist()  # type: ignore[no-any-return]

    @cached_property
    def _mapped_checksums(self) -> np.ndarray:
        """They need no verifying, since a damaged one does not match its page."""
        self._page_checksums.check_size()
        with damage.reading(self._page_checksums.label):
            return byte_ranges.mapped(byte_ranges.local_copy(self._page_checksums.path)).view(layout.CHECKSUM_TYPE)

    def _mismatch(self, unit: int, first: int) -> damage.DamagedCorpus:
        self._page_checksums.verify()  # This raises if it is the checksum that has changed.
        last = min(first + PAGE_BYTES, self.body_bytes[unit]) - 1
        return damage.damaged(self._label(unit), f"its bytes {first:,} to {last:,} do not match their checksum")

    def _label(self, unit: int) -> str:
        return self._folder.label_of(self._names[unit])


def _read_file(path: str, start: int, size: int) -> bytes:
    """A map would make the system read megabytes around each sample, and would crash if its file shrank."""
    descriptor = os.open(path, _READ_ONLY)  # This takes half the time of `open`.
    try:
        os.lseek(descriptor, start, os.SEEK_SET)
        content = os.read(descriptor, size)
        while len(content) < size and (more := os.read(descriptor, size - len(content))):
            content += more
        return content
    finally:
        os.close(descriptor)
