"""The limit on a row's length, for rows that come from a table or from Python and so have no length in a file.

Such a row is as long as the shortest JSON that could hold it, so whatever a JSON file may hold, they may too.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hf_clm.data.reading.opening import MAX_ROW_BYTES
from hf_clm.errors import RunError

_BYTES_PER_ID = len("1,")
_MAX_BYTES_PER_CHARACTER = 4
_PIECE_CHARACTERS = 1 << 22


def is_too_long(value: object) -> bool:
    """`value` is one of `Rows.values`."""
    if isinstance(value, str) and _MAX_BYTES_PER_CHARACTER * len(value) <= MAX_ROW_BYTES:
        return False
    return _size_in_bytes(value) > MAX_ROW_BYTES


def too_many_ids(lengths: np.ndarray) -> np.ndarray:
    """For each row of ids, whether it is past the limit."""
    return lengths * _BYTES_PER_ID > MAX_ROW_BYTES


@contextmanager
def out_of_memory_named(label: str) -> Iterator[None]:
    """Name the input when memory runs out. A row within the limit may still be too much for this machine."""
    try:
        yield
    except MemoryError as error:
        # The traceback's frames hold the row, and even a message needs memory.
        traceback.clear_frames(error.__traceback__)
        raise RunError(f"{label}: memory ran out while its rows were read. Split its longest rows.") from None


def _size_in_bytes(value: object) -> int:
    if isinstance(value, str):
        return _utf8_size(value)
    if isinstance(value, np.ndarray):
        return value.size * _BYTES_PER_ID
    if isinstance(value, dict):
        return sum(map(_size_in_bytes, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_size_in_bytes, value))
    return 0


def _utf8_size(text: str) -> int:
    """The text is encoded in pieces, so that a long one is never held twice."""
    if text.isascii():
        return len(text)
    size = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        size += len(text[start : start + _PIECE_CHARACTERS].encode(errors="replace"))
    return size
