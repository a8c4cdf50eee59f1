"""The documents' bounds and checksums as arrays, and making them from batches of documents."""

from dataclasses import dataclass

import numpy as np

from hf_clm.data.store.array_builder import Builder
from hf_clm.data.store.arrays import Built
from hf_clm.data.store.protocols import digest_of_documents


@dataclass
class ArrayIndex:
    """A `DocumentIndex` whose arrays are at hand."""

    bounds: np.ndarray
    checksums: np.ndarray | None
    digest: str

    def __post_init__(self) -> None:
        self.documents = len(self.bounds) - 1
        self.tokens = int(self.bounds[-1])

    @classmethod
    def of(cls, built: Built) -> "ArrayIndex":
        """Of what an `IndexWriter` wrote."""
        return cls(built["bounds"], built["checksums"], built.values["digest"])


class IndexWriter:
    """Takes the entries of `Documents`, batch by batch."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._bounds = builder.growing("bounds", np.int64)
        self._checksums = builder.growing("checksums", np.uint32)
        self._bounds.append([0])
        self._tokens = 0
        self._open_checksum = np.zeros(1, np.uint32)  # Of the entries so far of a document that goes on.

    def add(self, lengths: np.ndarray, checksums: np.ndarray, continues: np.ndarray) -> None:
        if not len(lengths):
            return
        ends = self._tokens + np.cumsum(lengths, dtype=np.int64)
        self._tokens = ends.item(-1)
        self._bounds.append(ends[~continues])
        # A very long document has several entries, and its checksum is the sum of theirs.
        running_sums = np.cumsum(checksums, dtype=np.uint32) + self._open_checksum
        sums_at_bounds = np.concatenate([np.zeros(1, np.uint32), running_sums[~continues]])
        self._checksums.append(np.diff(sums_at_bounds))
        self._open_checksum = running_sums[-1:] - sums_at_bounds[-1:]

    def finish(self) -> None:
        self._builder.values["digest"] = digest_of_documents(self._bounds.so_far(), self._checksums.so_far())
