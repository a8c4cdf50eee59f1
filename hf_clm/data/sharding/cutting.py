"""Cutting sources into units. It goes by the inputs alone, and so is the same for any number of workers."""

import heapq
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hf_clm.data.reading.inputs import Input
from hf_clm.data.sharding.measuring import Extent, guessed_work, measure

# Units are small enough to load workers evenly and to lose little at a kill, and large enough to keep the files few.
_WANTED_UNITS = 256
_SMALLEST_UNIT_BYTES = 2 << 20
_LARGEST_UNIT_BYTES = 256 << 20
_BYTES_LIKE_OPENING_A_FILE = 2048
_ALWAYS_MEASURED = 32  # So many of the largest inputs are, since their size may be far from their work.
_MEASURED_AT_ONCE = 16


class Unit(NamedTuple):
    """Some whole inputs of a source, or one stretch of a large input."""

    source: int
    first_input: int
    last_input: int
    work: int  # in bytes, estimated
    start: int = 0  # This and the end are positions, as formats/spans.py has them.
    end: int | None = None

    @property
    def inputs(self) -> range:
        return range(self.first_input, self.last_input + 1)


def cut_into_units(sources: Sequence[Sequence[Input]]) -> list[Unit]:
    """`sources` has the inputs of each."""
    inputs = [item for source in sources for item in source]
    extents = _extents(inputs)
    unit_bytes = _unit_bytes(sum(extent.work for extent in extents))
    units: list[Unit] = []
    first = 0
    for number, source in enumerate(sources):
        units += _units_of(number, extents[first : first + len(source)], unit_bytes)
        first += len(source)
    return units


def _unit_bytes(total_work: int) -> int:
    return min(max(total_work // _WANTED_UNITS, _SMALLEST_UNIT_BYTES), _LARGEST_UNIT_BYTES)


def _extents(inputs: Sequence[Input]) -> list[Extent]:
    """Only the inputs that may need splitting are opened."""
    guesses = [guessed_work(item) for item in inputs]
    unit_bytes = _unit_bytes(sum(guesses))
    large = {index for index, work in enumerate(guesses) if work > unit_bytes}
    large.update(heapq.nlargest(_ALWAYS_MEASURED, range(len(inputs)), key=guesses.__getitem__))
    with ThreadPoolExecutor(_MEASURED_AT_ONCE) as pool:
        measured = {index: pool.submit(measure, inputs[index]) for index in sorted(large)}
    return [
        measured[index].result() if index in measured else Extent(work, positions=1)
        for index, work in enumerate(guesses)
    ]


def _units_of(source: int, extents: Sequence[Extent], unit_bytes: int) -> Iterator[Unit]:
    group: Unit | None = None  # the small inputs since the last unit
    for index, extent in enumerate(extents):
        work = extent.work + _BYTES_LIKE_OPENING_A_FILE
        stretches = min(round(extent.work / unit_bytes), extent.positions)
        if group and (stretches > 1 or group.work + work / 2 > unit_bytes):
            yield group
            group = None
        if stretches > 1:
            cuts = [extent.positions * stretch // stretches for stretch in range(stretches)]
            # The last has no end, since the input may be longer than it seemed.
            for start, end in zip(cuts, [*cuts[1:], None], strict=True):
                yield Unit(source, first_input=index, last_input=index, work=work // stretches, start=start, end=end)
        elif group:
            group = group._replace(last_input=index, work=group.work + work)
        else:
            group = Unit(source, first_input=index, last_input=index, work=work)
    if group:
        yield group
