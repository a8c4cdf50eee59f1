"""CSV and TSV with a header line. Every cell is text: nothing is taken for a number or a date.

The cursor is [byte offset, line number].
"""

import contextlib
import csv
import io
import json
from collections.abc import Iterator

from hf_clm.config.row_shapes import ID_COLUMNS, MESSAGES
from hf_clm.data.reading.formats import long_csv, long_json
from hf_clm.data.reading.formats.csv_header import MAX_HEADER_BYTES, Header, read_header
from hf_clm.data.reading.formats.spans import PlacedChunk, Span, chunks_within, offset_of
from hf_clm.data.reading.opening import LONG_ROW_BYTES, TOO_LONG, finish_line, open_utf8
from hf_clm.data.reading.rows import Chunk, Cursor, Reading, Rows, parsed_chunk
from hf_clm.errors import UserError
from hf_clm.system.types import Json, Row
from hf_clm.system.urls import DataPath

_JSON_COLUMNS = (*ID_COLUMNS, MESSAGES)  # Their cells hold JSON. That of other columns is parsed with the row.
_MAX_NAMED_LINES = 20  # Where one bad record swallowed more lines, the others are only counted.


def read(path: DataPath, reading: Reading, cursor: Cursor, skims_to: int = 0) -> Iterator[Chunk]:
    """The chunks that begin ahead of the offset `skims_to` may lack their rows, which is faster."""
    csv.field_size_limit(max(MAX_HEADER_BYTES, csv.field_size_limit()))
    header = read_header(path, reading)
    if header is None:
        return
    chunk_start, line = cursor or (header.end_offset, header.line + 1)
    with open_utf8(path, chunk_start, has_header=True) as stream:
        reader = _RowReader(path, stream, header=header, reading=reading, offset=chunk_start, line=line)
        rows = Rows(reading, table_columns=header.names)
        while reader.skip_record() if chunk_start < skims_to else reader.add_next_row(rows):
            size = reader.offset - chunk_start
            if size >= reading.chunk_bytes:
                yield parsed_chunk(rows, end=[reader.offset, reader.line], size=size)
                rows = Rows(reading, table_columns=header.names)
                chunk_start = reader.offset
        yield parsed_chunk(rows, end=[reader.offset, reader.line])


def read_span(path: DataPath, reading: Reading, span: Span) -> Iterator[PlacedChunk]:
    """Only the records before a line break tell whether it lies within quotes, so they are all skimmed."""
    return chunks_within(span, read(path, reading, cursor=None, skims_to=span.start), offset_of)


class _LongRecord(Exception):
    """Raised through the csv module, to take a long record away from it."""


class _RowReader:
    """Feeds the csv module line by line, and so knows the offset and the line at which each record starts."""

    def __init__(
        self, path: DataPath, stream: io.BufferedReader, header: Header, reading: Reading, offset: int, line: int
    ) -> None:
        self.path = path
        self.stream = stream
        self.header = header
        self.json_columns = _json_columns(header.names, reading)
        self.offset = offset
        self.line = line
        self.record_bytes = bytearray()  # the lines read so far of the current record
        self.csv_reader = csv.reader(
            iter(self._next_line, ""),
            delimiter=header.delimiter,
            skipinitialspace=header.has_space_after_delimiter,
            strict=True,
        )

    def add_next_row(self, rows: Rows) -> bool:
        """Add the next record to `rows`, or count it there. False at the end of the file."""
        first_line = self.line
        try:
            cells, dropped_cells = self._next_record()
        except StopIteration:
            return False
        except csv.Error as error:
            _add_swallowed_lines(rows, range(first_line, self.line), error)
            return True

        names = self.header.names
        cell_count = len(cells) + dropped_cells
        # A spreadsheet writes an empty row as its delimiters.
        is_empty_chat = rows.reading.makes_chats and not any(cells)
        if cell_count == len(names) and not is_empty_chat:
            rows.add(first_line, _row_of(names, cells, self.json_columns))
        elif dropped_cells or any(cell.strip() for cell in cells):
            advice = f"Quote cells with {self.header.delimiter!r}."
            rows.add_bad(first_line, f"the row has {cell_count} cells and the header {len(names)}. {advice}")
        else:
            rows.skipped["empty"] += 1
        return True

    def skip_record(self) -> bool:
        """False at the end of the file."""
        try:
            self._next_record()
        except StopIteration:
            return False
        except csv.Error:
            pass  # Whoever reads this stretch reports it.
        return True

    def _next_record(self) -> tuple[list[str], int]:
        """The cells, and how many more a long record had beyond the header's. Raises csv.Error or StopIteration."""
        try:
            try:
                return next(self.csv_reader), 0
            except _LongRecord:
                pass  # We read the record outside this clause, where the traceback no longer holds its last line.
            record = long_csv.split_record(self.record_bytes, self.stream, self.header)
            return [cell.decode("utf-8", "surrogateescape") for cell in record.cells], record.dropped_cells
        except long_csv.TooLong:
            raise UserError(
                f"{self.path}, line {self.line}: {TOO_LONG} If it is not that long, it lacks a closing quote."
            ) from None
        finally:
            self._move_past_record()

    def _move_past_record(self) -> None:
        record_bytes = self.record_bytes
        self.offset += len(record_bytes)
        self.line += record_bytes.count(b"\n")
        if record_bytes and not record_bytes.endswith(b"\n"):
            self.line += 1
        self.record_bytes = bytearray()

    def _next_line(self) -> str:
        line = self.stream.readline(LONG_ROW_BYTES + 1)
        self.record_bytes += line
        if len(self.record_bytes) > LONG_ROW_BYTES:
            if not line.endswith(b"\n") and not finish_line(self.stream, self.record_bytes, row_start=0):
                raise long_csv.TooLong
            raise _LongRecord
        return line.decode("utf-8", "surrogateescape").replace("\r\n", "\n")


def _add_swallowed_lines(rows: Rows, lines: range, error: csv.Error) -> None:
    """An open quote swallows the lines after it. Each may have been a row, so each counts as a bad one."""
    reason = f"invalid CSV: {error}. Put a cell with quotes inside quotes, and double its own."
    for line in lines[:_MAX_NAMED_LINES]:
        rows.add_bad(line, reason)
    rows.skipped["bad_row"] += len(lines[_MAX_NAMED_LINES:])


def _json_columns(names: list[str], reading: Reading) -> dict[str, str]:
    """The header's name for each column whose cells we parse."""
    columns = reading.finder.find(names)
    assert columns is not None  # The header was checked.
    return {column: name for column, name in columns.names.items() if column in _JSON_COLUMNS}


def _row_of(names: list[str], cells: list[str], json_columns: dict[str, str]) -> Row:
    row: Row = dict(zip(names, cells, strict=True))
    for column, name in json_columns.items():
        # A cell that does not parse stays text, which `Rows` then reports.
        with contextlib.suppress(ValueError, RecursionError):
            row[name] = _parse_json_cell(row[name], column)
    return row


def _parse_json_cell(cell: str, column: str) -> Json:
    if not cell:
        return None
    if len(cell) > LONG_ROW_BYTES:
        return long_json.parse_column(memoryview(cell.encode("utf-8", "surrogateescape")), column)
    return json.loads(cell)
