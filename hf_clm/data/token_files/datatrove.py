"""datatrove's own files. The .ds holds only ids, the .ds.index where each document ends, and a .ds.loss a mask."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hf_clm.data.reading.opening import read_errors_named
from hf_clm.data.token_files.token_file import CHUNK_ITEMS, Head, TokenFile, check_size, read_array, read_number
from hf_clm.errors import UserError
from hf_clm.system.urls import DataPath

_DTYPES = (np.dtype("<u2"), np.dtype("<u4"))


@dataclass(frozen=True)
class Index:
    path: DataPath
    documents: int
    unit = "document"

    def end_of(self, document: int) -> int:
        return read_number(self.path, 8 * document, "<i8")

    def ends(self) -> Iterator[np.ndarray]:
        latest = 0
        with read_errors_named(self.path), self.path.open("rb") as stream:
            for first in range(0, self.documents, CHUNK_ITEMS):
                ends = read_array(stream, 8 * first, "<i8", min(CHUNK_ITEMS, self.documents - first))
                is_wrong = np.diff(ends, prepend=latest) < 0
                if is_wrong.any():
                    number = first + is_wrong.argmax() + 1
                    raise UserError(f"{self.path} is damaged: document {number} ends before it starts. Copy it again.")
                latest = ends.item(-1)
                yield ends

    def number_at(self, token: int) -> int:
        return bisect.bisect_right(range(self.documents), token, key=self.end_of) + 1


def open_pair(data: Head, index_head: Head, mask: Head | None) -> TokenFile:
    """The index counts the ids, so the size of the .ds gives their type."""
    index = Index(index_head.path, documents=index_head.size // 8)
    tokens = index.end_of(index.documents - 1) if index.documents else 0
    for dtype in _DTYPES:
        if data.size == tokens * dtype.itemsize and index_head.size % 8 == 0:
            if mask:
                check_size(mask, tokens, f"it needs one for each id of {data.path.name}")
            return TokenFile(
                data.path, "datatrove", dtype=dtype, tokens=tokens, documents=index, index=index_head, mask=mask
            )
    raise UserError(
        f"{data.path} has {data.size:,} bytes, but {index.path.name} describes {tokens:,} ids of 2 or 4. "
        "One of them is cut off, or the two are not a pair. Copy both again."
    )
