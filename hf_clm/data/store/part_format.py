"""How documents lie in a part: as a stream of Arrow batches, which is checksummed in pages."""

import math

import numpy as np
import pyarrow as pa
import xxhash

from hf_clm.data.store.documents import Documents, RowNumbers

FORMAT_VERSION = 1
PAGE_BYTES = 1 << 16  # The kernel reads this much ahead anyway.
PAGE_CHECKSUM_TYPE = np.dtype("<u4")
TOKEN_COLUMNS = ("input_ids", "labels")
_LARGEST_ROW_NUMBER = 2**32 - 1  # A later row is stored as number 0, which stands for none.


def page_checksum(page: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(page) & 0xFFFFFFFF


def pages_in(size: int) -> int:
    return math.ceil(size / PAGE_BYTES)


def to_batch(documents: Documents) -> pa.RecordBatch:
    offsets = np.concatenate([[0], np.cumsum(documents.lengths)]).astype(np.int32)
    if documents.labels is None:
        labels = pa.nulls(len(documents.lengths), pa.list_(pa.int32()))
    else:
        labels = pa.ListArray.from_arrays(offsets, documents.labels)
    columns = {
        "input_ids": pa.ListArray.from_arrays(offsets, documents.ids),
        "labels": labels,
        "continues": documents.continues,
        "checksum": documents.checksums,
    }
    if documents.numbers is not None:  # An earlier release that shares the store overlooks these columns.
        numbers = documents.numbers.values
        columns["number"] = np.where(numbers <= _LARGEST_ROW_NUMBER, numbers, 0).astype(np.uint32)
        columns["is_line"] = documents.numbers.are_lines
    return pa.record_batch(columns)


def tokens_in(batch: pa.RecordBatch) -> int:
    return len(batch["input_ids"].flatten())


def from_batch(batch: pa.RecordBatch) -> Documents:
    """The ids and the labels are views into the batch's memory."""
    ids = batch["input_ids"]
    labels = batch["labels"]
    numbers = None
    if "number" in batch.schema.names:
        numbers = RowNumbers(batch["number"].to_numpy(), are_lines=batch["is_line"].to_numpy(zero_copy_only=False))
    return Documents(
        ids=ids.flatten().to_numpy(),
        lengths=np.diff(ids.offsets.to_numpy()),
        continues=batch["continues"].to_numpy(zero_copy_only=False),
        labels=None if labels.null_count else labels.flatten().to_numpy(),
        checksums=batch["checksum"].to_numpy(),
        numbers=numbers,
    )
