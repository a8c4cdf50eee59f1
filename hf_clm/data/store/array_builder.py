"""Making arrays of any size without holding them in the heap."""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hf_clm.data.store.array_file import ArrayRecord, seal
from hf_clm.system import disk
from hf_clm.system.types import JsonObject

_CHUNK_ITEMS = 1 << 17
_LARGEST_SCRATCH_IN_HEAP = 1 << 20  # In bytes.


def chunks(length: int) -> Iterator[tuple[int, int]]:
    """The starts and ends by which to walk through a long array. A chunk of int64 takes 1 MiB."""
    for start in range(0, length, _CHUNK_ITEMS):
        yield start, min(start + _CHUNK_ITEMS, length)


class GrowingArray:
    """With `columns`, it is a table to which rows are appended."""

    def __init__(self, path: Path | None, dtype: DTypeLike, columns: int | None) -> None:
        self.dtype = np.dtype(dtype)
        self._path = path
        self._row_shape = () if columns is None else (columns,)
        self._length = 0
        self._unwritten = bytearray()

    def __len__(self) -> int:
        return self._length

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._length, *self._row_shape)

    def append(self, values: ArrayLike) -> None:
        rows = np.asarray(values, self.dtype).reshape(-1, *self._row_shape)
        self._length += len(rows)
        self._unwritten += rows.tobytes()
        if len(self._unwritten) >= _CHUNK_ITEMS:
            self.flush()

    def so_far(self) -> np.ndarray:
        """All that has been appended. Once nothing more will be, it may be changed in place."""
        if self._path is None or not self._length:
            return np.frombuffer(self._unwritten, self.dtype).reshape(self.shape)
        self.flush()
        return np.asarray(np.memmap(self._path, self.dtype, mode="r+", shape=self.shape))

    def flush(self) -> None:
        if self._path is not None:
            with open(self._path, "ab") as file:
                file.write(self._unwritten)
            self._unwritten.clear()


class Builder:
    """What a function that builds arrays writes to: files in `folder`, or without one the heap."""

    def __init__(self, folder: Path | None) -> None:
        self.values: JsonObject = {}  # Small results, which are kept beside the arrays.
        self._folder = folder
        self._arrays: dict[str, GrowingArray | np.ndarray] = {}
        self._scratch_files: list[Path] = []

    def growing(self, name: str, dtype: DTypeLike, columns: int | None = None) -> GrowingArray:
        """An array to append to."""
        array = GrowingArray(self._folder / name if self._folder else None, dtype, columns)
        self._arrays[name] = array
        return array

    def zeros(self, name: str, dtype: DTypeLike, length: int) -> np.ndarray:
        """An array to fill in place."""
        array = _zeros_in(self._folder / name, dtype, length) if self._folder else np.zeros(length, dtype)
        self._arrays[name] = array
        return array

    def scratch(self, dtype: DTypeLike, length: int) -> np.ndarray:
        """Zeros to work in, which are not kept. They can be sorted or shuffled in place."""
        if self._folder is None or length * np.dtype(dtype).itemsize <= _LARGEST_SCRATCH_IN_HEAP:
            return np.zeros(length, dtype)
        return _zeros_in(self._scratch_file(self._folder), dtype, length)

    def growing_scratch(self, dtype: DTypeLike, columns: int | None = None) -> GrowingArray:
        """An array to append to, which is not kept."""
        return GrowingArray(self._scratch_file(self._folder) if self._folder else None, dtype, columns)

    def finish_in_heap(self) -> dict[str, np.ndarray]:
        arrays = {}
        for name, array in self._arrays.items():
            arrays[name] = array.so_far() if isinstance(array, GrowingArray) else array
            arrays[name].flags.writeable = False
        return arrays

    def finish_files(self) -> dict[str, ArrayRecord]:
        assert self._folder is not None
        for path in self._scratch_files:
            path.unlink(missing_ok=True)
        records = {}
        for name, array in self._arrays.items():
            if isinstance(array, GrowingArray):
                array.flush()
            records[name] = seal(self._folder / name, array.dtype, array.shape)
        return records

    def _scratch_file(self, folder: Path) -> Path:
        self._scratch_files.append(folder / f"_scratch-{len(self._scratch_files)}")
        return self._scratch_files[-1]


def _zeros_in(path: Path, dtype: DTypeLike, length: int) -> np.ndarray:
    size = length * np.dtype(dtype).itemsize
    with open(path, "w+b") as file:
        if not size:
            return np.zeros(0, dtype)
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):
            # A full disk is an error here. Met through mapped memory, it would kill the process.
            with disk.where_supported():
                os.posix_fallocate(file.fileno(), 0, size)
        return np.frombuffer(mmap.mmap(file.fileno(), size), dtype)
