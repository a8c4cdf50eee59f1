"""Token ids with their document boundaries: what a chunk of rows becomes, and what the store holds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash


@dataclass
class Tally:
    """The account of some rows: each is among `documents` or `skipped`."""

    documents: int = 0
    tokens: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    first_bad: list[str] = field(default_factory=list)  # "line 7: why", for the first few
    largest_id: int = -1
    largest_id_at: str = ""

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
        return cls(**{**fields, "skipped": Counter(fields["skipped"])})

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "skipped": dict(self.skipped)}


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
        ids = self.ids.astype(np.int32)
        if self.labels is not None:
            ids = ids + (self.labels - ids) * np.int32(65_599)
        view = memoryview(ids)  # type: ignore[arg-type]
        self.checksums = np.array([xxhash.xxh32_intdigest(view[a:b]) for a, b in spans], np.uint32)
        return self

    @classmethod
    def join(cls, pieces: Sequence["Documents"]) -> "Documents":
        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(piece, name) for piece in pieces])

        labels = None
        if any(piece.labels is not None for piece in pieces):
            labels = np.concatenate([p.ids if p.labels is None else p.labels for p in pieces], dtype=np.int32)
        return cls(joined("ids"), joined("lengths"), joined("continues"), labels, joined("checksums"))
