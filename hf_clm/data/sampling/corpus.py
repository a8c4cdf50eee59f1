"""Documents laid end to end, so that any stretch of tokens is index arithmetic."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hf_clm.data.reading.rows import IGNORED
from hf_clm.data.sampling import holding_out, overlap
from hf_clm.data.store.array_builder import Builder
from hf_clm.data.store.arrays import Arrays
from hf_clm.data.store.document_index import ArrayIndex, IndexWriter
from hf_clm.data.store.documents import Documents, Tokens
from hf_clm.data.store.in_memory import TokensInMemory
from hf_clm.data.store.protocols import DocumentIndex, TokenReader, digest_of_documents
from hf_clm.data.store.row_places import RowPlaces
from hf_clm.data.store.token_store import StoredDocuments

_TOKENS_READ_AT_ONCE = 1 << 20
_WIDEST_GAP_READ = 1 << 14  # In tokens. It is a page of the store's labels.


@dataclass
class Corpus:
    reader: TokenReader
    index: DocumentIndex
    places: RowPlaces = field(default_factory=RowPlaces)  # Tells the row that a token came from.
    arrays: Arrays = field(default_factory=Arrays)  # Keeps what is computed from the documents.

    @classmethod
    def of(cls, stored: StoredDocuments) -> "Corpus":
        return cls(stored.reader, stored.index, stored.places, stored.arrays)

    @classmethod
    def of_batches(cls, batches: Sequence[Documents]) -> "Corpus":
        """Of documents in memory."""

        def build(builder: Builder) -> None:
            writer = IndexWriter(builder)
            for batch in batches:
                checksums = batch.checksums if len(batch.checksums) else np.zeros(len(batch.lengths), np.uint32)
                writer.add(batch.lengths, checksums, batch.continues)
            writer.finish()

        index = ArrayIndex.of(Arrays().get("documents", build, items=len(batches)))
        return cls(TokensInMemory([batch.tokens for batch in batches]), index)

    @classmethod
    def of_segments(cls, segments: Sequence[Tokens], bounds: np.ndarray) -> "Corpus":
        """Of tokens in memory, or of none where only the documents' lengths matter."""
        digest = digest_of_documents(bounds, checksums=np.zeros(0, np.uint32))
        return cls(TokensInMemory(segments), ArrayIndex(bounds, checksums=None, digest=digest))

    @property
    def documents(self) -> int:
        return self.index.documents

    @property
    def tokens(self) -> int:
        return self.index.tokens

    @property
    def bounds(self) -> np.ndarray:
        """Where each document starts, and then where the last one ends. It may be huge, and slow at first use."""
        return self.index.bounds

    @property
    def has_labels(self) -> bool:
        """Without any, every token is its own label."""
        return self.reader.has_labels

    @property
    def verified(self) -> bool:
        return self.reader.verified

    def digest(self) -> str:
        return self.index.digest

    def read(self, start: int, end: int) -> Tokens:
        return self.reader.read(start, end)

    def notice_changes(self) -> None:
        """Call it before reading a sample or a batch."""
        self.arrays.notice_changes()
        self.reader.notice_changes()

    def fetch_ahead(self, starts: np.ndarray, ends: np.ndarray) -> None:
        """A hint that these stretches will soon be read."""
        self.reader.fetch_ahead(starts, ends)

    def count_labels(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """How many tokens of each stretch have a label. The stretches do not overlap, and little else is read."""
        counts = ends - starts
        if not self.has_labels or not counts.any():
            return counts
        order = np.flatnonzero(counts)
        order = order[np.argsort(starts[order], kind="stable")]
        starts, ends = starts[order], ends[order]
        needs_own_read = (starts[1:] - ends[:-1] > _WIDEST_GAP_READ) | (np.diff(starts // _TOKENS_READ_AT_ONCE) > 0)
        for first, last in itertools.pairwise([0, *(np.flatnonzero(needs_own_read) + 1).tolist(), len(order)]):
            labels = self.read(starts.item(first), ends.item(last - 1)).labels
            if labels is not None:
                places = np.flatnonzero(labels != IGNORED) + starts[first]
                counts[order[first:last]] = places.searchsorted(ends[first:last]) - places.searchsorted(
                    starts[first:last]
                )
        return counts

    def hold_out(self, percentage: float) -> tuple["Corpus", "Corpus"]:
        """The corpus to train on and the one to evaluate on. Documents stay whole, unless there is only one."""
        kept, held_out = holding_out.divide(self.index, self.arrays, percentage)
        return self._of_side(kept), self._of_side(held_out)

    def shared_with(self, other: "Corpus") -> int | None:
        """How many of our documents `other` holds too. None if one has no checksums, and is too large to read."""
        return overlap.count_shared(self, other)

    def _of_side(self, side: holding_out.Side) -> "Corpus":
        return Corpus(
            reader=holding_out.ChosenTokens(self.reader, side.choice),
            index=side.index,
            places=self.places.within(side.choice),
            arrays=self.arrays.child(side.index.digest),
        )
