"""A CSV record of megabytes, split as the csv module's strict mode does.

That module takes up to 9 bytes a character and a call for each line, which is too much where one open quote swallows
the rest of a large file.
"""

import csv
import io
import re

from hf_clm.data.reading.opening import MAX_ROW_BYTES, finish_line

_QUOTED = re.compile(rb'(?:[^"]++|"")*+')  # up to the closing quote
_SPACES = re.compile(rb" *")
_RECORD_END = re.compile(rb"[\r\n]*\Z")


class TooLong(Exception):
    pass


def split(
    data: bytearray, stream: io.BufferedReader, delimiter: str, spaced: bool, width: int
) -> tuple[list[bytes], int]:
    """The first `width` cells of a record, and how many it has.

    `data` holds its first lines, and the others are read into it. Raises csv.Error or TooLong.
    """
    mark = delimiter.encode()
    unquoted_end = re.compile(rb"[\r\n]|\Z|" + re.escape(mark))
    cells: list[bytes] = []
    count, at, next_quote = 0, 0, -1
    while True:
        if count >= width and next_quote < at:
            # The record is bad by now. Cells ahead of the next quote are only counted, since there may be millions.
            next_quote = found if (found := data.find(b'"', at)) >= 0 else len(data)
            if (last := data.rfind(mark, at, next_quote)) >= 0:
                count, at = count + data.count(mark, at, next_quote), last + len(mark)
        if spaced:
            at = _end_of(_SPACES, data, at)
        if quoted := data.startswith(b'"', at):
            start, end = at + 1, _closing_quote(data, at + 1, stream)
            at = end + 1
        else:
            start = at
            at = end = unquoted_end.search(data, at).start()  # type: ignore[union-attr]
        if count < width:
            cell = bytes(memoryview(data)[start:end])
            cells.append(cell.replace(b'""', b'"').replace(b"\r\n", b"\n") if quoted else cell)
        count += 1
        if _RECORD_END.match(data, at):
            return cells, count
        if not data.startswith(mark, at):
            raise csv.Error(f"{delimiter!r} expected after '\"'" if quoted else "new-line character in unquoted field")
        at += len(mark)


def _closing_quote(data: bytearray, at: int, stream: io.BufferedReader) -> int:
    while (at := _end_of(_QUOTED, data, at)) == len(data):
        if not (ahead := stream.peek()):
            raise csv.Error("unexpected end of data")
        # All ahead of the next lone quote is within the cell, and so is the record's, like the rest of that line.
        inside = _end_of(_QUOTED, ahead, 0)
        data += stream.read(min(inside, len(ahead) - 1))
        if len(data) > MAX_ROW_BYTES or not finish_line(stream, data, 0):
            raise TooLong
    return at


def _end_of(pattern: re.Pattern[bytes], data: bytes | bytearray, start: int) -> int:
    return pattern.match(data, start).end()  # type: ignore[union-attr]
