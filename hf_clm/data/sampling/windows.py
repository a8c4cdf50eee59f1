"""Overlapping samples, by which `hf-clm eval --stride` gives each token more context."""

from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from hf_clm.data.reading.rows import IGNORED
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.long_arrays import accumulate
from hf_clm.data.sampling.packing import Sample, sample
from hf_clm.data.store.array_builder import Builder, chunks


class Window(NamedTuple):
    start: int
    first_scored: int
    end: int


class Windows(Dataset[Sample]):
    """They advance by `stride`. Each scores only the tokens that the one before did not reach."""

    def __init__(
        self, corpus: Corpus, block_size: int, stride: int, across_documents: bool, limit: int | None = None
    ) -> None:
        self.corpus = corpus
        self.block_size = block_size
        self.stride = stride
        self._bounds = np.array([0, corpus.tokens]) if across_documents else corpus.bounds
        key = [block_size, stride, across_documents]
        built = corpus.arrays.get("windows", self._count_windows, items=len(self._bounds), key=key)
        self._first_windows = built["first_windows"]  # Of each document, and then the number of all.
        count = self._first_windows.item(-1)
        self._count = count if limit is None else min(limit, count)

    def __len__(self) -> int:
        return self._count

    def window(self, index: int) -> Window:
        if not 0 <= index < self._count:
            raise IndexError(index)
        document = int(self._first_windows.searchsorted(index, "right")) - 1
        number = int(index) - self._first_windows.item(document)
        start = self._bounds.item(document) + number * self.stride
        return Window(
            start=start,
            first_scored=start - self.stride + self.block_size if number else start,
            end=min(start + self.block_size, self._bounds.item(document + 1)),
        )

    def __getitem__(self, index: int) -> Sample:
        self.corpus.notice_changes()
        window = self.window(index)
        tokens = self.corpus.read(window.start, window.end)
        labels = tokens.labels_or_ids.astype(np.int32)  # This is a copy, so the store is left alone.
        labels[: window.first_scored - window.start] = IGNORED
        return sample(tokens.ids, labels)

    def _count_windows(self, builder: Builder) -> None:
        first_windows = builder.zeros("first_windows", np.int64, len(self._bounds))
        for start, end in chunks(len(self._bounds) - 1):
            lengths = np.diff(self._bounds[start : end + 1])
            later_windows = -(-np.maximum(0, lengths - self.block_size) // self.stride)
            first_windows[start + 1 : end + 1] = (lengths > 0) + later_windows
        accumulate(first_windows)
