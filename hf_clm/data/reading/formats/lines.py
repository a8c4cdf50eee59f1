"""Reading a file in batches of whole lines. The cursor is [byte offset, line number]."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hf_clm.data.reading.opening import SKIP_ADVICE, TOO_LONG, finish_line, open_utf8, skip_line
from hf_clm.data.reading.rows import Chunk, Cursor, Reading, Rows, parsed_chunk
from hf_clm.errors import UserError


class Lines(NamedTuple):
    data: bytearray
    first_line: int
    end: Cursor
    is_too_long: bool = False  # whether this stands for one line past the limit, whose data is dropped


def line_chunks(
    path: Path, reading: Reading, cursor: Cursor, parse: Callable[[bytearray, int, Reading], Rows]
) -> Iterator[Chunk]:
    """The chunks of a format with one row to a line. `parse` gets the lines and the number of the first."""
    advice = None if reading.skip_bad_rows else SKIP_ADVICE
    for lines in read_lines(path, cursor, size=reading.chunk_bytes, too_long_advice=advice):
        if lines.is_too_long:
            yield parsed_chunk(Rows(reading, bad=[(lines.first_line, TOO_LONG)]), lines.end)
        else:
            make_rows = partial(parse, lines.data, lines.first_line, reading)
            yield Chunk(make_rows, end=lines.end, size=len(lines.data), label=str(path))


def read_lines(path: Path, cursor: Cursor, size: int, too_long_advice: str | None) -> Iterator[Lines]:
    """`size` bytes at a time, and the rest of the last line.

    A line past the limit raises an error that ends with `too_long_advice`. Without advice, the line is skipped.
    """
    offset, line = cursor or (0, 1)
    with open_utf8(path, offset) as stream:
        while data := bytearray(stream.read(size)):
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
