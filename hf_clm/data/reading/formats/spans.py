"""Reading only a span of an input, so that several workers can share it and still get each row exactly once.

A position counts the bytes of a text file's UTF-8 stream, or the rows of a table. Any position may be a cut.
Every chunk has one, and belongs to the stretch between the two cuts around it.
A reader gives the same chunks for a stretch wherever its span begins.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hf_clm.data.reading.rows import Chunk, Cursor


class Span(NamedTuple):
    """Consecutive stretches of an input."""

    cuts: Sequence[int]  # where each begins, in order
    end: int | None  # None for the end of the input

    @property
    def start(self) -> int:
        return self.cuts[0]

    def ends_by(self, position: int) -> bool:
        return self.end is not None and self.end <= position

    def stop_after(self, position: int, longest_step: int) -> int:
        """The next cut or the span's end, unless that is more than `longest_step` away."""
        later = bisect.bisect_right(self.cuts, position)
        stop = self.cuts[later] if later < len(self.cuts) else self.end
        return position + longest_step if stop is None else min(stop, position + longest_step)


class PlacedChunk(NamedTuple):
    chunk: Chunk
    position: int
    covers: range  # its bytes or rows, by which it can be shown that stretches meet
    # Its line numbers, from a reader that seeks. Such a reader counts from 1 wherever it begins.
    lines: range | None = None


def chunks_within(
    span: Span, chunks: Iterable[Chunk], position_of: Callable[[Cursor], int], first_position: int = 0
) -> Iterator[PlacedChunk]:
    """For readers whose chunks do not depend on the cuts. Those ahead of the span are dropped unparsed."""
    position = first_position
    for chunk in chunks:
        end = position_of(chunk.end)
        if span.ends_by(position):
            return
        if position >= span.start:
            yield PlacedChunk(chunk, position, covers=range(position, end))
        position = end
        if span.ends_by(position):
            return


def offset_of(cursor: Cursor) -> int:
    """The cursor of every text format begins with a byte offset."""
    return cursor[0]
