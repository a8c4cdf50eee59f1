"""Token ids with their document boundaries: what a chunk of rows becomes, and what the store holds."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash

_CHECKSUM_TOKENS = 1 << 22  # The most tokens that are copied at once to take checksums.
_LABEL_MULTIPLIER = np.int32(65_599)  # It enters the stored checksums, so it never changes.


class Tokens(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray | None  # None where they equal the ids.

    @property
    def labels_or_ids(self) -> np.ndarray:
        return self.ids if self.labels is None else self.labels

    @classmethod
    def join(cls, stretches: Sequence["Tokens"]) -> "Tokens":
        ids = np.concatenate([stretch.ids for stretch in stretches])
        if all(stretch.labels is None for stretch in stretches):
            return cls(ids, labels=None)
        return cls(ids, np.concatenate([stretch.labels_or_ids for stretch in stretches], dtype=np.int32))


class RowNumbers(NamedTuple):
    """Where in its input each entry of `Documents` begins."""

    values: np.ndarray  # Counted from 1.
    are_lines: np.ndarray  # Whether the value counts lines, and not rows.

    @classmethod
    def join(cls, parts: Sequence["RowNumbers"]) -> "RowNumbers":
        return cls(np.concatenate([part.values for part in parts]), np.concatenate([part.are_lines for part in parts]))


@dataclass
class Documents:
    """All but the ids and the labels have an entry for each document, or several for a very long one."""

    ids: np.ndarray
    lengths: np.ndarray
    continues: np.ndarray  # Whether the document goes on in the next entry.
    labels: np.ndarray | None = None  # None where they equal the ids.
    checksums: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))  # `with_checksums` fills them in.
    numbers: RowNumbers | None = None  # None in what an earlier release stored.

    @property
    def tokens(self) -> Tokens:
        return Tokens(self.ids, self.labels)

    @property
    def count(self) -> int:
        """The documents that end here."""
        return int((~self.continues).sum())

    @classmethod
    def join(cls, batches: Sequence["Documents"]) -> "Documents":
        if len(batches) == 1:
            return batches[0]
        tokens = Tokens.join([batch.tokens for batch in batches])
        numbers = [batch.numbers for batch in batches if batch.numbers is not None]
        return cls(
            ids=tokens.ids,
            lengths=np.concatenate([batch.lengths for batch in batches]),
            continues=np.concatenate([batch.continues for batch in batches]),
            labels=tokens.labels,
            checksums=np.concatenate([batch.checksums for batch in batches]),
            numbers=RowNumbers.join(numbers) if len(numbers) == len(batches) else None,
        )

    def with_checksums(self) -> "Documents":
        self.checksums = self.computed_checksums()
        return self

    def computed_checksums(self) -> np.ndarray:
        spans = itertools.pairwise([0, *np.cumsum(self.lengths).tolist()])
        if len(self.ids) <= _CHECKSUM_TOKENS:
            content = self._checksum_input(0, len(self.ids))
            checksums = [xxhash.xxh32_intdigest(content[start:end]) for start, end in spans]
        else:
            checksums = [self._checksum_in_pieces(start, end) for start, end in spans]
        return np.array(checksums, np.uint32)

    def _checksum_input(self, start: int, end: int) -> memoryview:
        """The ids, mixed with those labels that differ from them."""
        ids = self.ids[start:end].astype(np.int32)
        if self.labels is not None:
            ids = ids + (self.labels[start:end] - ids) * _LABEL_MULTIPLIER
        return ids.data

    def _checksum_in_pieces(self, start: int, end: int) -> int:
        checksum = xxhash.xxh32()
        for piece_start in range(start, end, _CHECKSUM_TOKENS):
            piece_end = min(piece_start + _CHECKSUM_TOKENS, end)
            checksum.update(self._checksum_input(piece_start, piece_end))
        return checksum.intdigest()
