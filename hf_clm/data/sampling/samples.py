"""The data sets over stored tokens: a corpus cut into samples, and a mixture of several."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from torch.utils.data import Dataset

from hf_clm.data.reading.rows import IGNORED
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.cutting import cut
from hf_clm.data.sampling.long_arrays import index_chunks
from hf_clm.data.sampling.packing import Packing, Sample, sample
from hf_clm.data.sampling.source_label import SourceLabel
from hf_clm.data.store.documents import Tokens
from hf_clm.system.types import JsonObject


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
        self._bounds = self.pieces.sample_bounds
        self._count = len(self._bounds) - 1 if limit is None else min(limit, len(self._bounds) - 1)

    def first(self, limit: int) -> "Samples":
        fewer = copy.copy(self)
        fewer._count = min(limit, self._count)
        vars(fewer).pop("lengths", None)
        return fewer

    def __len__(self) -> int:
        return self._count

    @property
    def key(self) -> JsonObject:
        """All that decides the samples."""
        return {"corpus": self.corpus.digest(), "packing": dataclasses.asdict(self.packing), "samples": len(self)}

    @property
    def tokens(self) -> int:
        return self._bounds.item(self._count)

    @property
    def tokens_past_limit(self) -> int:
        return self._bounds.item(len(self._bounds) - 1) - self.tokens

    @property
    def verified(self) -> bool:
        return self.corpus.verified

    @property
    def longest(self) -> int:
        """The length of the longest sample."""
        if self.packed:
            return min(self.block_size, self.tokens)

        def measure() -> int:
            return max((int(self.lengths_of(indices).max()) for indices in index_chunks(len(self))), default=0)

        return self.corpus.arrays.value("longest-sample", measure, items=len(self), key=self.key)

    def in_chunks(self) -> Iterator[np.ndarray]:
        """All the indices, so few at a time that their joined spans take little memory."""
        has_few_spans = self.pieces.in_place or not (self.packed or self.packing.whole)
        return index_chunks(len(self), weight=1 if has_few_spans else self.block_size)

    @cached_property
    def lengths(self) -> np.ndarray:
        """For users' samplers. It grows with the corpus, so we use `lengths_of`."""
        return self.lengths_of(np.arange(len(self)))

    def lengths_of(self, indices: np.ndarray) -> np.ndarray:
        return self._bounds[indices + 1] - self._bounds[indices]

    def fetch_ahead(self, indices: Sequence[int] | np.ndarray) -> None:
        """Say which samples will be read soon, so that those at a URL can be on their way."""
        if len(indices) and not self.verified:
            spans = self.pieces.joined_spans(np.asarray(indices, np.int64))
            self.corpus.fetch_ahead(spans.starts, spans.ends)

    def __getitem__(self, index: int) -> Sample:
        self.corpus.notice_changes()
        return self.read(index)

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        self.corpus.notice_changes()
        if self.pieces.in_place:
            return [self.read(index) for index in indices]
        return self._from_pieces(indices)

    def read(self, index: int) -> Sample:
        """One sample. The caller has let the corpus look for changes to its files."""
        if not self.pieces.in_place:
            return self._from_pieces([index])[0]
        self._check(index)
        index = int(index)  # A narrow integer of NumPy's would overflow as it becomes a place among the tokens.
        start = self._bounds.item(index)
        end = self._bounds.item(index + 1)
        ids, labels = self.corpus.read(start, end)
        if self.isolate:
            return sample(ids, labels, self.packing.document_starts(self.corpus.bounds, start, end))
        return sample(ids, labels)

    def _check(self, index: int) -> None:
        if not 0 <= index < self._count:
            raise IndexError(index)

    def _from_pieces(self, indices: Sequence[int]) -> list[Sample]:
        """Finding the spans takes about as long for a batch as for one sample."""
        for index in indices:
            self._check(index)
        spans = self.pieces.spans(np.array(indices, np.int64))
        first_spans = spans.sample.searchsorted(np.arange(len(indices) + 1)).tolist()
        return [
            self._joined(spans.starts[first:end], spans.ends[first:end], is_apart=spans.is_apart[first:end])
            for first, end in itertools.pairwise(first_spans)
        ]

    def _joined(self, starts: np.ndarray, ends: np.ndarray, is_apart: np.ndarray) -> Sample:
        stretches = zip(starts.tolist(), ends.tolist(), strict=True)
        tokens = Tokens.join([self.corpus.read(start, end) for start, end in stretches])
        if not self.packed and not self.packing.whole:
            return sample(tokens.ids, tokens.labels)
        lengths = ends - starts
        starts_in_sample = np.cumsum(lengths) - lengths
        # Our collator would see to this by the positions, but a user's may not.
        labels = tokens.labels_or_ids.astype(np.int32)
        labels[starts_in_sample[is_apart]] = IGNORED
        return sample(tokens.ids, labels, starts_in_sample if self.isolate else None)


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
    """Sources that each give their share of an epoch's tokens. epochs.py spreads them evenly through it.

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

    @cached_property
    def lengths(self) -> np.ndarray:
        """As `Samples.lengths`."""
        return np.concatenate([source.lengths for source in self.sources])

    def lengths_of(self, indices: np.ndarray) -> np.ndarray:
        lengths = np.empty(len(indices), np.int64)
        for number, places, indices_in_source in self._by_source(indices):
            lengths[places] = self.sources[number].lengths_of(indices_in_source)
        return lengths

    def fetch_ahead(self, indices: Sequence[int] | np.ndarray) -> None:
        """Say which samples will be read soon, so that those at a URL can be on their way."""
        for number, _, indices_in_source in self._by_source(np.asarray(indices, np.int64)):
            self.sources[number].fetch_ahead(indices_in_source)

    def source_numbers(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        return self.source_bounds.searchsorted(indices, "right") - 1

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        samples: dict[int, Sample] = {}
        for number, places, indices_in_source in self._by_source(np.asarray(indices, np.int64)):
            its_samples = self.sources[number].__getitems__(indices_in_source.tolist())
            for place, each in zip(places.tolist(), its_samples, strict=True):
                each.source = number
                samples[place] = each
        return [samples[place] for place in range(len(indices))]

    def _by_source(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For each source with some of these samples: its number, their places among them, their indices in it."""
        source_numbers = self.source_numbers(indices)
        for number in set(source_numbers.tolist()):
            places = np.flatnonzero(source_numbers == number)
            yield number, places, indices[places] - self.source_bounds[number]


def sources_of(dataset: Samples | Mixture) -> list[Samples]:
    return dataset.sources if isinstance(dataset, Mixture) else [dataset]
