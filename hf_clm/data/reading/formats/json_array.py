"""A JSON array of rows, or indented objects one after another, read a piece at a time.

The cursor is [byte offset, line number, whether the array's bracket is open].
Where the array is all on one line, which tells no row from another, its rows are numbered in place of its lines.
"""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, cast

from hf_clm.config.row_shapes import IDS, LABELS, MESSAGES, TEXT
from hf_clm.data.reading.formats import long_json
from hf_clm.data.reading.formats.json_checks import (
    Pairs,
    RepeatedKey,
    check_depth,
    dict_of_unique_keys,
    may_be_cut_off,
    problem_of,
)
from hf_clm.data.reading.formats.json_scanner import Scanner
from hf_clm.data.reading.opening import LONG_ROW_BYTES, MAX_ROW_BYTES, TOO_LONG, open_utf8
from hf_clm.data.reading.rows import TOO_DEEP, Chunk, Cursor, Reading, Rows, parsed_chunk
from hf_clm.errors import UserError
from hf_clm.system.types import JsonObject
from hf_clm.system.urls import DataPath

_FILE_START = re.compile(
    rb'\[\s*([{"\]]|\Z)'  # an array of objects, of strings or of nothing
    rb"|[{\[][ \t\r]*\n"  # a bracket on a line of its own
)
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_PLAIN_DECODER = json.JSONDecoder()
_CUT_OFF = "invalid JSON: the file ends in the middle. Is it cut off?"


def recognises(head: bytes) -> bool:
    """Whether a file that starts with `head` is for this reader, and does not hold one row to a line."""
    return bool(_FILE_START.match(head))


def read(path: DataPath, reading: Reading, cursor: Cursor, head: bytes, skims_to: int = 0) -> Iterator[Chunk]:
    """The chunks that begin ahead of the offset `skims_to` may lack their rows, which is faster."""
    reader = _Reader(path, reading, cursor, skims_to=skims_to)
    if b"\n" not in head.strip():
        reader.unit = "row"
        reader.rows_read = _rows_before(path, reading, reader.offset) if cursor else 0
    with open_utf8(path, reader.offset) as stream:
        yield from reader.chunks(stream)


def _rows_before(path: DataPath, reading: Reading, offset: int) -> int:
    """A cursor does not tell, and its form is fixed. Only a resume has to count them."""
    reader = _Reader(path, reading, cursor=None)
    with open_utf8(path) as stream:
        for _ in reader.chunks(cast(BinaryIO, _Beginning(stream, size=offset))):
            pass
    return reader.rows_read


@dataclass
class _Beginning:
    """The first `size` bytes of a stream."""

    stream: BinaryIO
    size: int

    def read(self, count: int) -> bytes:
        data = self.stream.read(min(count, self.size))
        self.size -= len(data)
        return data


class _RowDecoder:
    """The json module's decoder. It notes a repeated key and goes on, since we must still find the row's end."""

    def __init__(self, reading: Reading) -> None:
        self.checked_keys = {reading.text_column or TEXT, IDS, MESSAGES, LABELS, *reading.finder.required_names()}
        self.keeps_order = reading.makes_chats
        self.repeated_key_errors: list[str] = []
        self.kept_in_order: list[JsonObject] = []  # the row's objects whose keys raw turns have in another order
        self.raw_decode = json.JSONDecoder(object_pairs_hook=self._make_object).raw_decode

    def _make_object(self, pairs: Pairs) -> JsonObject:
        result = dict(pairs)
        if self.keeps_order and self.checked_keys.isdisjoint(result):
            return result
        checked_pairs = [pair for pair in pairs if pair[0] in self.checked_keys]
        try:
            checked = dict_of_unique_keys(checked_pairs)
        except RepeatedKey as error:
            self.repeated_key_errors.append(str(error))
            return {}
        # Raw turns have the checked keys first. A template may print them in order, so stored tokens depend on it.
        checked_first = checked | result
        if not self.keeps_order:
            return checked_first
        if list(checked_first) != list(result):
            self.kept_in_order.append(result)
        return result


class _Reader:
    def __init__(self, path: DataPath, reading: Reading, cursor: Cursor, skims_to: int = 0) -> None:
        self.path = path
        self.reading = reading
        offset, line, in_array = cursor or (0, 1, False)
        self.offset: int = offset
        self.line: int = line
        self.in_array: bool = in_array
        self.skims_to = skims_to
        self.unit = "line"
        self.rows_read = 0
        self.text = ""  # read from `offset` on, and not yet parsed
        self.utf8_decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self.row_decoder = _RowDecoder(reading)

    def chunks(self, stream: BinaryIO) -> Iterator[Chunk]:
        is_end_of_file = False
        while not is_end_of_file:
            if self._is_within_long_row():
                chunk, data = self._read_long_row(stream)
                yield chunk
                del chunk  # The long row would otherwise stay in memory while the rest of the file is read.
                if not data:
                    data = stream.read(self.reading.chunk_bytes)
            else:
                # An unfinished row is parsed again from its start, so we at least double the text each time.
                data = stream.read(max(self.reading.chunk_bytes, len(self.text)))
            is_end_of_file = not data
            self.text += self.utf8_decoder.decode(data, final=is_end_of_file)

            rows = self._parse_whole_rows(is_end_of_file)
            if is_end_of_file and (self.text or self.in_array):
                rows.add_bad(self._number, _CUT_OFF)
                self._drop_text(len(self.text))
                self.in_array = False
            yield parsed_chunk(rows, end=self._cursor())

    @property
    def _number(self) -> int:
        """Of the row that comes next."""
        return self.line if self.unit == "line" else self.rows_read + 1

    def _new_rows(self) -> Rows:
        return Rows(self.reading, unit=self.unit, shared_line=self.line if self.unit == "row" else None)

    def _cursor(self) -> Cursor:
        return [self.offset, self.line, self.in_array]

    def _drop_text(self, length: int) -> None:
        self.offset += len(self.text[:length].encode("utf-8", "surrogateescape"))
        self.text = self.text[length:]

    def _parse_whole_rows(self, is_end_of_file: bool) -> Rows:
        """Take the rows that `text` holds in full out of it."""
        rows = self._new_rows()
        text = self.text
        position = 0
        while True:
            gap = _BETWEEN_ROWS.match(text, position)
            start = gap.end() if gap else position
            self.line += text.count("\n", position, start)
            position = start
            if start == len(text):
                break
            if text[start] == ("]" if self.in_array else "["):
                self.in_array = not self.in_array
                position = start + 1
                continue
            end = self._parse_row(rows, start, is_end_of_file)
            if end is None:
                break
            self.line += text.count("\n", start, end)
            self.rows_read += 1
            position = end
        self._drop_text(position)
        return rows

    def _parse_row(self, rows: Rows, start: int, is_end_of_file: bool) -> int | None:
        """Add the row at `start` to `rows`, and return its end. None if it may go on after `text`."""
        text = self.text
        repeated_key_errors = self.row_decoder.repeated_key_errors
        repeated_key_errors.clear()
        self.row_decoder.kept_in_order.clear()
        only_skims = self.offset < self.skims_to
        raw_decode = _PLAIN_DECODER.raw_decode if only_skims else self.row_decoder.raw_decode
        try:
            row, end = raw_decode(text, start)
            check_depth(row)
        except json.JSONDecodeError as error:
            if not may_be_cut_off(error, error.pos, len(text)):
                raise self._syntax_error(self.line + text.count("\n", start, error.pos), problem_of(error)) from None
            if len(text) - start > MAX_ROW_BYTES:
                raise UserError(f"{self.path}, line {self.line}: {TOO_LONG}") from None
            return None
        except (RecursionError, ValueError) as error:
            raise self._unreadable_row_error(error) from None
        if end == len(text) and not is_end_of_file:  # A number may have more digits.
            return None
        if only_skims:
            return end
        if repeated_key_errors:
            rows.add_bad(self._number, repeated_key_errors[0])
        else:
            has_raw_order = all(kept is row for kept in self.row_decoder.kept_in_order)
            rows.add(self._number, row, may_be_plain=has_raw_order)
        return end

    def _is_within_long_row(self) -> bool:
        return len(self.text) > LONG_ROW_BYTES and self.text.startswith(("{", "[", '"'))

    def _read_long_row(self, stream: BinaryIO) -> tuple[Chunk, bytes]:
        """A chunk of the one row that `text` starts with, and the bytes that were read beyond it."""
        undecoded, _ = self.utf8_decoder.getstate()
        data = bytearray(self.text.encode("utf-8", "surrogateescape") + undecoded)
        self.utf8_decoder.reset()
        self.text = ""
        size = self._read_to_end_of_row(data, stream)

        rows = self._new_rows()
        try:
            rows.add(self._number, long_json.parse(memoryview(data)[:size], self.reading, errors="surrogateescape"))
        except long_json.InvalidJson as error:
            if not error.cut_off:
                raise self._syntax_error(self.line + data.count(b"\n", 0, error.position), str(error)) from None
            rows.add_bad(self._number, _CUT_OFF)
            self.in_array = False  # The array's missing bracket would otherwise be reported as a second cut.
        except RepeatedKey as error:
            rows.add_bad(self._number, str(error))
        except (RecursionError, ValueError) as error:
            raise self._unreadable_row_error(error) from None
        self.offset += size
        self.line += data.count(b"\n", 0, size)
        self.rows_read += 1
        return parsed_chunk(rows, end=self._cursor(), size=size), bytes(data[size:])

    def _read_to_end_of_row(self, data: bytearray, stream: BinaryIO) -> int:
        """Read on into `data` until it holds the row that it starts with, or the file ends. Return the row's size."""
        scanner = Scanner()
        size = scanner.find_end(data)
        while size is None and len(data) <= MAX_ROW_BYTES:
            more = stream.read(LONG_ROW_BYTES)
            if not more:
                break
            data += more
            size = scanner.find_end(data)
        if size is None:
            size = len(data)
        if size > MAX_ROW_BYTES:
            raise UserError(
                f"{self.path}, line {self.line}: {TOO_LONG} "
                "If it is not that long, it lacks a closing quote or bracket."
            )
        return size

    def _syntax_error(self, line: int, problem: str) -> UserError:
        return UserError(
            f"{self.path}, line {line}: invalid JSON: {problem}. Correct it. "
            "skip_bad_rows cannot, since the next row's start is unknown."
        )

    def _unreadable_row_error(self, error: Exception) -> UserError:
        reason = TOO_DEEP if isinstance(error, RecursionError) else "a number is too long to read."
        return UserError(f"{self.path}, line {self.line}: {reason} Remove the row.")
