"""Megatron's pair of files. The .bin holds only ids, and the .idx their type, their sequences and their documents.

After its header, the index has each sequence's length, then each one's first byte, and then for each document its
first sequence, with the number of sequences last. A multimodal index ends with a byte for each sequence.
"""

import bisect
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from hf_clm.data.reading.opening import read_errors_named
from hf_clm.data.token_files.token_file import CHUNK_ITEMS, Head, TokenFile, read_array, read_number
from hf_clm.errors import UserError
from hf_clm.system.urls import DataPath

MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # The magic, the version, the type's code, and the lengths of the lists.
HEADER_BYTES = _HEADER.size
_VERSION = 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


@dataclass(frozen=True)
class Index:
    path: DataPath
    sequences: int
    entries: int  # In the list of documents, which is one more than there are.
    bytes_per_id: int
    data_bytes: int  # The size of the .bin.
    unit = "document"

    @property
    def pointers_at(self) -> int:
        return HEADER_BYTES + 4 * self.sequences

    @property
    def entries_at(self) -> int:
        return self.pointers_at + 8 * self.sequences

    def bytes_described(self) -> int:
        """Where the last sequence ends."""
        if not self.sequences:
            return 0
        last_length = read_number(self.path, self.pointers_at - 4, "<i4")
        return read_number(self.path, self.entries_at - 8, "<i8") + last_length * self.bytes_per_id

    def ends(self) -> Iterator[np.ndarray]:
        with read_errors_named(self.path), self.path.open("rb") as one, self.path.open("rb") as other:
            self._check_sequences(lengths_stream=one, pointers_stream=other)
            for next_sequences in self._sequences_after_documents(one):
                yield from self._starts_of(next_sequences, other)

    def number_at(self, token: int) -> int:
        def first_byte(sequence: int) -> int:
            return read_number(self.path, self.pointers_at + 8 * sequence, "<i8")

        def first_sequence(document: int) -> int:
            return read_number(self.path, self.entries_at + 8 * document, "<i8")

        sequence = bisect.bisect_right(range(self.sequences), token * self.bytes_per_id, key=first_byte) - 1
        return max(1, bisect.bisect_right(range(self.entries), sequence, key=first_sequence))

    def _check_sequences(self, lengths_stream: BinaryIO, pointers_stream: BinaryIO) -> None:
        """We read the .bin from end to end, so each sequence must begin where the one before ends."""
        position = 0
        for first in range(0, self.sequences, CHUNK_ITEMS):
            count = min(CHUNK_ITEMS, self.sequences - first)
            sizes = read_array(lengths_stream, HEADER_BYTES + 4 * first, "<i4", count) * self.bytes_per_id
            starts = read_array(pointers_stream, self.pointers_at + 8 * first, "<i8", count)
            ends = starts + sizes
            is_wrong = (sizes < 0) | (starts != np.concatenate([[position], ends[:-1]]))
            if is_wrong.any():
                raise self._damaged(f"sequence {first + is_wrong.argmax() + 1} does not follow on the one before it")
            position = ends.item(-1)

    def _sequences_after_documents(self, stream: BinaryIO) -> Iterator[np.ndarray]:
        latest = 0
        for first in range(0, self.entries, CHUNK_ITEMS):
            entries = read_array(stream, self.entries_at + 8 * first, "<i8", min(CHUNK_ITEMS, self.entries - first))
            is_wrong = (np.diff(entries, prepend=latest) < 0) | (entries > self.sequences)
            if is_wrong.any():
                raise self._damaged(f"the sequences of document {max(1, first + is_wrong.argmax())} are out of order")
            latest = entries.item(-1)
            yield entries[1:] if first == 0 and entries[0] == 0 else entries
        if latest < self.sequences:  # The writer was not told that the last document had ended.
            yield np.array([self.sequences])

    def _starts_of(self, sequences: np.ndarray, stream: BinaryIO) -> Iterator[np.ndarray]:
        """In tokens. Documents may have very many sequences, so the pointers are read a window at a time."""
        while len(sequences):
            first = sequences.item(0)
            within = sequences[: sequences.searchsorted(first + CHUNK_ITEMS)]
            count = min(within.item(-1) + 1, self.sequences) - first
            starts = np.append(read_array(stream, self.pointers_at + 8 * first, "<i8", count), self.data_bytes)
            yield starts[within - first] // self.bytes_per_id
            sequences = sequences[len(within) :]

    def _damaged(self, how: str) -> UserError:
        return UserError(f"{self.path} is damaged: {how}. Copy it again, or write the pair anew.")


def open_pair(data: Head, index_head: Head) -> TokenFile:
    path = index_head.path
    if not MAGIC.startswith(index_head.content[: len(MAGIC)]):
        raise UserError(
            f"{path} is not an index in Megatron's format. Copy it again, or if {data.path.name} holds nothing but "
            "ids, move the index away and set token_dtype."
        )
    if index_head.size < HEADER_BYTES:
        raise UserError(f"{path} is cut off within its header. Copy it again.")
    _, version, code, sequences, entries = _HEADER.unpack_from(index_head.content)
    if version != _VERSION:
        raise UserError(f"{path} has version {version} of Megatron's index, and only {_VERSION} is known. Convert it.")
    if code not in _DTYPES:
        raise UserError(f"{path} gives its ids the type {code}, which is none of Megatron's. Copy it again.")
    dtype = np.dtype(_DTYPES[code])
    index = Index(path, sequences=sequences, entries=entries, bytes_per_id=dtype.itemsize, data_bytes=data.size)

    expected = index.entries_at + 8 * entries
    if index_head.size not in (expected, expected + sequences):
        raise UserError(
            f"{path} has {index_head.size:,} bytes, but the {sequences:,} sequences in its header make {expected:,}. "
            "It is cut off or damaged, so copy it again."
        )
    described = index.bytes_described()
    if described != data.size or described % dtype.itemsize:
        raise UserError(
            f"{data.path} has {data.size:,} bytes, but {path.name} describes {described:,}. "
            "It is cut off, or the two are not a pair. Copy both again."
        )
    return TokenFile(
        data.path,
        format="Megatron" if index_head.size == expected else "multimodal Megatron",
        dtype=dtype,
        tokens=data.size // dtype.itemsize,
        documents=index,
        index=index_head,
    )
