"""Reading a file in batches of whole lines. The cursor is [byte offset, line number]."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO, NamedTuple, TypeAlias

from hf_clm.data.reading.formats.spans import PlacedChunk, Span
from hf_clm.data.reading.opening import SKIP_ADVICE, TOO_LONG, finish_line, open_utf8, skip_line
from hf_clm.data.reading.rows import Chunk, Cursor, Reading, Rows, parsed_chunk
from hf_clm.errors import UserError
from hf_clm.system.urls import DataPath

# It gets some lines and the number of the first.
Parse: TypeAlias = Callable[[bytearray, int, Reading], Rows]
_WHOLE_FILE = Span(cuts=[0], end=None)


class Lines(NamedTuple):
    data: bytearray
    first_line: int
    end: Cursor
    is_too_long: bool = False  # whether this stands for one line past the limit, whose data is dropped


def line_chunks(path: DataPath, reading: Reading, cursor: Cursor, parse: Parse) -> Iterator[Chunk]:
    """The chunks of a format with one row to a line."""
    for lines in read_lines(path, cursor, size=reading.chunk_bytes, too_long_advice=_advice(reading)):
        yield _chunk_of(lines, path, reading, parse)


def line_chunks_within(path: DataPath, reading: Reading, span: Span, parse: Parse) -> Iterator[PlacedChunk]:
    """A line belongs to the stretch in which it begins."""
    offset = max(0, span.start - 1)
    with open_utf8(path, offset) as stream:
        if span.start:
            offset += skip_line(stream)
        for lines in _lines_in(stream, path, [offset, 1], span, reading.chunk_bytes, too_long_advice=_advice(reading)):
            end_offset, end_line = lines.end
            chunk = _chunk_of(lines, path, reading, parse)
            yield PlacedChunk(chunk, offset, covers=range(offset, end_offset), lines=range(lines.first_line, end_line))
            offset = end_offset


def read_lines(path: DataPath, cursor: Cursor, size: int, too_long_advice: str | None) -> Iterator[Lines]:
    """`size` bytes at a time, and the rest of the last line.

    A line past the limit raises an error that ends with `too_long_advice`. Without advice, the line is skipped.
    """
    offset, line = cursor or (0, 1)
    with open_utf8(path, offset) as stream:
        yield from _lines_in(stream, path, [offset, line], _WHOLE_FILE, size, too_long_advice=too_long_advice)


def _lines_in(
    stream: BinaryIO, path: DataPath, cursor: Cursor, span: Span, size: int, too_long_advice: str | None
) -> Iterator[Lines]:
    """The stream stands at `cursor`."""
    offset, line = cursor
    while not span.ends_by(offset):
        data = bytearray(stream.read(span.stop_after(offset, size) - offset))
        if not data:
            return
        last_line_start = data.rfind(b"\n") + 1
        dropped_bytes = 0
        if not data.endswith(b"\n") and not finish_line(stream, data, row_start=last_line_start):
            # The error comes before we look for the line's end, which may be terabytes away.
            if too_long_advice is not None:
                long_line = line + data.count(b"\n", 0, last_line_start)
                raise UserError(f"{path}, line {long_line}: {TOO_LONG} {too_long_advice}")
            dropped_bytes = len(data) - last_line_start
            if not data.endswith(b"\n"):
                dropped_bytes += skip_line(stream)
            del data[last_line_start:]

        first_line = line
        offset += len(data)
        line += data.count(b"\n")
        yield Lines(data, first_line, end=[offset, line])
        if dropped_bytes:
            offset += dropped_bytes
            yield Lines(bytearray(), first_line=line, end=[offset, line + 1], is_too_long=True)
            line += 1


def _chunk_of(lines: Lines, path: DataPath, reading: Reading, parse: Parse) -> Chunk:
    if lines.is_too_long:
        return parsed_chunk(Rows(reading, bad=[(lines.first_line, TOO_LONG)]), lines.end)
    make_rows = partial(parse, lines.data, lines.first_line, reading)
    return Chunk(make_rows, end=lines.end, size=len(lines.data), label=str(path))


def _advice(reading: Reading) -> str | None:
    return None if reading.skip_bad_rows else SKIP_ADVICE
