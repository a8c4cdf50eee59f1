"""A corpus cut into samples, and several such sources mixed by their shares of tokens."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from hf_clm.data.reading.rows import IGNORED
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.order import permutation

Sample = dict[str, np.ndarray]


def sample(ids: np.ndarray, labels: np.ndarray | None, starts: np.ndarray | None = None) -> Sample:
    """`starts` are the places within the sample where a document begins, if documents are isolated."""
    result = {"input_ids": ids} if labels is None else {"input_ids": ids, "labels": labels}
    if starts is not None:
        origins = np.zeros(len(ids), int)
        origins[starts] = starts
        result["position_ids"] = np.arange(len(ids)) - np.maximum.accumulate(origins)
    return result


class Samples(Dataset):
    """Packed, the corpus is cut every `block_size` tokens. Otherwise each document is, on its own."""

    def __init__(
        self, corpus: Corpus, block_size: int, packed: bool, isolate: bool = False, limit: int | None = None
    ) -> None:
        self.corpus, self.block_size, self.packed, self.isolate = corpus, block_size, packed, isolate and packed
        if packed:
            starts = np.arange(0, corpus.tokens, block_size)
        else:
            pieces = -(-np.diff(corpus.bounds) // block_size)
            within = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
            starts = np.repeat(corpus.bounds[:-1], pieces) + within * block_size
        self.bounds = np.append(starts, corpus.tokens)[: None if limit is None else limit + 1]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def tokens(self) -> int:
        return int(self.bounds[-1])

    @property
    def verified(self) -> bool:
        return self.corpus.verifier.complete

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.bounds)

    def __getitem__(self, index: int) -> Sample:
        self.corpus.verifier.notice_changes()
        return self._sample(index)

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        self.corpus.verifier.notice_changes()
        return [self._sample(index) for index in indices]

    def _sample(self, index: int) -> Sample:
        if not 0 <= index < len(self):
            raise IndexError(index)
        start, end = self.bounds[index : index + 2].tolist()
        starts = None
        if self.isolate:
            documents = self.corpus.bounds
            starts = documents[documents.searchsorted(start) : documents.searchsorted(end)] - start
        return sample(*self.corpus.read(start, end), starts)


class Mixture(Dataset):
    """Sources that each give their share of an epoch's tokens, evenly spread through it.

    A source is read through before any of it repeats, also from one epoch to the next.
    """

    def __init__(self, sources: Sequence[Samples], weights: Sequence[float] | None = None) -> None:
        self.sources = list(sources)
        sizes = np.array([source.tokens for source in sources], float)
        shares = sizes if weights is None else np.array(weights, float)
        self.shares = shares / shares.sum()
        repeats = self.shares * sizes.sum() / sizes
        self.draws = [max(1, round(times * len(source))) for times, source in zip(repeats, sources, strict=True)]
        self.firsts = np.cumsum([0, *map(len, sources)])
        self.lengths = np.concatenate([source.lengths for source in sources])

    def __len__(self) -> int:
        return sum(self.draws)

    @property
    def tokens(self) -> int:
        return round(sum(s.tokens * draws / len(s) for s, draws in zip(self.sources, self.draws, strict=True)))

    @property
    def verified(self) -> bool:
        return all(source.verified for source in self.sources)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        for source in self.sources:
            source.corpus.verifier.notice_changes()
        numbers = self.firsts.searchsorted(indices, "right") - 1
        within = np.asarray(indices, int) - self.firsts[numbers]
        return [self.sources[number]._sample(at) for number, at in zip(numbers.tolist(), within.tolist(), strict=True)]

    def epoch_order(self, seed: int | None, epoch: int) -> np.ndarray:
        indices: list[Any] = []
        times = []
        for number, (source, draws) in enumerate(zip(self.sources, self.draws, strict=True)):
            first, skip = divmod(epoch * draws, len(source))
            passes = range(first, first + -(-(skip + draws) // len(source)))
            drawn = np.concatenate([permutation(len(source), seed, n, number) for n in passes])[skip : skip + draws]
            lengths = source.lengths[drawn]
            times.append((np.cumsum(lengths) - lengths / 2) / lengths.sum())
            indices.append(drawn + self.firsts[number])
        return np.concatenate(indices)[np.argsort(np.concatenate(times), kind="stable")]


class Windows(Dataset):
    """Overlapping samples that advance by `stride`. Each scores only the tokens that the one before did not reach."""

    def __init__(
        self, corpus: Corpus, block_size: int, stride: int, across_documents: bool, limit: int | None = None
    ) -> None:
        self.corpus = corpus
        self.windows: list[tuple[int, int, int]] = []  # start, first scored token, end
        bounds = [0, corpus.tokens] if across_documents else corpus.bounds.tolist()
        for first, last in itertools.pairwise(bounds):
            reached, start = first, first
            while reached < last:
                self.windows.append((start, reached, min(start + block_size, last)))
                reached, start = self.windows[-1][2], start + stride
        self.windows = self.windows[:limit]

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Sample:
        start, scored, end = self.windows[index]
        self.corpus.verifier.notice_changes()
        ids, labels = self.corpus.read(start, end)
        labels = (ids if labels is None else labels).astype(np.int32)
        labels[: scored - start] = IGNORED
        return sample(ids, labels)
