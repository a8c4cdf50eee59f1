"""Token ids with their document boundaries: what a chunk of rows becomes, and what the store holds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

# Marks a stored tally, as a reason with no rows: an earlier release that shares the store would fail on a new key.
_COUNTS_BLANK_LINES = "blank_line"
_CHECKSUM_TOKENS = 1 << 22


@dataclass
class Tally:
    """The account of some rows: each is among `documents` or `skipped`."""

    documents: int = 0
    tokens: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    first_bad: list[str] = field(default_factory=list)  # "line 7: why", for the first few
    largest_id: int = -1
    largest_id_at: str = ""
    counts_blank_lines: bool = True  # False in what an earlier release stored

    def add(self, other: "Tally", label: str = "") -> None:
        prefix = f"{label}, " if label else ""
        self.documents += other.documents
        self.tokens += other.tokens
        self.skipped.update(other.skipped)
        self.first_bad = [*self.first_bad, *(prefix + problem for problem in other.first_bad)][:20]
        if other.largest_id > self.largest_id:
            self.largest_id, self.largest_id_at = other.largest_id, prefix + other.largest_id_at

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Tally":
        skipped = Counter(fields["skipped"])
        return cls(**{**fields, "skipped": +skipped}, counts_blank_lines=_COUNTS_BLANK_LINES in skipped)

    def to_json(self) -> dict[str, Any]:
        fields = {**vars(self), "skipped": dict(self.skipped)}
        if fields.pop("counts_blank_lines"):
            fields["skipped"][_COUNTS_BLANK_LINES] = 0
        return fields


@dataclass
class Documents:
    """One entry of `lengths` to a document, except that a very long one `continues` in the next entry."""

    ids: np.ndarray
    lengths: np.ndarray
    continues: np.ndarray
    labels: np.ndarray | None = None  # None where they equal the ids
    checksums: np.ndarray | None = None

    def with_checksums(self) -> "Documents":
        ends = np.cumsum(self.lengths).tolist()
        spans = list(zip([0, *ends], ends, strict=False))
        if len(self.ids) <= _CHECKSUM_TOKENS:
            view = self._summed(0, len(self.ids))
            checksums = [xxhash.xxh32_intdigest(view[start:end]) for start, end in spans]
        else:
            checksums = [self._checksum_in_pieces(start, end) for start, end in spans]
        self.checksums = np.array(checksums, np.uint32)
        return self

    def _summed(self, start: int, end: int) -> memoryview:
        """What a checksum is taken of: the ids, mixed with the labels that differ from them."""
        ids = self.ids[start:end].astype(np.int32)
        if self.labels is not None:
            ids = ids + (self.labels[start:end] - ids) * np.int32(65_599)
        return ids.data

    def _checksum_in_pieces(self, start: int, end: int) -> int:
        checksum = xxhash.xxh32()
        for at in range(start, end, _CHECKSUM_TOKENS):
            checksum.update(self._summed(at, min(at + _CHECKSUM_TOKENS, end)))
        return checksum.intdigest()

    @classmethod
    def join(cls, pieces: Sequence["Documents"]) -> "Documents":
        if len(pieces) == 1:
            return pieces[0]

        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(piece, name) for piece in pieces])

        labels = None
        if any(piece.labels is not None for piece in pieces):
            labels = np.concatenate([p.ids if p.labels is None else p.labels for p in pieces], dtype=np.int32)
        return cls(joined("ids"), joined("lengths"), joined("continues"), labels, joined("checksums"))
