"""Documents laid end to end, so that any stretch of tokens is index arithmetic."""

import bisect
import itertools
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import xxhash

from hf_clm.data.reading.rows import IGNORED
from hf_clm.data.store.documents import Tokens
from hf_clm.data.store.row_places import RowPlaces
from hf_clm.data.store.verifier import StoredDocuments, Verifier
from hf_clm.errors import UserError

_HOLDOUT_SEED = 0  # This is not the run's seed, so that every run holds out the same documents.
_SHORTEST_DOCUMENT = 2  # One token to predict, and one to predict it from.
_CHECKSUM_BITS = 32
_FILTER_SIZE = 1 << 22
_TOKENS_READ_AT_ONCE = 1 << 20
_WIDEST_GAP_READ = 1 << 14  # In tokens. It is a page of the store's labels.


@dataclass
class Corpus:
    segments: list[Tokens]  # Views into mapped memory, which together hold all the tokens in order.
    bounds: np.ndarray  # Where each document starts, and then where the last one ends.
    checksums: np.ndarray  # One for each document.
    verifier: Verifier = field(default_factory=Verifier)
    places: RowPlaces = field(default_factory=RowPlaces)  # Tells the row that a token came from.

    @classmethod
    def of(cls, stored: StoredDocuments) -> "Corpus":
        batches = stored.batches
        if not batches:
            return cls(segments=[], bounds=np.zeros(1, int), checksums=np.zeros(0, np.uint32))
        ends = np.cumsum(np.concatenate([batch.lengths for batch in batches]), dtype=np.int64)
        checksums = np.concatenate([batch.checksums for batch in batches])
        ends_document = ~np.concatenate([batch.continues for batch in batches])
        if not ends_document.all():
            # A very long document has several entries, and its checksum is the sum of theirs.
            running_sums = np.cumsum(checksums, dtype=np.uint32)[ends_document]
            checksums = np.diff(running_sums, prepend=np.uint32(0))
            ends = ends[ends_document]
        return cls(
            segments=[Tokens(batch.ids, batch.labels) for batch in batches if len(batch.ids)],
            bounds=np.concatenate([[0], ends]),
            checksums=checksums,
            verifier=stored.verifier,
            places=stored.places,
        )

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A worker that is spawned gets a copy of the tokens, so they are verified before they are copied."""
        self.verifier.notice_changes()
        if not self.verifier.complete:
            self.verifier.verify(self.segments)
        return Corpus, (self.segments, self.bounds, self.checksums)

    @property
    def documents(self) -> int:
        return len(self.bounds) - 1

    @property
    def tokens(self) -> int:
        return int(self.bounds[-1])

    def read(self, start: int, end: int) -> Tokens:
        views = self._views(start, end)
        if not self.verifier.complete:
            self.verifier.verify(views)
        if len(views) == 1:
            return views[0]
        return Tokens.join(views)

    @cached_property
    def has_labels(self) -> bool:
        """Without any, every token is its own label."""
        return any(segment.labels is not None for segment in self.segments)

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

    def digest(self) -> str:
        """The same for the same documents, wherever and in whatever format they were stored."""
        return xxhash.xxh3_64_hexdigest(self.bounds.tobytes() + self.checksums.tobytes())

    def hold_out(self, percentage: float) -> tuple["Corpus", "Corpus"]:
        """The corpus to train on and the one to evaluate on. Documents stay whole, unless there is only one."""
        if self.documents <= 1:
            return self._hold_out_tail(percentage)
        wanted = max(1, round(self.documents * percentage / 100))
        count = min(wanted, self.documents - 1)
        shuffled = np.random.RandomState(_HOLDOUT_SEED).permutation(self.documents)
        is_held_out = np.zeros(self.documents, bool)
        is_held_out[shuffled[:count]] = True
        return self._subset(~is_held_out), self._subset(is_held_out)

    def shared_with(self, other: "Corpus") -> int:
        """How many of our documents `other` holds too."""
        if not self.documents:
            return 0
        # The other corpus may be huge. A filter on the checksums' low bits spares us sorting all of it.
        low_bits = _FILTER_SIZE - 1
        occurs_here = np.zeros(_FILTER_SIZE, bool)
        occurs_here[self.checksums & low_bits] = True
        candidates = np.flatnonzero(occurs_here[other.checksums & low_bits])
        our_keys = self._document_keys(np.arange(self.documents))
        return int(np.isin(our_keys, other._document_keys(candidates)).sum())

    def _document_keys(self, documents: np.ndarray) -> np.ndarray:
        """Each document's length and checksum, as one number."""
        lengths = self.bounds[documents + 1] - self.bounds[documents]
        return (lengths << _CHECKSUM_BITS) + self.checksums[documents]

    @cached_property
    def _segment_bounds(self) -> list[int]:
        lengths = [len(segment.ids) for segment in self.segments]
        return np.cumsum([0, *lengths]).tolist()

    def _views(self, start: int, end: int) -> list[Tokens]:
        """The tokens from `start` to `end`, as one view for each segment that they lie in."""
        bounds = self._segment_bounds
        number = bisect.bisect_right(bounds, start) - 1
        views = []
        while start < end:
            ids, labels = self.segments[number]
            first = start - bounds[number]
            last = end - bounds[number]
            views.append(Tokens(ids[first:last], None if labels is None else labels[first:last]))
            number += 1
            start = bounds[number]
        return views

    def _subset(self, is_chosen: np.ndarray) -> "Corpus":
        # Neighbours that are both chosen form one stretch, which starts and ends where the choice changes.
        changes = np.flatnonzero(np.diff(is_chosen, prepend=False, append=False))
        stretches = self.bounds[changes].reshape(-1, 2)
        segments = []
        for start, end in stretches.tolist():
            segments += self._views(start, end)
        lengths = np.diff(self.bounds)[is_chosen]
        return Corpus(
            segments=segments,
            bounds=np.concatenate([[0], np.cumsum(lengths)]),
            checksums=self.checksums[is_chosen],
            verifier=self.verifier,
            places=self.places.within(stretches),
        )

    def _hold_out_tail(self, percentage: float) -> tuple["Corpus", "Corpus"]:
        tail_length = max(_SHORTEST_DOCUMENT, round(self.tokens * percentage / 100))
        head_length = self.tokens - tail_length
        if head_length < _SHORTEST_DOCUMENT:
            raise UserError(f"{self.tokens} tokens are too few to hold any out. Add data, or give a validation_file.")
        head_and_tail = Corpus(
            segments=self.segments,
            bounds=np.array([0, head_length, self.tokens]),
            # The tail gets the inverted checksum, so that it never counts as a copy of the head.
            checksums=np.append(self.checksums, ~self.checksums),
            verifier=self.verifier,
            places=self.places,
        )
        is_tail = np.array([False, True])
        return head_and_tail._subset(~is_tail), head_and_tail._subset(is_tail)
