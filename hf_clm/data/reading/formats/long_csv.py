"""A CSV record of megabytes, split as the csv module's strict mode does.

That module takes up to 9 bytes a character and a call for each line, which is too much where one open quote swallows
the rest of a large file.
"""

import csv
import io
import re
from typing import NamedTuple

from hf_clm.data.reading.formats.csv_header import Header
from hf_clm.data.reading.opening import MAX_ROW_BYTES, finish_line

_QUOTED_TEXT = re.compile(rb'(?:[^"]++|"")*+')  # all up to the closing quote
_SPACES = re.compile(rb" *")
_RECORD_END = re.compile(rb"[\r\n]*\Z")


class TooLong(Exception):
    """The record is past the limit on a row's length."""


class Record(NamedTuple):
    cells: list[bytes]  # at most as many as the header has
    dropped_cells: int  # how many more there were


def split_record(data: bytearray, stream: io.BufferedReader, header: Header) -> Record:
    """`data` holds the record's first lines, and the others are read into it. Raises csv.Error or TooLong."""
    delimiter = header.delimiter.encode()
    unquoted_cell_end = re.compile(rb"[\r\n]|" + re.escape(delimiter))
    skips_spaces = header.has_space_after_delimiter
    cells: list[bytes] = []
    dropped_cells = 0
    position = 0
    next_quote = -1
    while True:
        has_all_cells = len(cells) == len(header.names)
        if has_all_cells and next_quote < position:
            # The record is bad by now. Cells ahead of the next quote are only counted, since there may be millions.
            next_quote = _find_quote_or_end(data, position)
            last_delimiter = data.rfind(delimiter, position, next_quote)
            if last_delimiter >= 0:
                dropped_cells += data.count(delimiter, position, next_quote)
                position = last_delimiter + len(delimiter)

        if skips_spaces:
            position = _skip(_SPACES, data, position)
        is_quoted = data.startswith(b'"', position)
        if is_quoted:
            start = position + 1
            end = _read_to_closing_quote(data, start, stream)
            position = end + 1
        else:
            start = position
            separator = unquoted_cell_end.search(data, start)
            end = separator.start() if separator else len(data)
            position = end

        if has_all_cells:
            dropped_cells += 1
        else:
            cell = bytes(memoryview(data)[start:end])
            cells.append(_unescape(cell) if is_quoted else cell)

        if _RECORD_END.match(data, position):
            return Record(cells, dropped_cells)
        if data.startswith(delimiter, position):
            position += len(delimiter)
        elif is_quoted:
            raise csv.Error(f"{header.delimiter!r} expected after '\"'")
        else:
            raise csv.Error("new-line character in unquoted field")


def _unescape(quoted_cell: bytes) -> bytes:
    return quoted_cell.replace(b'""', b'"').replace(b"\r\n", b"\n")


def _find_quote_or_end(data: bytearray, start: int) -> int:
    position = data.find(b'"', start)
    return position if position >= 0 else len(data)


def _read_to_closing_quote(data: bytearray, start: int, stream: io.BufferedReader) -> int:
    """The position of the quote that closes the cell at `start`. Whole lines are added to `data` until it holds it."""
    position = _skip(_QUOTED_TEXT, data, start)
    while position == len(data):
        ahead = stream.peek()
        if not ahead:
            raise csv.Error("unexpected end of data")
        # All ahead of the next lone quote belongs to the cell, so many lines can be taken at once. At least one byte
        # is left for `finish_line`, which would otherwise start on a line that may belong to the next record.
        within_cell = _skip(_QUOTED_TEXT, ahead, 0)
        data += stream.read(min(within_cell, len(ahead) - 1))
        if len(data) > MAX_ROW_BYTES or not finish_line(stream, data, row_start=0):
            raise TooLong
        position = _skip(_QUOTED_TEXT, data, position)
    return position


def _skip(pattern: re.Pattern[bytes], data: bytes | bytearray, start: int) -> int:
    match = pattern.match(data, start)
    return match.end() if match else start
