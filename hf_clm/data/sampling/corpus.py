"""Documents laid end to end, so that any stretch of tokens is index arithmetic."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import xxhash

from hf_clm.data.store.documents import Documents
from hf_clm.data.store.verifier import Verifier
from hf_clm.errors import UserError

_HOLDOUT_SEED = 0  # not the run's seed, so that every run holds out the same documents


@dataclass
class Corpus:
    runs: list[tuple[np.ndarray, np.ndarray | None]]  # (ids, labels), memory-mapped
    bounds: np.ndarray  # where each document starts, and the last one's end
    checksums: np.ndarray
    verifier: Verifier = field(default_factory=Verifier)

    @classmethod
    def of(cls, batches: Sequence[Documents]) -> "Corpus":
        if not batches:
            return cls([], np.zeros(1, int), np.zeros(0, np.uint32))
        ends = np.cumsum(np.concatenate([batch.lengths for batch in batches]), dtype=np.int64)
        checksums = np.concatenate([batch.checksums for batch in batches])
        last = ~np.concatenate([batch.continues for batch in batches])
        if not last.all():
            running = np.cumsum(checksums, dtype=np.uint32)[last]
            ends, checksums = ends[last], np.diff(running, prepend=np.uint32(0))
        runs = [(batch.ids, batch.labels) for batch in batches if len(batch.ids)]
        return cls(runs, np.concatenate([[0], ends]), checksums, getattr(batches, "verifier", Verifier()))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A worker that is spawned gets a copy of the tokens, so they are verified before they are copied."""
        self.verifier.notice_changes()
        if not self.verifier.complete:
            self.verifier.verify(self.runs)
        return Corpus, (self.runs, self.bounds, self.checksums)

    @property
    def documents(self) -> int:
        return len(self.bounds) - 1

    @property
    def tokens(self) -> int:
        return int(self.bounds[-1])

    @cached_property
    def _run_starts(self) -> list[int]:
        return np.cumsum([0, *(len(ids) for ids, _ in self.runs)]).tolist()

    def _slices(self, start: int, end: int) -> list[tuple[np.ndarray, np.ndarray | None]]:
        run, slices = bisect.bisect_right(self._run_starts, start) - 1, []
        while start < end:
            (ids, labels), first = self.runs[run], self._run_starts[run]
            window = slice(start - first, end - first)
            slices.append((ids[window], None if labels is None else labels[window]))
            start, run = first + len(ids), run + 1
        return slices

    def read(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Ids and labels. Labels are None where they equal the ids."""
        slices = self._slices(start, end)
        if not self.verifier.complete:
            self.verifier.verify(slices)
        if len(slices) == 1:
            return slices[0]
        ids = np.concatenate([ids for ids, _ in slices])
        if all(labels is None for _, labels in slices):
            return ids, None
        return ids, np.concatenate([ids if labels is None else labels for ids, labels in slices], dtype=np.int32)

    def digest(self) -> str:
        """The same for the same documents, wherever and in whatever format they were stored."""
        return xxhash.xxh3_64_hexdigest(self.bounds.tobytes() + self.checksums.tobytes())

    def _subset(self, chosen: np.ndarray) -> "Corpus":
        edges = self.bounds[np.flatnonzero(np.diff(chosen, prepend=False, append=False))].reshape(-1, 2)
        runs = [piece for start, end in edges.tolist() for piece in self._slices(start, end)]
        bounds = np.concatenate([[0], np.cumsum(np.diff(self.bounds)[chosen])])
        return Corpus(runs, bounds, self.checksums[chosen], self.verifier)

    def hold_out(self, percentage: float) -> tuple["Corpus", "Corpus"]:
        """(training, evaluation): whole documents, or the tail of a corpus that is one document."""
        if self.documents > 1:
            count = min(max(1, round(self.documents * percentage / 100)), self.documents - 1)
            held = np.zeros(self.documents, bool)
            held[np.random.RandomState(_HOLDOUT_SEED).permutation(self.documents)[:count]] = True
            return self._subset(~held), self._subset(held)
        cut = self.tokens - max(2, round(self.tokens * percentage / 100))
        if cut < 2:
            raise UserError(f"{self.tokens} tokens are too few to hold any out. Add data, or give a validation_file.")
        checksums = np.append(self.checksums, ~self.checksums)
        halves = Corpus(self.runs, np.array([0, cut, self.tokens]), checksums, self.verifier)
        return halves._subset(np.array([True, False])), halves._subset(np.array([False, True]))

    def shared_with(self, other: "Corpus") -> int:
        """How many of our documents `other` holds too."""
        if not self.documents:
            return 0
        # A table on the checksum's low bits spares sorting a corpus that may be huge.
        wanted = np.zeros(1 << 22, bool)
        wanted[self.checksums & 0x3FFFFF] = True
        candidates = np.flatnonzero(wanted[other.checksums & 0x3FFFFF])
        theirs = other.checksums[candidates] + ((other.bounds[candidates + 1] - other.bounds[candidates]) << 32)
        ours = self.checksums + (np.diff(self.bounds) << 32)
        return int(np.isin(ours, theirs).sum())
