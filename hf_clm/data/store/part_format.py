"""How documents lie in a part: as a stream of Arrow batches, which is checksummed in pages."""

import numpy as np
import pyarrow as pa
import xxhash

from hf_clm.data.store.documents import Documents

FORMAT_VERSION = 1
PAGE_BYTES = 1 << 16  # The kernel reads this much ahead anyway.
PAGE_CHECKSUM_TYPE = np.dtype("<u4")
TOKEN_COLUMNS = ("input_ids", "labels")


def page_checksum(page: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(page) & 0xFFFFFFFF


def to_batch(documents: Documents) -> pa.RecordBatch:
    offsets = np.concatenate([[0], np.cumsum(documents.lengths)]).astype(np.int32)
    if documents.labels is None:
        labels = pa.nulls(len(documents.lengths), pa.list_(pa.int32()))
    else:
        labels = pa.ListArray.from_arrays(offsets, documents.labels)
    return pa.record_batch(
        {
            "input_ids": pa.ListArray.from_arrays(offsets, documents.ids),
            "labels": labels,
            "continues": documents.continues,
            "checksum": documents.checksums,
        }
    )


def from_batch(batch: pa.RecordBatch) -> Documents:
    """The ids and the labels are views into the batch's memory."""
    ids = batch["input_ids"]
    labels = batch["labels"]
    return Documents(
        ids=ids.flatten().to_numpy(),
        lengths=np.diff(ids.offsets.to_numpy()),
        continues=batch["continues"].to_numpy(zero_copy_only=False),
        labels=None if labels.null_count else labels.flatten().to_numpy(),
        checksums=batch["checksum"].to_numpy(),
    )
