"""Tokens that are in memory already, such as a stream's."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from hf_clm.data.store.documents import Tokens


class TokensInMemory:
    """A `TokenReader` over segments that follow each other."""

    verified = True

    def __init__(self, segments: Sequence[Tokens]) -> None:
        self._segments = [segment for segment in segments if len(segment.ids)]
        self._bounds = [0, *itertools.accumulate(len(segment.ids) for segment in self._segments)]
        self.has_labels = any(segment.labels is not None for segment in self._segments)

    def read(self, start: int, end: int) -> Tokens:
        number = bisect.bisect_right(self._bounds, start) - 1
        views = []
        while start < end:
            ids, labels = self._segments[number]
            first = start - self._bounds[number]
            last = end - self._bounds[number]
            views.append(Tokens(ids[first:last], None if labels is None else labels[first:last]))
            number += 1
            start = self._bounds[number]
        return views[0] if len(views) == 1 else Tokens.join(views)

    def notice_changes(self) -> None:
        pass

    def fetch_ahead(self, starts: np.ndarray, ends: np.ndarray) -> None:
        pass
