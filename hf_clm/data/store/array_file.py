"""One array in a file: its bytes, and then a checksum of each page of them."""

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

import numpy as np
import xxhash

from hf_clm.data.store.allowance import Allowance
from hf_clm.data.store.index import Damaged
from hf_clm.data.store.mapped_array import MappedArray, VerifiedAtUse
from hf_clm.data.store.part_format import PAGE_CHECKSUM_TYPE, page_checksum
from hf_clm.data.store.stamp import Stamp
from hf_clm.errors import RunError
from hf_clm.system import disk
from hf_clm.system.byte_ranges import mapped

_PAGE_BYTES = 1 << 14
_LARGEST_FILE_COPIED = 1 << 12  # A process may have only so many maps, and a mixture has thousands of such files.
# A larger file, or one beyond the allowance, is verified as it is read, unless it has been written to.
_BYTES_VERIFIED_WHEN_OPENED = 1 << 26
_VERIFIED_IN_ALL_FILES = Allowance(1 << 29)


class ArrayRecord(TypedDict):
    """What is known of a file, apart from it."""

    dtype: str
    shape: list[int]
    checksum: str  # Of the pages' checksums.
    stamp: list[int]  # The one that it had when it was last verified whole.


def seal(path: Path, dtype: np.dtype, shape: tuple[int, ...]) -> ArrayRecord:
    """Add the checksums to a file that holds the array's bytes."""
    checksums = bytearray()
    with open(path, "r+b") as file:
        while page := file.read(_PAGE_BYTES):
            checksums += page_checksum(page).to_bytes(PAGE_CHECKSUM_TYPE.itemsize, "little")
        file.write(checksums)
    disk.sync(path)
    checksum = xxhash.xxh3_64_hexdigest(checksums)
    return ArrayRecord(dtype=dtype.str, shape=list(shape), checksum=checksum, stamp=list(Stamp.of(path) or ()))


class ArrayFile:
    """A mapped file, which holds no descriptor. Opening it raises `Damaged` unless it fits its record."""

    def __init__(self, path: Path, record: ArrayRecord) -> None:
        self.path = path
        self.record = record.copy()
        array_bytes = math.prod(record["shape"]) * np.dtype(record["dtype"]).itemsize
        self._is_page_verified = bytearray(math.ceil(array_bytes / _PAGE_BYTES))
        self._size = array_bytes + len(self._is_page_verified) * PAGE_CHECKSUM_TYPE.itemsize
        self._stamp = Stamp.of(path)
        self._cut_short: Damaged | None = None
        try:
            is_tiny = self._stamp is not None and self._stamp.size <= _LARGEST_FILE_COPIED
            content = np.frombuffer(path.read_bytes(), np.uint8) if is_tiny else mapped(path)
        except OSError as error:
            raise Damaged("it is missing" if self._stamp is None else "it cannot be read") from error
        if len(content) != self._size:
            raise Damaged(f"it has {len(content)} bytes, and not {self._size}")
        self._bytes = content[:array_bytes]
        self._checksums = content[array_bytes:].view(PAGE_CHECKSUM_TYPE)
        self._verify_checksums()
        if list(self._stamp or ()) != record["stamp"]:
            self._verify(range(len(self._checksums)))
            self.record["stamp"] = list(self._stamp or ())
        elif self._size <= min(_BYTES_VERIFIED_WHEN_OPENED, _VERIFIED_IN_ALL_FILES.left):
            _VERIFIED_IN_ALL_FILES.take(self._size, owner=self)
            self._verify(range(len(self._checksums)))

    def __reduce__(self) -> tuple[object, ...]:
        """A spawned worker that cannot open the file would die with a traceback, so that is found out here."""
        if not self.path.exists():
            raise _report(self.path, Damaged("it is missing"))
        self.notice_changes()
        return _reopen, (self.path.absolute(), self.record)

    def array(self) -> np.ndarray:
        return self.view(0, self.record["dtype"], shape=tuple(self.record["shape"]), strides=None)

    def view(self, offset: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> np.ndarray:
        kind = VerifiedAtUse if False in self._is_page_verified else MappedArray
        return kind.of(np.ndarray(shape, dtype, buffer=self._bytes, offset=offset, strides=strides), self, offset)

    def offset_of(self, view: np.ndarray) -> int | None:
        """Where a view's first element lies in the file, or None if it is not of this file."""
        offset = view.ctypes.data - self._bytes.ctypes.data
        return offset if 0 <= offset < len(self._bytes) else None

    def verify(self, start: int, end: int) -> None:
        """The pages that hold these bytes, unless that has been done. Damage is an error that stops the run."""
        first_page = start // _PAGE_BYTES
        end_page = (end - 1) // _PAGE_BYTES + 1
        if self._is_page_verified.find(False, first_page, end_page) >= 0:
            self._verify_or_report(range(first_page, end_page))

    def verify_at(self, offsets: np.ndarray) -> None:
        """As `verify`, for single bytes."""
        pages = offsets // _PAGE_BYTES
        is_verified = np.frombuffer(self._is_page_verified, bool)
        self._verify_or_report(set(pages[~is_verified[pages]].tolist()))

    def verify_whole(self) -> None:
        self.verify(0, len(self._bytes))

    def notice_changes(self) -> None:
        """If the file has been written to, verify again all that may have been read from it."""
        stamp = Stamp.of(self.path)
        if stamp == self._stamp:
            return
        is_same_file = stamp is not None and self._stamp is not None and stamp.inode == self._stamp.inode
        if stamp is not None and is_same_file and stamp.size < self._size:
            self._cut_short = Damaged(f"it has {stamp.size} bytes, and not {self._size}")
        if self._cut_short:  # Touching the pages that are lost would kill the process, also once the file is removed.
            raise _report(self.path, self._cut_short)
        try:
            self._verify_checksums()
            for page, is_verified in enumerate(self._is_page_verified):
                if is_verified:
                    self._verify_page(page)
        except Damaged as damage:
            raise _report(self.path, damage) from None
        self._stamp = stamp

    def _verify_or_report(self, pages: Iterable[int]) -> None:
        try:
            self._verify(pages)
        except Damaged as damage:
            raise _report(self.path, damage) from None

    def _verify(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._is_page_verified[page]:
                self._verify_page(page)
                self._is_page_verified[page] = True

    def _verify_checksums(self) -> None:
        if xxhash.xxh3_64_hexdigest(self._checksums.view(np.uint8).data) != self.record["checksum"]:
            raise Damaged("its checksums have changed")

    def _verify_page(self, page: int) -> None:
        first = page * _PAGE_BYTES
        content = self._bytes[first : first + _PAGE_BYTES]
        if page_checksum(content.data) != self._checksums.item(page):
            raise Damaged(f"its bytes {first:,} to {first + len(content) - 1:,} do not match their checksum")


def _reopen(path: Path, record: ArrayRecord) -> ArrayFile:
    try:
        return ArrayFile(path, record)
    except Damaged as damage:
        raise _report(path, damage) from None


def _report(path: Path, damage: Damaged) -> RunError:
    """The file is removed, since the next start would not verify the damaged page of a large one."""
    with contextlib.suppress(OSError):
        path.unlink()
    fix = "Remove it, or set another cache_dir, and run" if path.exists() else "Run"
    return RunError(
        f"the cache's {path} is damaged: {damage}. {fix} the same command again: "
        "the file is made anew, and the run continues."
    )
