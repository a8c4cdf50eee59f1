"""NumPy's .npy. Only its header is parsed, and so no pickle is ever loaded."""

import io
import math
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib import format as npy_format

from hf_clm.data.token_files.token_file import CHUNK_ITEMS, Head, TokenFile, check_size
from hf_clm.errors import UserError, first_line

MAGIC = npy_format.MAGIC_PREFIX
# The third version differs from the second only in the names of fields, which ids do not have.
_HEADER_READERS = {
    (1, 0): npy_format.read_array_header_1_0,
    (2, 0): npy_format.read_array_header_2_0,
    (3, 0): npy_format.read_array_header_2_0,
}


@dataclass(frozen=True)
class Rows:
    count: int
    width: int
    unit = "row"

    def ends(self) -> Iterator[np.ndarray]:
        for first in range(0, self.count, CHUNK_ITEMS):
            yield (np.arange(first, min(first + CHUNK_ITEMS, self.count)) + 1) * self.width

    def number_at(self, token: int) -> int:
        return token // self.width + 1


def open_file(head: Head) -> TokenFile:
    path = head.path
    stream = io.BytesIO(head.content)
    try:
        version = npy_format.read_magic(stream)
        if version not in _HEADER_READERS:
            raise ValueError(f"its version, {version[0]}.{version[1]}, is unknown")
        shape, is_by_column, dtype = _HEADER_READERS[version](stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise UserError(f"the header of {path} cannot be read ({first_line(error)}). Copy it again.") from error

    if dtype.hasobject:
        raise UserError(
            f"{path} holds pickled Python objects, which are never loaded. "
            "Save the ids as one array of integers, or as JSON rows of input_ids."
        )
    if dtype.kind not in "iu":
        raise UserError(f"{path} holds {dtype.name} values, and token ids are integers. Convert it, or leave it out.")
    if len(shape) not in (1, 2) or min(shape) < 0:
        raise UserError(f"{path} has the shape {shape}. Save the ids in one dimension, or in two with a row each.")
    if is_by_column and len(shape) == 2 and min(shape) > 1:
        raise UserError(f"{path} is stored column by column. Save numpy.ascontiguousarray of it.")
    tokens = math.prod(shape)
    offset = stream.tell()
    check_size(head, offset + tokens * dtype.itemsize, f"its header states {tokens:,} ids of {dtype.name}")
    # A single column is a flat array in all but shape.
    rows = Rows(*shape) if len(shape) == 2 and shape[1] > 1 else None
    return TokenFile(path, "NumPy", dtype=dtype, tokens=tokens, offset=offset, documents=rows)
