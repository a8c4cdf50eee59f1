"""The data sets over stored tokens: a corpus cut into samples, a mixture of several, and overlapping windows."""

import copy
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from hf_clm.data.reading.rows import IGNORED
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.order import permutation
from hf_clm.data.sampling.packing import Packing, Sample, sample
from hf_clm.data.sampling.pieces import cut
from hf_clm.data.sampling.source_label import SourceLabel
from hf_clm.data.store.documents import Tokens


class Samples(Dataset[Sample]):
    """A corpus cut into samples, of which only the first `limit` are kept."""

    def __init__(
        self, corpus: Corpus, packing: Packing, limit: int | None = None, label: SourceLabel | None = None
    ) -> None:
        self.corpus = corpus
        self.packing = packing
        self.label = label or SourceLabel()
        self.block_size = packing.block_size
        self.packed = packing.packed
        self.isolate = packing.isolates
        self.pieces = cut(corpus, packing)
        self.bounds = self.pieces.sample_bounds
        if limit is not None:
            self.bounds = self.bounds[: limit + 1]

    def first(self, limit: int) -> "Samples":
        fewer = copy.copy(self)
        fewer.bounds = self.bounds[: limit + 1]
        fewer.lengths = np.diff(fewer.bounds)
        return fewer

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def tokens(self) -> int:
        return int(self.bounds[-1])

    @property
    def tokens_past_limit(self) -> int:
        return int(self.pieces.sample_bounds[-1]) - self.tokens

    @property
    def verified(self) -> bool:
        return self.corpus.verifier.complete

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.bounds)

    def lengths_of(self, indices: np.ndarray) -> np.ndarray:
        return self.bounds[indices + 1] - self.bounds[indices]

    def fetch_ahead(self, indices: Sequence[int] | np.ndarray) -> None:
        """Say which samples will be read soon, so that those at a URL can be on their way."""

    def __getitem__(self, index: int) -> Sample:
        self.corpus.verifier.notice_changes()
        return self.read(index)

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        self.corpus.verifier.notice_changes()
        return [self.read(index) for index in indices]

    def read(self, index: int) -> Sample:
        """One sample. The caller has let the verifier look for changes to the files."""
        if not 0 <= index < len(self.bounds) - 1:
            raise IndexError(index)
        if not self.pieces.in_place:
            return self._from_pieces(index)
        start = self.bounds.item(index)
        end = self.bounds.item(index + 1)
        ids, labels = self.corpus.read(start, end)
        if self.isolate:
            return sample(ids, labels, self.packing.document_starts(self.corpus.bounds, start, end))
        return sample(ids, labels)

    def _from_pieces(self, index: int) -> Sample:
        spans = self.pieces.spans(np.array([index]))
        stretches = zip(spans.starts.tolist(), spans.ends.tolist(), strict=True)
        tokens = Tokens.join([self.corpus.read(start, end) for start, end in stretches])
        if not self.packed and not self.packing.whole:
            return sample(tokens.ids, tokens.labels)
        lengths = spans.ends - spans.starts
        starts = np.cumsum(lengths) - lengths
        # Our collator would see to this by the positions, but a user's may not.
        labels = tokens.labels_or_ids.astype(np.int32)
        labels[starts[spans.is_apart]] = IGNORED
        return sample(tokens.ids, labels, starts if self.isolate else None)


def limited(datasets: list[Samples], limit: int | None) -> list[Samples]:
    """About `limit` samples in all. Each source keeps its share of them, and at least one."""
    total = sum(len(samples) for samples in datasets)
    if not limit or limit >= total:
        return datasets
    limits = [max(1, limit * len(samples) // total) for samples in datasets]
    # The largest source makes up for the rounding.
    largest = limits.index(max(limits))
    limits[largest] = max(1, limits[largest] + limit - sum(limits))
    return [samples.first(kept) for samples, kept in zip(datasets, limits, strict=True)]


class Mixture(Dataset[Sample]):
    """Sources that each give their share of an epoch's tokens, evenly spread through it.

    A source is read through before any of it repeats, also from one epoch to the next.
    An index counts through the samples of all the sources, one source after the other.
    """

    def __init__(self, sources: Sequence[Samples], weights: Sequence[float] | None = None) -> None:
        self.sources = list(sources)
        self.names = [source.label.name for source in sources]
        tokens = np.array([source.tokens for source in sources], float)
        proportions = tokens if weights is None else np.array(weights, float)
        self.shares = proportions / proportions.sum()
        scans_per_epoch = self.shares * tokens.sum() / tokens
        # How many samples each source gives to an epoch.
        self.draws = [
            max(1, round(scans * len(source))) for scans, source in zip(scans_per_epoch, sources, strict=True)
        ]
        self.source_bounds = np.cumsum([0, *map(len, sources)])
        self.lengths = np.concatenate([source.lengths for source in sources])

    def __len__(self) -> int:
        return sum(self.draws)

    @property
    def tokens(self) -> int:
        """In an average epoch."""
        by_source = zip(self.sources, self.draws, strict=True)
        return round(sum(source.tokens * draws / len(source) for source, draws in by_source))

    @property
    def verified(self) -> bool:
        return all(source.verified for source in self.sources)

    def lengths_of(self, indices: np.ndarray) -> np.ndarray:
        return self.lengths[indices]

    def fetch_ahead(self, indices: Sequence[int] | np.ndarray) -> None:
        """Say which samples will be read soon, so that those at a URL can be on their way."""

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        for source in self.sources:
            source.corpus.verifier.notice_changes()
        source_numbers = self.source_bounds.searchsorted(indices, "right") - 1
        indices_in_source = np.asarray(indices, int) - self.source_bounds[source_numbers]
        samples = []
        for number, index in zip(source_numbers.tolist(), indices_in_source.tolist(), strict=True):
            samples.append(self.sources[number].read(index))
            samples[-1].source = number
        return samples

    def epoch_order(self, seed: int | None, epoch: int) -> np.ndarray:
        return self.interleaved([self._drawn_from(number, seed, epoch) for number in range(len(self.sources))])

    def interleaved(self, drawn_by_source: Sequence[np.ndarray]) -> np.ndarray:
        """Each sample is due when its source has given the tokens up to the sample's middle."""
        indices = []
        due_times = []  # As fractions of the epoch.
        for number, (source, drawn) in enumerate(zip(self.sources, drawn_by_source, strict=True)):
            lengths = source.lengths[drawn]
            due_times.append((np.cumsum(lengths) - lengths / 2) / lengths.sum())
            indices.append(drawn + self.source_bounds[number])
        by_due_time = np.argsort(np.concatenate(due_times), kind="stable")
        return np.concatenate(indices)[by_due_time]

    def _drawn_from(self, number: int, seed: int | None, epoch: int) -> np.ndarray:
        """A source is scanned again and again, each time in a new order. An epoch goes on where the last stopped."""
        size = len(self.sources[number])
        draws = self.draws[number]
        first_scan, drawn_already = divmod(epoch * draws, size)
        scans = range(first_scan, first_scan + math.ceil((drawn_already + draws) / size))
        orders = [permutation(size, seed=seed, epoch=scan, source=number) for scan in scans]
        return np.concatenate(orders)[drawn_already : drawn_already + draws]


class _Window(NamedTuple):
    start: int
    first_scored: int
    end: int


class Windows(Dataset[Sample]):
    """Overlapping samples that advance by `stride`. Each scores only the tokens that the one before did not reach."""

    def __init__(
        self, corpus: Corpus, block_size: int, stride: int, across_documents: bool, limit: int | None = None
    ) -> None:
        self.corpus = corpus
        bounds = [0, corpus.tokens] if across_documents else corpus.bounds.tolist()
        windows = []
        for document_start, document_end in itertools.pairwise(bounds):
            start = scored_up_to = document_start
            while scored_up_to < document_end:
                end = min(start + block_size, document_end)
                windows.append(_Window(start=start, first_scored=scored_up_to, end=end))
                scored_up_to = end
                start += stride
        self.windows = windows[:limit]

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Sample:
        window = self.windows[index]
        self.corpus.verifier.notice_changes()
        tokens = self.corpus.read(window.start, window.end)
        labels = tokens.labels_or_ids.astype(np.int32)  # This is a copy, so the store is left alone.
        labels[: window.first_scored - window.start] = IGNORED
        return sample(tokens.ids, labels)
