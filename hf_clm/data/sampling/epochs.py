"""An epoch's samples in their order, computed as they are needed or drawn once into an array.

In a mixture, a sample is due when its source has given the tokens up to the sample's middle. So each source gives its
share of the tokens in any stretch. Stored runs depend on both kinds of order, so neither changes.
"""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hf_clm.data.sampling.long_arrays import index_type
from hf_clm.data.sampling.recent import Recent
from hf_clm.data.sampling.samples import Mixture, Samples, sources_of
from hf_clm.data.sampling.scans import Scans
from hf_clm.data.sampling.whole_blocks import ranges
from hf_clm.data.store.array_builder import Builder, chunks
from hf_clm.data.store.arrays import Arrays, Built
from hf_clm.data.store.location import NoRoom
from hf_clm.system import console
from hf_clm.system.types import Json

# A computed mixture is interleaved a round at a time. These two decide its order.
_LEAST_SAMPLES_IN_ROUND = 1 << 14
_SAMPLES_IN_ROUND_FOR_EACH_SOURCE = 128

_LARGEST_ORDER_IN_HEAP = 1 << 18
_ORDERS_KEPT = 4  # In the cache, for each corpus.
_FIGURES_KEPT = 64


@dataclass(frozen=True)
class Draw:
    """What one source gives to an epoch."""

    scans: Scans
    before: int  # The samples that it has given to earlier epochs.
    count: int


class Epoch(ABC):
    """A place counts the epoch's samples."""

    @abstractmethod
    def between(self, start: int, end: int) -> np.ndarray:
        """The samples at these places. There is at least one."""

    def given_before(self, place: int) -> list[int]:
        """How many samples each source has given by then."""
        return [place]

    def remembered(self, name: str, compute: Callable[[], int], *, key: Json) -> int:
        """A figure of this order. A later start must not have to draw a whole order again for it."""
        return compute()


def epoch_of(dataset: object, draws: Sequence[Draw]) -> Epoch:
    """`draws` has an entry for each source. A data set that is no mixture is one."""
    shuffle = draws[0].scans.shuffle
    if isinstance(dataset, Mixture):
        return _ComputedMixture(dataset, draws) if shuffle.is_computed else _Drawn(dataset, draws)
    return _Drawn(dataset, draws) if shuffle.draws_whole_scans else _Computed(draws[0])


@dataclass
class ListedEpoch(Epoch):
    """The order that a user's data set states."""

    samples: np.ndarray

    def between(self, start: int, end: int) -> np.ndarray:
        return self.samples[start:end]


@dataclass
class _Computed(Epoch):
    draw: Draw

    def between(self, start: int, end: int) -> np.ndarray:
        return self.draw.scans.computed(self.draw.before + start, self.draw.before + end)


class _ComputedMixture(Epoch):
    """Each source spreads its samples evenly over equal rounds, and within a round they are due by their tokens."""

    def __init__(self, mixture: Mixture, draws: Sequence[Draw]) -> None:
        self._mixture = mixture
        self._draws = draws
        self._counts = np.array([draw.count for draw in draws], np.int64)
        size = max(_LEAST_SAMPLES_IN_ROUND, _SAMPLES_IN_ROUND_FOR_EACH_SOURCE * len(draws))
        self._rounds = max(1, int(self._counts.sum()) // size)
        self._recent: Recent[np.ndarray] = Recent(2)

    def between(self, start: int, end: int) -> np.ndarray:
        first, last = self._round_at(start), self._round_at(end - 1)
        parts = []
        for number in range(first, last + 1):
            its_start = self._start_of(number)
            parts.append(self._round(number)[max(0, start - its_start) : end - its_start])
        return np.concatenate(parts)

    def given_before(self, place: int) -> list[int]:
        number = self._round_at(place)
        in_round = self._round(number)[: place - self._start_of(number)]
        return (self._given_before_round(number) + _count_by_source(self._mixture, in_round)).tolist()

    def _given_before_round(self, number: int) -> np.ndarray:
        """`counts * number / rounds`, rounded, in a way that cannot overflow."""
        in_each_round, more = np.divmod(self._counts, self._rounds)
        return in_each_round * number + (more * number + self._rounds // 2) // self._rounds

    def _start_of(self, number: int) -> int:
        return int(self._given_before_round(number).sum())

    def _round_at(self, place: int) -> int:
        return bisect.bisect_right(range(self._rounds), place, key=self._start_of) - 1

    def _round(self, number: int) -> np.ndarray:
        return self._recent.get(number, lambda: self._interleaved(number))

    def _interleaved(self, number: int) -> np.ndarray:
        starts, ends = self._given_before_round(number).tolist(), self._given_before_round(number + 1).tolist()
        indices = []
        due_times = []  # As fractions of the round.
        for source_number, (source, draw) in enumerate(zip(self._mixture.sources, self._draws, strict=True)):
            drawn = draw.scans.computed(draw.before + starts[source_number], draw.before + ends[source_number])
            lengths = source.lengths_of(drawn)
            due_times.append((np.cumsum(lengths) - lengths / 2) / lengths.sum())
            indices.append(drawn + self._mixture.source_bounds[source_number])
        return np.concatenate(indices)[np.argsort(np.concatenate(due_times), kind="stable")]


class _Drawn(Epoch):
    """It is drawn when it is first needed. A large one lies among the arrays of the largest source."""

    def __init__(self, dataset: object, draws: Sequence[Draw]) -> None:
        self._dataset = dataset
        self._draws = draws
        self._count = sum(draw.count for draw in draws)
        self._items = max(self._count, *(draw.scans.size for draw in draws))
        self._arrays = Arrays()
        self._key: Json = None
        if isinstance(dataset, Samples | Mixture) and self._items > _LARGEST_ORDER_IN_HEAP:
            sources = sources_of(dataset)
            self._arrays = max(sources, key=len).corpus.arrays
            self._key = [[draw.scans.key, draw.before, draw.count] for draw in draws], [each.key for each in sources]

    def between(self, start: int, end: int) -> np.ndarray:
        self._arrays.notice_changes()
        return np.array(self._built["order"][start:end], np.int64)

    def given_before(self, place: int) -> list[int]:
        if not isinstance(self._dataset, Mixture):
            return [place]
        if not place:  # A save at an epoch's end does not wait for the next epoch's order.
            return [0] * len(self._draws)
        row = int(self._built["places"].searchsorted(place)) - 1
        since = self.between(self._built["places"].item(row), place)
        return (self._built["given"][row] + _count_by_source(self._dataset, since)).tolist()

    def remembered(self, name: str, compute: Callable[[], int], *, key: Json) -> int:
        return self._arrays.value(name, compute, items=self._items, key=[self._key, key], keep=_FIGURES_KEPT)

    @cached_property
    def _built(self) -> Built:
        try:
            return self._arrays.get("order", self._build, items=self._items, key=self._key, keep=_ORDERS_KEPT)
        except NoRoom as error:  # It would end the run between two epochs, and lose the steps since its last save.
            console.note(f"{error} Until then, each rank keeps the order of samples in its memory.")
            return Arrays().get("order", self._build, items=self._items)

    def _build(self, builder: Builder) -> None:
        sizes = [draw.scans.size for draw in self._draws]
        dtype = index_type(sum(sizes))
        scan = builder.scratch(dtype, max(sizes))
        if not isinstance(self._dataset, Mixture):
            (draw,) = self._draws
            draw.scans.fill(builder.zeros("order", dtype, draw.count), draw.before, scratch=scan)
            return

        # These two hold one source after the other.
        drawn = builder.scratch(dtype, self._count)
        due_times = builder.scratch(np.float64, self._count)
        bounds = np.cumsum([0, *(draw.count for draw in self._draws)])
        for number, (start, end) in enumerate(itertools.pairwise(bounds)):
            draw = self._draws[number]
            draw.scans.fill(drawn[start:end], draw.before, scratch=scan)
            _fill_due_times(due_times[start:end], self._dataset.sources[number], drawn[start:end])
            drawn[start:end] += int(self._dataset.source_bounds[number])
        _merge(drawn, due_times, bounds, builder)


def _fill_due_times(due_times: np.ndarray, source: Samples, drawn: np.ndarray) -> None:
    """As fractions of the epoch."""
    tokens = 0
    for start, end in chunks(len(drawn)):
        lengths = source.lengths_of(drawn[start:end].astype(np.int64))
        due_times[start:end] = tokens + np.cumsum(lengths) - lengths / 2
        tokens += int(lengths.sum())
    due_times /= max(1, tokens)


def _merge(drawn: np.ndarray, due_times: np.ndarray, bounds: np.ndarray, builder: Builder) -> None:
    """Sort by the due times, one stretch of time after another. Those of each source rise already."""
    order = builder.growing("order", drawn.dtype)
    # At the start of each stretch: its place in the order, and the samples that each source has given.
    places = builder.growing("places", np.int64)
    given = builder.growing("given", np.int64, columns=len(bounds) - 1)
    starts = bounds[:-1]
    for _, end_of_stretch in chunks(len(drawn)):
        places.append(len(order))
        given.append(starts - bounds[:-1])
        time = end_of_stretch / len(drawn)
        ends = np.array([first + due_times[first:end].searchsorted(time) for first, end in itertools.pairwise(bounds)])
        due = ranges(starts, ends - starts)
        order.append(drawn[due[np.argsort(due_times[due], kind="stable")]])
        starts = ends


def _count_by_source(mixture: Mixture, indices: np.ndarray) -> np.ndarray:
    return np.bincount(mixture.source_numbers(indices), minlength=len(mixture.sources))
