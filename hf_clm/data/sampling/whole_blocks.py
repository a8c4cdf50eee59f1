"""Choosing the rows that share a block, so that little room is left in it. Stored runs depend on the result.

The search looks only at how many rows there are of each length, and uses each filling that it finds as often as it
can. Its cost therefore follows the block size, and not the number of rows.
"""

import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from hf_clm.data.sampling.long_arrays import index_type, take_numbers
from hf_clm.data.store.array_builder import Builder, chunks

_FULL_ENOUGH = 0.995  # Below this, a slower search is tried too.
_NEGLIGIBLE_ROOM = 0.001  # As a share of the block.
_ROWS_THAT_TRL_PACKS_TOGETHER = 1000

_Filling: TypeAlias = Counter[int]  # How many rows of each length a block holds.


class _Run(NamedTuple):
    """Blocks that are filled alike."""

    filling: _Filling
    blocks: int


class _Stock:
    """The rows that have no block yet."""

    def __init__(self, counts: dict[int, int]) -> None:
        self.counts = dict(counts)  # By length.
        self.lengths = sorted(counts)  # Those of which some are left.

    def take(self, filling: _Filling) -> _Run:
        """Take the rows for as many blocks of this filling as they allow."""
        blocks = min(self.counts[length] // count for length, count in filling.items())
        for length, count in filling.items():
            self.counts[length] -= count * blocks
            if not self.counts[length]:
                del self.lengths[bisect.bisect_left(self.lengths, length)]
        return _Run(filling, blocks)


def block_numbers(lengths: np.ndarray, block_size: int, builder: Builder | None = None) -> np.ndarray:
    """For each row, its block. Blocks are numbered in the order of their first rows. No row is longer than a block.

    The result is scratch of the `builder`'s.
    """
    builder = builder or Builder(folder=None)
    counts: Counter[int] = Counter()
    for start, end in chunks(len(lengths)):
        distinct, rows_of_each = np.unique(lengths[start:end], return_counts=True)
        counts.update(dict(zip(distinct.tolist(), rows_of_each.tolist(), strict=True)))
    runs = _runs(counts, block_size, _longest_first)
    if sum(length * rows for length, rows in counts.items()) < _FULL_ENOUGH * block_size * (_blocks_in(runs) - 1):
        runs = min(runs, _runs(counts, block_size, _fullest), key=_blocks_in)

    numbers = builder.scratch(index_type(len(lengths)), len(lengths))
    _deal_rows(lengths, counts, runs, numbers)
    _renumber_by_first_row(numbers, new_numbers=builder.scratch(numbers.dtype, _blocks_in(runs)))
    return numbers


def block_numbers_as_trl(lengths: np.ndarray, block_size: int, builder: Builder | None = None) -> np.ndarray:
    """Best-fit decreasing, on one batch of rows at a time: the longest row goes into the fullest block with room."""
    numbers = (builder or Builder(folder=None)).scratch(index_type(len(lengths)), len(lengths))
    blocks = 0
    for first in range(0, len(lengths), _ROWS_THAT_TRL_PACKS_TOGETHER):
        batch = lengths[first : first + _ROWS_THAT_TRL_PACKS_TOGETHER]
        rooms: list[int] = []  # Of this batch's blocks, in rising order.
        blocks_by_room: defaultdict[int, deque[int]] = defaultdict(deque)
        for row in np.argsort(-batch, kind="stable").tolist():
            length = batch.item(row)
            fullest = bisect.bisect_left(rooms, length)
            if fullest < len(rooms):
                room = rooms.pop(fullest)
                block = blocks_by_room[room].popleft()
            else:
                room = block_size
                block = blocks
                blocks += 1
            numbers[first + row] = block
            bisect.insort(rooms, room - length)
            blocks_by_room[room - length].append(block)
    return numbers


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, end to end."""
    places = np.cumsum(counts) - counts
    return np.repeat(starts - places, counts) + np.arange(counts.sum())


def _runs(counts: dict[int, int], block_size: int, next_filling: Callable[[_Stock, int], _Filling]) -> list[_Run]:
    stock = _Stock(counts)
    runs = []
    while stock.lengths:
        runs.append(stock.take(next_filling(stock, block_size)))
    return runs


def _blocks_in(runs: list[_Run]) -> int:
    return sum(run.blocks for run in runs)


def _deal_rows(lengths: np.ndarray, counts: dict[int, int], runs: list[_Run], numbers: np.ndarray) -> None:
    """Put each row's block into `numbers`. The rows of a length go to the runs that take that length, in order."""
    takers = []
    first_block = 0
    for filling, blocks in runs:
        takers += [(length, first_block, blocks, rows) for length, rows in filling.items()]
        first_block += blocks
    _, first_blocks, block_counts, rows_in_each = np.array(sorted(takers), np.int64).reshape(-1, 4).T
    # A row's rank is the place that it would have if the rows were sorted by length.
    first_ranks = np.cumsum(block_counts * rows_in_each) - block_counts * rows_in_each
    distinct, rows_of_each = np.array(sorted(counts.items()), np.int64).reshape(-1, 2).T
    next_ranks = np.cumsum(rows_of_each) - rows_of_each
    for start, end in chunks(len(lengths)):
        ranks = take_numbers(next_ranks, takers=distinct.searchsorted(lengths[start:end]))
        taker = first_ranks.searchsorted(ranks, "right") - 1
        numbers[start:end] = first_blocks[taker] + (ranks - first_ranks[taker]) // rows_in_each[taker]


def _renumber_by_first_row(numbers: np.ndarray, new_numbers: np.ndarray) -> None:
    """`new_numbers` has a zero for each block, and gets its number counted from 1."""
    blocks_met = 0
    for start, end in chunks(len(numbers)):
        blocks, first_rows = np.unique(numbers[start:end], return_index=True)
        is_new = new_numbers[blocks] == 0
        new_blocks = blocks[is_new][np.argsort(first_rows[is_new])]
        new_numbers[new_blocks] = blocks_met + 1 + np.arange(len(new_blocks))
        blocks_met += len(new_blocks)
        numbers[start:end] = new_numbers[numbers[start:end]] - 1


def _longest_first(stock: _Stock, block_size: int) -> _Filling:
    """The longest row that still fits, again and again. This is known as first-fit decreasing."""
    filling: _Filling = Counter()
    room = block_size
    fitting = bisect.bisect_right(stock.lengths, room)
    while fitting:
        length = stock.lengths[fitting - 1]
        filling[length] = min(stock.counts[length], room // length)
        room -= length * filling[length]
        fitting = bisect.bisect_right(stock.lengths, room, hi=fitting - 1)
    return filling


def _fullest(stock: _Stock, block_size: int) -> _Filling:
    """The longest row, and those that best fill the rest. Short rows are tried last, as later blocks need them."""
    longest = stock.lengths[-1]
    room = block_size - longest
    enough = max(0, room - int(block_size * _NEGLIGIBLE_ROOM))
    up_to_room = (1 << (room + 1)) - 1
    sums = 1  # Bit n is set if some of the rows tried so far have n tokens together.
    tried: list[tuple[int, int]] = []  # Each row's length, and the sums that could be made without it.
    fitting = bisect.bisect_right(stock.lengths, room)
    while fitting and not sums >> enough:
        length = stock.lengths[fitting - 1]
        available = stock.counts[length] - 1 if length == longest else stock.counts[length]
        for _ in range(min(available, room // length)):
            tried.append((length, sums))
            sums |= (sums << length) & up_to_room
        fitting -= 1
        if tried:  # A shorter row can do better only where another fits beside it.
            fitting = bisect.bisect_right(stock.lengths, room - stock.lengths[0], hi=fitting)

    filling = Counter([longest])
    missing = sums.bit_length() - 1
    for length, sums_without in reversed(tried):
        if not (sums_without >> missing) & 1:
            filling[length] += 1
            missing -= length
    return filling
