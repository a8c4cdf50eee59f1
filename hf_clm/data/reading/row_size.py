"""The limit on a row's length, for rows that come from a table or from Python and so have no length in a file.

Such a row is as long as the shortest JSON that could hold it, so whatever a JSON file may hold, they may too.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hf_clm.data.reading.opening import MAX_ROW_BYTES
from hf_clm.errors import RunError

_BYTES_AN_ID = len("1,")
_PIECE = 1 << 22


def is_too_long(value: Any) -> bool:
    """`value` is a text, or a tuple: messages and tools, or ids, labels and mask."""
    if isinstance(value, str) and 4 * len(value) <= MAX_ROW_BYTES:
        return False
    return _size(value) > MAX_ROW_BYTES


def too_many_ids(lengths: np.ndarray) -> np.ndarray:
    return lengths * _BYTES_AN_ID > MAX_ROW_BYTES


@contextmanager
def out_of_memory_named(label: str) -> Iterator[None]:
    """A row within the limit may still be too much for this machine."""
    try:
        yield
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # they hold the row, and even a message needs memory
        raise RunError(f"{label}: memory ran out while its rows were read. Split its longest rows.") from None


def _size(value: Any) -> int:
    if isinstance(value, str):
        if value.isascii():
            return len(value)
        return sum(len(value[at : at + _PIECE].encode(errors="replace")) for at in range(0, len(value), _PIECE))
    if isinstance(value, np.ndarray):
        return value.size * _BYTES_AN_ID
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return 0
