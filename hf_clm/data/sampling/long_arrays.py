"""Arithmetic on arrays that may be too long for the heap. Each function holds only a chunk of them at a time."""

from collections.abc import Iterator

import numpy as np

from hf_clm.data.store.array_builder import chunks

_MOST_ITEMS_STOOD_FOR = 1 << 19


def index_chunks(count: int, weight: int = 1) -> Iterator[np.ndarray]:
    """The numbers below `count`. A chunk has fewer of them if each stands for up to `weight` items."""
    for start, end in chunks(count):
        at_once = max(1, min(end - start, _MOST_ITEMS_STOOD_FOR // weight))
        for first in range(start, end, at_once):
            yield np.arange(first, min(first + at_once, end))


def parts(counts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Item i has `counts[i]` parts. For a chunk of all the parts at a time: the item of each, and its number in it."""
    ends = np.cumsum(counts)
    for start, end in chunks(int(counts.sum())):
        numbers = np.arange(start, end)
        items = ends.searchsorted(numbers, "right")
        yield items, numbers - (ends[items] - counts[items])


def accumulate(values: np.ndarray) -> None:
    """Replace each value by the sum up to it."""
    before = 0
    for start, end in chunks(len(values)):
        values[start:end] = before + np.cumsum(values[start:end])
        before = values.item(end - 1)


def take_numbers(counters: np.ndarray, takers: np.ndarray) -> np.ndarray:
    """Each taker in turn gets the value of the counter that it names, which then goes up by one."""
    order = np.argsort(takers, kind="stable")
    distinct, firsts, counts = np.unique(takers[order], return_index=True, return_counts=True)
    numbers = np.empty(len(takers), np.int64)
    numbers[order] = np.repeat(counters[distinct] - firsts, counts) + np.arange(len(takers))
    counters[distinct] += counts
    return numbers


def index_type(count: int) -> type[np.int32] | type[np.int64]:
    """The narrower type that holds the numbers up to `count`."""
    return np.int32 if count <= np.iinfo(np.int32).max else np.int64
