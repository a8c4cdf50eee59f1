"""One array in a file: its bytes, and then a checksum of each page of them."""

import contextlib
import math
import random
from collections.abc import Iterable
from pathlib import Path
from typing import SupportsIndex, TypedDict

import numpy as np
import pyarrow as pa
import xxhash
from numpy.lib.array_utils import byte_bounds

from hf_clm.data.store.allowance import Allowance
from hf_clm.data.store.index import Damaged
from hf_clm.data.store.part_format import PAGE_CHECKSUM_TYPE, page_checksum
from hf_clm.data.store.stamp import Stamp
from hf_clm.errors import RunError
from hf_clm.system import disk

_PAGE_BYTES = 1 << 16
# Of a larger file, or one beyond the allowance, only some pages are verified, if it has not been written to.
_BYTES_VERIFIED_WHOLE = 1 << 28
_VERIFIED_WHOLE = Allowance(1 << 30)
_PAGES_SAMPLED = 16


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
        self._is_verified_whole = False
        self._array_bytes = math.prod(record["shape"]) * np.dtype(record["dtype"]).itemsize
        self._pages = math.ceil(self._array_bytes / _PAGE_BYTES)
        self._size = self._array_bytes + self._pages * PAGE_CHECKSUM_TYPE.itemsize
        self._stamp = Stamp.of(path)
        try:
            with pa.memory_map(str(path)) as file:
                self._bytes = np.frombuffer(file.read_buffer(), np.uint8)
        except OSError as error:
            raise Damaged("it is missing" if self._stamp is None else "it cannot be read") from error
        self._bytes.flags.writeable = False
        if len(self._bytes) != self._size:
            raise Damaged(f"it has {len(self._bytes)} bytes, and not {self._size}")
        if list(self._stamp or ()) != record["stamp"]:
            self._verify_whole()
            self.record["stamp"] = list(self._stamp or ())
        elif self._size <= min(_BYTES_VERIFIED_WHOLE, _VERIFIED_WHOLE.left):
            _VERIFIED_WHOLE.take(self._size, owner=self)
            self._verify_whole()
        else:
            # This generator is its own, so that each start takes other pages and no seeded one is drawn from.
            self._verify(random.Random().sample(range(self._pages), min(self._pages, _PAGES_SAMPLED)))

    def __reduce__(self) -> tuple[object, ...]:
        return _reopen, (self.path.absolute(), self.record)

    def array(self) -> np.ndarray:
        array = self._bytes[: self._array_bytes].view(self.record["dtype"]).reshape(self.record["shape"])
        mapped = array.view(_MappedArray)
        mapped.file = self
        return mapped

    def notice_changes(self) -> None:
        """If the file has been written to, verify it again."""
        stamp = Stamp.of(self.path)
        if stamp == self._stamp:
            return
        is_same_file = stamp is not None and self._stamp is not None and stamp.inode == self._stamp.inode
        if stamp is not None and is_same_file and stamp.size < self._size:
            # Touching the pages that are lost would kill the process.
            raise _report(self.path, Damaged(f"it has {stamp.size} bytes, and not {self._size}"))
        self._is_verified_whole = False
        self.verify_whole()
        self._stamp = stamp

    def verify_whole(self) -> None:
        if self._is_verified_whole:
            return
        try:
            self._verify_whole()
        except Damaged as damage:
            raise _report(self.path, damage) from None

    def offset_of(self, view: np.ndarray) -> int | None:
        """Where a view's first element lies in the file, or None if it is not of this file."""
        start, end = byte_bounds(self._bytes)
        address = view.ctypes.data
        return address - start if start <= address < end else None

    def view(self, offset: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
        mapped = np.ndarray(shape, dtype, buffer=self._bytes, offset=offset, strides=strides).view(_MappedArray)
        mapped.file = self
        return mapped

    def _verify_whole(self) -> None:
        self._verify(range(self._pages))
        self._is_verified_whole = True

    def _verify(self, pages: Iterable[int]) -> None:
        content = self._bytes[: self._array_bytes].data
        stored = self._bytes[self._array_bytes :]
        if xxhash.xxh3_64_hexdigest(stored.data) != self.record["checksum"]:
            raise Damaged("its checksums have changed")
        checksums = stored.view(PAGE_CHECKSUM_TYPE)
        for page in pages:
            first = page * _PAGE_BYTES
            page_content = content[first : first + _PAGE_BYTES]
            if page_checksum(page_content) != checksums.item(page):
                raise Damaged(f"its bytes {first:,} to {first + len(page_content) - 1:,} do not match their checksum")


class _MappedArray(np.ndarray):
    """It and its slices are pickled as their place in the file, so a spawned worker maps them and gets no copy."""

    file: ArrayFile | None = None  # A slice has none, and finds it in its base.

    def __array_wrap__(  # type: ignore[override]
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> np.ndarray | np.generic:
        """What is computed from it is a plain array, or a plain number."""
        plain = array.view(np.ndarray)
        return plain[()] if return_scalar else plain

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        holder: object = self
        while isinstance(holder, _MappedArray) and holder.file is None:
            holder = holder.base
        if isinstance(holder, _MappedArray) and holder.file is not None:
            offset = holder.file.offset_of(self)
            if offset is not None:
                return ArrayFile.view, (holder.file, offset, self.dtype.str, self.shape, self.strides)
        return self.view(np.ndarray).__reduce_ex__(protocol)


def _reopen(path: Path, record: ArrayRecord) -> ArrayFile:
    try:
        return ArrayFile(path, record)
    except Damaged as damage:
        raise _report(path, damage) from None


def _report(path: Path, damage: Damaged) -> RunError:
    """The file is removed, since the next start may not verify the page that is damaged."""
    with contextlib.suppress(OSError):
        path.unlink()
    fix = "Remove it, or set another cache_dir, and run" if path.exists() else "Run"
    return RunError(
        f"the cache's {path} is damaged: {damage}. {fix} the same command again: "
        "the file is made anew, and the run continues."
    )
