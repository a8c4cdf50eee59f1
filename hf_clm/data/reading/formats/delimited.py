"""CSV and TSV with a header line. Every cell is text: nothing is taken for a number or a date."""

import contextlib
import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_clm.data.reading.formats import long_csv, long_json
from hf_clm.data.reading.opening import LONG_ROW_BYTES, TOO_LONG, finish_line, open_utf8
from hf_clm.data.reading.rows import IDS, MESSAGES, TEXT, Chunk, Cursor, Reading, Rows, find_column, ready
from hf_clm.errors import UserError

_NO_DELIMITER = "\x1f"
_MAX_HEADER_BYTES = 4 << 20
_NAMED_LINES = 20  # of the lines that one bad record swallowed


class _LongRecord(Exception):
    """Takes a record away from the csv module."""


class _Records:
    """Reads records, and keeps the place."""

    def __init__(self, path: Path, stream: io.BufferedReader, start: Cursor, header: list[str], delimiter: str) -> None:
        self.path, self.stream, self.width, self.delimiter = path, stream, len(header), delimiter
        self.offset, self.line = start
        self.spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # "id, text"
        self.reader = csv.reader(
            iter(self._next_line, ""), delimiter=delimiter, skipinitialspace=self.spaced, strict=True
        )
        self.data = bytearray()  # the lines of the record that is being read

    def read(self) -> tuple[list[str], int] | None:
        """The next record's cells and their number, or None at the end. Raises csv.Error."""
        try:
            return self._cells()
        except long_csv.TooLong:
            raise UserError(
                f"{self.path}, line {self.line}: {TOO_LONG} If it is not that long, it lacks a closing quote."
            ) from None
        finally:
            self.offset += len(self.data)
            self.line += self.data.count(b"\n") + (self.data[-1:] not in (b"\n", b""))
            self.data = bytearray()

    def _cells(self) -> tuple[list[str], int] | None:
        with contextlib.suppress(_LongRecord):
            cells = next(self.reader, None)
            return None if cells is None else (cells, len(cells))
        raw, count = long_csv.split(self.data, self.stream, self.delimiter, self.spaced, self.width)
        return [cell.decode("utf-8", "surrogateescape") for cell in raw], count

    def _next_line(self) -> str:
        line = self.stream.readline(LONG_ROW_BYTES + 1)
        self.data += line
        if len(self.data) > LONG_ROW_BYTES:
            if not line.endswith(b"\n") and not finish_line(self.stream, self.data, 0):
                raise long_csv.TooLong
            raise _LongRecord
        return line.decode("utf-8", "surrogateescape").replace("\r\n", "\n")


def read(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    csv.field_size_limit(max(_MAX_HEADER_BYTES, csv.field_size_limit()))
    header, delimiter, start = _header(path, reading)
    if not header:
        return
    offset, line = cursor or start
    with open_utf8(path, offset, has_header=True) as stream:
        records, rows = _Records(path, stream, [offset, line], header, delimiter), Rows(reading)
        while _add_next(records, header, rows):
            if records.offset - offset >= reading.chunk_bytes:
                yield ready(rows, [records.offset, records.line], records.offset - offset)
                rows, offset = Rows(reading), records.offset
        yield ready(rows, [records.offset, records.line])


def _add_next(records: _Records, header: list[str], rows: Rows) -> bool:
    """Add or count the next record. False at the end of the file."""
    number = records.line
    try:
        record = records.read()
    except csv.Error as error:
        reason = f"invalid CSV: {error}. Put a cell with quotes inside quotes, and double its own."
        # An open quote swallows the lines after it, and each may have been a row.
        lost = range(number, records.line)
        rows.bad += [(line, reason) for line in lost[:_NAMED_LINES]]
        rows.skipped["bad_row"] += len(lost[_NAMED_LINES:])
        return True
    if record is None:
        return False
    cells, count = record
    if count == len(header):
        rows.add(number, _record(header, cells, rows.reading))
    elif count > len(cells) or any(cell.strip() for cell in cells):
        reason = f"the row has {count} cells and the header {len(header)}. Quote cells with {records.delimiter!r}."
        rows.bad.append((number, reason))
    else:
        rows.skipped["empty"] += 1
    return True


def _header(path: Path, reading: Reading) -> tuple[list[str], str, Cursor]:
    """The delimiter is the one that makes a column that we want appear."""
    with open_utf8(path, has_header=True) as stream:
        filled = _filled_lines(path, stream)
        text, start = next(filled, ("", [0, 1]))
        delimiters = ",;\t|"
        if stated := re.fullmatch(r"sep=(.)\n", text):  # Excel's own hint
            text, start = next(filled, ("", [0, 1]))
            delimiters = stated.group(1)
    if not text:
        return [], "", None
    splits = {mark: next(csv.reader([text.replace("\r", "")], delimiter=mark)) for mark in delimiters}
    fitting = [mark for mark in delimiters if reading.choose(splits[mark])]
    delimiter = max(fitting or delimiters, key=lambda mark: len(splits[mark]))
    header, where = splits[delimiter], f"{path}, line {start[1] - 1}"
    if (chosen := reading.choose(header)) is None:
        if line := _later_header(path, delimiters, reading):
            raise UserError(
                f"{where}: {reading.no_column(header)} If line {line} is the header, remove those above it."
            )
        raise UserError(f"{where}: {reading.no_column(header)}")
    if header.count(chosen[1]) > 1:
        raise UserError(f"{where}: two columns are named {chosen[1]!r}, so it is unclear which to read. Rename one.")
    return header, delimiter if len(header) > 1 else _NO_DELIMITER, start


def _later_header(path: Path, delimiters: str, reading: Reading) -> int | None:
    """The number of a line near the top that names a column that we want, as under a report's title."""
    with open_utf8(path, has_header=True) as stream:
        lines = stream.read(1 << 14).decode("utf-8", "replace").split("\n")[:10]
    for number, line in enumerate(lines, 1):
        if any(reading.choose(line.replace('"', "").split(mark)) for mark in delimiters):
            return number
    return None


def _filled_lines(path: Path, stream: io.BufferedReader) -> Iterator[tuple[str, Cursor]]:
    """The lines that may be the header, each with the cursor after it."""
    offset = 0
    for number, line in enumerate(iter(lambda: stream.readline(_MAX_HEADER_BYTES + 1), b""), 1):
        if len(line) > _MAX_HEADER_BYTES:
            raise UserError(
                f"{path}, line {number}: the header is longer than the limit of {_MAX_HEADER_BYTES >> 20} MiB. "
                "Start the file with a line that names the columns."
            )
        offset += len(line)
        if (text := line.decode("utf-8", "surrogateescape").replace("\r\n", "\n")).strip():
            yield text, [offset, number + 1]


def _record(header: list[str], cells: list[str], reading: Reading) -> dict[str, Any]:
    record: dict[str, Any] = dict(zip(header, cells, strict=True))
    if reading.kind != TEXT:
        for column in (IDS, "labels", "attention_mask", MESSAGES):
            if name := find_column(header, column):
                with contextlib.suppress(ValueError, RecursionError):  # left as text, it is reported as the wrong type
                    record[name] = _from_json(record[name], column)
    return record


def _from_json(cell: str, column: str) -> Any:
    if len(cell) > LONG_ROW_BYTES:
        return long_json.parse_column(memoryview(cell.encode("utf-8", "surrogateescape")), column)
    return json.loads(cell or "null")
