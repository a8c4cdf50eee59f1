"""Finding the header of a CSV file, and with it the delimiter."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hf_clm.data.reading.opening import open_utf8
from hf_clm.data.reading.rows import Reading
from hf_clm.errors import UserError
from hf_clm.system.urls import DataPath

MAX_HEADER_BYTES = 4 << 20
_USUAL_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a file of one column, whose cells may hold any of the usual delimiters
_EXCEL_HINT = re.compile(r"sep=(?P<delimiter>.)\n")
_MAX_TITLE_BYTES = 1 << 14
_MAX_TITLE_LINES = 10


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    line: int
    end_offset: int

    @property
    def has_space_after_delimiter(self) -> bool:
        """As in "id, text". The cells then start with a space that is not part of their text."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


class _Line(NamedTuple):
    text: str
    number: int
    end_offset: int


def read_header(path: DataPath, reading: Reading) -> Header | None:
    """None for a file without a line. The delimiter is one that makes the column that we train on appear."""
    delimiters = _USUAL_DELIMITERS
    with open_utf8(path, has_header=True) as stream:
        lines = _nonblank_lines(path, stream)
        line = next(lines, None)
        if line and (hint := _EXCEL_HINT.fullmatch(line.text)):
            delimiters = hint["delimiter"]
            line = next(lines, None)
    if line is None:
        return None

    names_by_delimiter = {delimiter: _split(line.text, delimiter) for delimiter in delimiters}
    fitting = [delimiter for delimiter, names in names_by_delimiter.items() if reading.finder.find(names)]
    delimiter = max(fitting or delimiters, key=lambda candidate: len(names_by_delimiter[candidate]))
    names = names_by_delimiter[delimiter]

    place = f"{path}, line {line.number}"
    columns = reading.finder.find(names)
    if columns is None:
        message = f"{place}: {reading.finder.missing_message(names)}"
        if later_line := _find_later_header(path, delimiters, reading):
            message += f" If line {later_line} is the header, remove those above it."
        raise UserError(message)
    names_to_check = columns.all_names if reading.makes_chats else columns.all_names[:1]
    for name in names_to_check:
        if names.count(name) > 1:
            raise UserError(f"{place}: two columns are named {name!r}, so it is unclear which to read. Rename one.")
    if len(names) == 1:
        delimiter = _NO_DELIMITER
    return Header(names=names, delimiter=delimiter, line=line.number, end_offset=line.end_offset)


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.replace("\r", "")], delimiter=delimiter))


def _nonblank_lines(path: DataPath, stream: io.BufferedReader) -> Iterator[_Line]:
    number = 0
    offset = 0
    while line := stream.readline(MAX_HEADER_BYTES + 1):
        number += 1
        offset += len(line)
        if len(line) > MAX_HEADER_BYTES:
            raise UserError(
                f"{path}, line {number}: the header is longer than the limit of {MAX_HEADER_BYTES >> 20} MiB. "
                "Start the file with a line that names the columns."
            )
        text = line.decode("utf-8", "surrogateescape").replace("\r\n", "\n")
        if text.strip():
            yield _Line(text, number, end_offset=offset)


def _find_later_header(path: DataPath, delimiters: str, reading: Reading) -> int | None:
    """The number of a line near the top that names the column that we train on, as under a report's title."""
    with open_utf8(path, has_header=True) as stream:
        top = stream.read(_MAX_TITLE_BYTES).decode("utf-8", "replace")
    for number, line in enumerate(top.split("\n")[:_MAX_TITLE_LINES], 1):
        unquoted = line.replace('"', "")
        if any(reading.finder.find(unquoted.split(delimiter)) for delimiter in delimiters):
            return number
    return None
