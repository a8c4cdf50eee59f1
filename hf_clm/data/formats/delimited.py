"""CSV and TSV with a header line. Every cell is text: nothing is taken for a number or a date."""

import contextlib
import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ...errors import UserError
from ..opening import MAX_ROW_BYTES, TOO_LONG, open_utf8, rest_of_line
from ..rows import TEXT, Chunk, Cursor, Reading, Rows, find_column, ready

_NO_DELIMITER = "\x1f"


class _Lines:
    """Feeds the csv module, and keeps the place."""

    def __init__(self, path: Path, stream: BinaryIO, offset: int, line: int) -> None:
        self.path, self.stream, self.offset, self.line = path, stream, offset, line

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        raw = rest_of_line(self.stream)
        if raw is None:
            raise UserError(f"{self.path}, line {self.line}: {TOO_LONG}")
        if not raw:
            raise StopIteration
        self.offset, self.line = self.offset + len(raw), self.line + 1
        return raw.decode("utf-8", "surrogateescape").replace("\r\n", "\n")


def read(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    csv.field_size_limit(max(MAX_ROW_BYTES, csv.field_size_limit()))
    header, delimiter, start = _header(path, reading)
    if not header:
        return
    offset, line = cursor or start
    with open_utf8(path, offset) as stream:
        lines = _Lines(path, stream, offset, line)
        spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # "id, text"
        reader, rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True), Rows(reading)
        while True:
            number = lines.line
            try:
                cells = next(reader)
            except StopIteration:
                break
            except csv.Error as error:
                reason = f"invalid CSV: {error}. Put a cell with quotes inside quotes, and double its own."
                # An open quote swallows the lines after it, and each may have been a row.
                rows.bad += [(lost, reason) for lost in range(number, max(lines.line, number + 1))]
                continue
            if len(cells) == len(header):
                rows.add(number, _record(header, cells, reading))
            elif "".join(cells).strip():
                reason = f"the row has {len(cells)} cells and the header {len(header)}. Quote cells with {delimiter!r}."
                rows.bad.append((number, reason))
            if lines.offset - offset >= reading.chunk_bytes:
                yield ready(rows, [lines.offset, lines.line])
                rows, offset = Rows(reading), lines.offset
        yield ready(rows, [lines.offset, lines.line])


def _header(path: Path, reading: Reading) -> tuple[list[str], str, Cursor]:
    """The delimiter is the one that makes a column that we want appear."""
    with open_utf8(path) as stream:
        lines = _Lines(path, stream, 0, 1)
        filled = (line for line in lines if line.strip())
        text, delimiters = next(filled, ""), ",;\t|"
        if stated := re.fullmatch(r"sep=(.)\n", text):  # Excel's own hint
            text, delimiters = next(filled, ""), stated.group(1)
    if not text:
        return [], "", None
    splits = {mark: next(csv.reader([text.replace("\r", "")], delimiter=mark)) for mark in delimiters}
    fitting = [mark for mark in delimiters if reading.choose(splits[mark])]
    delimiter = max(fitting or delimiters, key=lambda mark: len(splits[mark]))
    header, where = splits[delimiter], f"{path}, line {lines.line - 1}"
    if (chosen := reading.choose(header)) is None:
        raise UserError(f"{where}: {reading.no_column(header)}")
    if header.count(chosen[1]) > 1:
        raise UserError(f"{where}: two columns are named {chosen[1]!r}, so it is unclear which to read. Rename one.")
    return header, delimiter if len(header) > 1 else _NO_DELIMITER, [lines.offset, lines.line]


def _record(header: list[str], cells: list[str], reading: Reading) -> dict[str, Any]:
    record: dict[str, Any] = dict(zip(header, cells, strict=True))
    if reading.kind != TEXT:
        for name in filter(
            None, (find_column(header, n) for n in ("input_ids", "labels", "attention_mask", "messages"))
        ):
            with contextlib.suppress(ValueError, RecursionError):  # left as text, it is reported as the wrong type
                record[name] = json.loads(record[name] or "null")
    return record
