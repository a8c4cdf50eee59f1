"""Corpora of random ids, in any number of documents."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

VOCABULARY = 32_000
_DOCUMENTS_AT_ONCE = 100_000
_DOCUMENTS_TO_A_FILE = 2_000_000
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_UINT16 = 8


def write_rows(folder: Path, documents: int, mean_length: int) -> None:
    """Parquet files with a column of ids."""
    folder.mkdir()
    random = np.random.default_rng(0)
    schema = pa.schema({"input_ids": pa.list_(pa.int16())})
    for first in range(0, documents, _DOCUMENTS_TO_A_FILE):
        with pq.ParquetWriter(folder / f"{first:010}.parquet", schema) as writer:
            for lengths in _lengths(min(_DOCUMENTS_TO_A_FILE, documents - first), mean_length, seed=first):
                ids = random.integers(VOCABULARY, size=lengths.sum(), dtype=np.int16)
                offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
                writer.write_table(pa.table([pa.ListArray.from_arrays(offsets, ids)], schema=schema))


def write_megatron(prefix: Path, documents: int, mean_length: int, sparse: bool) -> None:
    """A sparse .bin takes no room, and all its ids are 0. The .idx takes 20 bytes a document."""
    random = np.random.default_rng(0)
    with open(f"{prefix}.idx", "wb") as index, open(f"{prefix}.bin", "wb") as tokens:
        index.write(_MEGATRON_MAGIC + struct.pack("<QBQQ", 1, _MEGATRON_UINT16, documents, documents + 1))
        for lengths in _lengths(documents, mean_length):
            index.write(lengths.astype("<i4").tobytes())
        size = 0
        for lengths in _lengths(documents, mean_length):
            ends = size + 2 * np.cumsum(lengths)
            index.write((ends - 2 * lengths).astype("<i8").tobytes())
            size = int(ends[-1])
            if not sparse:
                tokens.write(random.integers(VOCABULARY, size=lengths.sum(), dtype=np.uint16).tobytes())
        tokens.truncate(size)
        for first in range(0, documents + 1, _DOCUMENTS_AT_ONCE):
            index.write(np.arange(first, min(first + _DOCUMENTS_AT_ONCE, documents + 1), dtype="<i8").tobytes())


def _lengths(documents: int, mean_length: int, seed: int = 0) -> Iterator[np.ndarray]:
    random = np.random.default_rng(seed)
    for first in range(0, documents, _DOCUMENTS_AT_ONCE):
        yield random.integers(2, 2 * mean_length - 1, size=min(_DOCUMENTS_AT_ONCE, documents - first))
