"""One array in a file: its bytes, and then a checksum of each page of them."""

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, SupportsIndex, TypedDict

import numpy as np
import xxhash

from hf_clm.data.store.allowance import Allowance
from hf_clm.data.store.index import Damaged
from hf_clm.data.store.part_format import PAGE_CHECKSUM_TYPE, page_checksum
from hf_clm.data.store.stamp import Stamp
from hf_clm.errors import RunError
from hf_clm.system import disk
from hf_clm.system.byte_ranges import mapped

_PAGE_BYTES = 1 << 14
# A larger file, or one beyond the allowance, is verified as it is read, unless it has been written to.
_BYTES_VERIFIED_WHEN_OPENED = 1 << 26
_VERIFIED_IN_ALL_FILES = Allowance(1 << 29)
_LARGEST_SLICE_VERIFIED = 1 << 22  # In bytes. A larger slice is verified as it is read.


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
        self._size_lost = ""
        try:
            content = mapped(path)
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
        return _reopen, (self.path.absolute(), self.record)

    def array(self) -> np.ndarray:
        return self.view(0, self.record["dtype"], shape=tuple(self.record["shape"]), strides=None)

    def view(self, offset: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> np.ndarray:
        kind = _VerifiedAtUse if False in self._is_page_verified else _MappedArray
        view = kind(shape, dtype, buffer=self._bytes, offset=offset, strides=strides)
        view.file = self
        view.offset = offset
        return view

    def offset_of(self, view: np.ndarray) -> int | None:
        """Where a view's first element lies in the file, or None if it is not of this file."""
        offset = view.ctypes.data - self._bytes.ctypes.data
        return offset if 0 <= offset < len(self._bytes) else None

    def verify(self, pages: Iterable[int]) -> None:
        """Those that have not been verified yet. Damage is an error that stops the run."""
        try:
            self._verify(pages)
        except Damaged as damage:
            raise _report(self.path, damage) from None

    def verify_whole(self) -> None:
        if False in self._is_page_verified:
            self.verify(range(len(self._checksums)))

    def notice_changes(self) -> None:
        """If the file has been written to, verify again all that may have been read from it."""
        stamp = Stamp.of(self.path)
        if stamp == self._stamp:
            return
        is_same_file = stamp is not None and self._stamp is not None and stamp.inode == self._stamp.inode
        try:
            if stamp is not None and is_same_file and stamp.size < self._size:
                self._size_lost = f"it has {stamp.size} bytes, and not {self._size}"
            if self._size_lost:  # Touching the pages that are lost would kill the process.
                raise Damaged(self._size_lost)
            self._verify_checksums()
            for page, is_verified in enumerate(self._is_page_verified):
                if is_verified:
                    self._verify_page(page)
        except Damaged as damage:
            raise _report(self.path, damage) from None
        self._stamp = stamp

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


class _MappedArray(np.ndarray):
    """It and its slices are pickled as their place in the file, so a spawned worker maps them and gets no copy."""

    file: ArrayFile | None = None  # A view that numpy makes has none, and finds it in its base.
    offset = 0

    def __array_wrap__(  # type: ignore[override]
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> np.ndarray | np.generic:
        """What is computed from it is a plain array, or a plain number."""
        plain = array.view(np.ndarray)
        return plain[()] if return_scalar else plain

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        holder: object = self
        while isinstance(holder, _MappedArray) and holder.file is None:
            holder = holder.base
        if isinstance(holder, _MappedArray) and holder.file is not None:
            offset = holder.file.offset_of(self)
            if offset is not None:
                return ArrayFile.view, (holder.file, offset, self.dtype.str, self.shape, self.strides)
        return self.view(np.ndarray).__reduce_ex__(protocol)


class _VerifiedAtUse(_MappedArray):
    """Indexing and searching verify the pages that they go by. Arithmetic on all of it verifies none."""

    def item(self, row: int) -> Any:  # type: ignore[override]
        value = super().item(row)
        self._verify_row(row if self.ndim == 1 else row // self.shape[1])
        return value

    def __getitem__(self, key: Any) -> Any:
        result = self.view(np.ndarray)[key]
        if self.file is None:
            return result
        rows = key[0] if isinstance(key, tuple) else key
        if isinstance(rows, int | np.integer):
            self._verify_row(int(rows))
        elif isinstance(rows, slice):
            chosen = range(len(self))[rows]
            offset = self.file.offset_of(result)
            if offset is not None and len(chosen) * abs(result.strides[0]) > _LARGEST_SLICE_VERIFIED:
                return self.file.view(offset, result.dtype.str, result.shape, result.strides)
            if chosen:
                self._verify_from_to(min(chosen[0], chosen[-1]), max(chosen[0], chosen[-1]))
        else:
            rows = np.asarray(rows)
            self._verify_rows(np.flatnonzero(rows) if rows.dtype == bool else rows)
        return result

    def searchsorted(self, values: Any, side: Any = "left", sorter: None = None) -> Any:  # type: ignore[override]
        """However the search went, its answer is right if the two items on either side of it are."""
        places = self.view(np.ndarray).searchsorted(values, side)
        if not len(self):
            return places
        if isinstance(places, np.ndarray):
            self._verify_rows(np.clip([places - 1, places], 0, len(self) - 1))
        else:
            self._verify_from_to(max(int(places) - 1, 0), min(int(places), len(self) - 1))
        return places

    def _verify_row(self, row: int) -> None:
        row %= len(self)
        self._verify_from_to(row, row)

    def _verify_from_to(self, first_row: int, last_row: int) -> None:
        if self.file is not None:
            start, last = sorted((self.offset + first_row * self.strides[0], self.offset + last_row * self.strides[0]))
            self.file.verify(range(start // _PAGE_BYTES, (last + self._row_bytes() - 1) // _PAGE_BYTES + 1))

    def _verify_rows(self, rows: np.ndarray) -> None:
        if self.file is not None and rows.size:
            starts = self.offset + rows.astype(np.int64).ravel() % len(self) * self.strides[0]
            pages = np.concatenate([starts, starts + self._row_bytes() - 1]) // _PAGE_BYTES
            self.file.verify(set(pages.tolist()))

    def _row_bytes(self) -> int:
        return self.itemsize if self.ndim == 1 else self.shape[1] * self.strides[1]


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
