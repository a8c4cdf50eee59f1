"""Arrays that lie in a file. To their users they are numpy's arrays, read-only."""

from typing import Literal, Protocol, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

_LARGEST_SLICE_VERIFIED = 1 << 24  # In bytes. A larger slice is verified as it is read.

_Rows = int | np.integer | slice | np.ndarray


class _File(Protocol):
    def view(self, offset: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> np.ndarray: ...

    def offset_of(self, view: np.ndarray) -> int | None: ...

    def verify(self, start: int, end: int) -> None: ...

    def verify_at(self, offsets: np.ndarray) -> None: ...


class MappedArray(np.ndarray):
    """It and its slices are pickled as their place in the file, so a spawned worker maps them and gets no copy."""

    _file: _File | None = None  # A view that numpy makes has none of these three.
    _offset: int
    _plain: np.ndarray

    @classmethod
    def of(cls, plain: np.ndarray, file: _File, offset: int) -> Self:
        array = plain.view(cls)
        array._file = file
        array._offset = offset
        array._plain = plain
        return array

    def __array_wrap__(  # type: ignore[override]
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> np.ndarray | np.generic:
        """What is computed from it is a plain array, or a plain number."""
        plain = array.view(np.ndarray)
        return plain[()] if return_scalar else plain

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        holder: object = self
        while isinstance(holder, MappedArray) and holder._file is None:
            holder = holder.base
        if isinstance(holder, MappedArray) and holder._file is not None:
            offset = holder._file.offset_of(self)
            if offset is not None:
                return holder._file.view, (offset, self.dtype.str, self.shape, self.strides)
        return self.view(np.ndarray).__reduce_ex__(protocol)


class VerifiedAtUse(MappedArray):
    """Indexing and searching verify the pages that they go by. Arithmetic on all of it verifies none."""

    def item(self, index: int) -> int:  # type: ignore[override]
        value = super().item(index)
        row = index % self.size * len(self) // self.size
        self._verify_rows(row, row)
        return value

    def __getitem__(self, key: _Rows | tuple[_Rows, ...]) -> np.ndarray:  # type: ignore[override]
        if self._file is None:
            return self.view(np.ndarray)[key]
        result = self._plain[key]
        rows = key[0] if isinstance(key, tuple) else key
        if isinstance(rows, slice):
            chosen = range(len(self))[rows]
            if len(chosen) * abs(result.strides[0]) > _LARGEST_SLICE_VERIFIED:
                return VerifiedAtUse.of(result, self._file, offset=self._file.offset_of(result) or 0)
            if chosen:
                self._verify_rows(chosen[0], chosen[-1])
        elif isinstance(rows, (int, np.integer)):
            row = int(rows) % len(self)
            self._verify_rows(row, row)
        else:
            rows = np.asarray(rows)
            self._verify_each(np.flatnonzero(rows) if rows.dtype == bool else rows)
        return result

    def searchsorted(  # type: ignore[override]
        self, values: ArrayLike, side: Literal["left", "right"] = "left", sorter: None = None
    ) -> np.ndarray | np.intp:
        """However the search went, its answer is right if the items on both sides of it are."""
        places = self.view(np.ndarray).searchsorted(values, side)
        last = len(self) - 1
        if isinstance(places, np.ndarray):
            self._verify_each(np.append(np.maximum(places - 1, 0), np.minimum(places, last)))
        else:
            self._verify_rows(max(int(places) - 1, 0), min(int(places), last))
        return places

    def _verify_rows(self, first: int, last: int) -> None:
        if self._file is not None:
            step = self.strides[0]
            start = self._offset + min(first * step, last * step)
            self._file.verify(start, start + abs((last - first) * step) + self._row_bytes())

    def _verify_each(self, rows: np.ndarray) -> None:
        if self._file is not None and rows.size:
            starts = self._offset + rows.astype(np.int64).ravel() % len(self) * self.strides[0]
            self._file.verify_at(np.append(starts, starts + self._row_bytes() - 1))

    def _row_bytes(self) -> int:
        return self.itemsize if self.ndim == 1 else self.shape[1] * self.strides[1]
