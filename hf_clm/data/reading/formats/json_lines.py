"""JSON Lines. A file that turns out to hold an array, or indented objects, goes to json_array."""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.json

from hf_clm.config.row_shapes import IDS, LABELS, MASK
from hf_clm.data.reading.columns import find_column
from hf_clm.data.reading.formats import json_array, long_json
from hf_clm.data.reading.formats.columnar import id_table
from hf_clm.data.reading.formats.json_checks import check_depth, dict_of_unique_keys, is_unterminated_string, problem_of
from hf_clm.data.reading.formats.lines import line_chunks, line_chunks_within
from hf_clm.data.reading.formats.spans import PlacedChunk, Span, chunks_within, offset_of
from hf_clm.data.reading.opening import HEAD_BYTES, LONG_ROW_BYTES, open_utf8
from hf_clm.data.reading.rows import MAX_NESTING, TOO_DEEP, Chunk, Cursor, Reading, Rows
from hf_clm.data.reading.values import NOT_UTF8
from hf_clm.system.types import Json, Row
from hf_clm.system.urls import DataPath

_Line = TypeVar("_Line", bytes, memoryview)

_BLANK = re.compile(rb"\s*")
_ID_COLUMN_TYPES = {IDS: pa.int32(), LABELS: pa.int32(), MASK: pa.int8()}
_USUAL_BRACKETS_PER_ROW = 5  # the row's own, and those of a few lists
_SHORTEST_ID_ROW = len('{"input_ids":[]}')
_BRACKET_BIT = ord("[") ^ ord("{")  # the one bit in which the two opening brackets differ


def read(path: DataPath, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    head = _head_of(path)
    if json_array.recognises(head):
        yield from json_array.read(path, reading, cursor, head)
    else:
        yield from line_chunks(path, reading, cursor, parse=_parse)


def read_span(path: DataPath, reading: Reading, span: Span) -> Iterator[PlacedChunk]:
    head = _head_of(path)
    if json_array.recognises(head):
        return chunks_within(span, json_array.read(path, reading, None, head, skims_to=span.start), offset_of)
    return line_chunks_within(path, reading, span, parse=_parse)


def _head_of(path: DataPath) -> bytes:
    with open_utf8(path) as stream:
        return stream.read(HEAD_BYTES).lstrip()


def _parse(data: bytearray, first_line: int, reading: Reading) -> Rows:
    """Blank lines only separate rows here, so they are not rows."""
    # Only the last line can be much longer than a chunk.
    last_line_start = data.rfind(b"\n", 0, -1) + 1
    has_long_line = len(data) - last_line_start > LONG_ROW_BYTES
    if reading.kind == IDS and not has_long_line:
        parsed_by_arrow = _parse_ids_with_arrow(bytes(data), first_line, reading)
        if parsed_by_arrow is not None:
            return parsed_by_arrow

    rows = Rows(reading)
    short_lines_end = last_line_start if has_long_line else len(data)
    lines = bytes(memoryview(data)[:short_lines_end]).split(b"\n")
    quoted_columns = [json.dumps(name).encode() for name in reading.finder.required_names()]
    parse_short_line = partial(_parse_short_line, quoted_columns)
    for number, line in enumerate(lines, first_line):
        if line and not line.isspace():
            _add_line(rows, number, line, parse_short_line)

    if has_long_line and not _BLANK.fullmatch(data, last_line_start):
        if data.startswith(codecs.BOM_UTF8, last_line_start):
            last_line_start += len(codecs.BOM_UTF8)
        long_line = memoryview(data)[last_line_start:]
        last_number = first_line + len(lines) - 1
        _add_line(rows, last_number, long_line, parse=partial(long_json.parse, reading=reading))
    return rows


def _parse_short_line(quoted_columns: list[bytes], line: bytes) -> Json:
    # Files that were joined keep the byte-order mark of each.
    text = line.decode().removeprefix("\ufeff")
    # Checking the keys is slow, so only a line that names one of our columns twice is checked.
    for quoted_column in quoted_columns:
        if line.count(quoted_column) > 1:
            row = json.loads(text, object_pairs_hook=dict_of_unique_keys)
            break
    else:
        row = json.loads(text)
    check_depth(row)
    return row


def _add_line(rows: Rows, number: int, line: _Line, parse: Callable[[_Line], Json]) -> None:
    try:
        row = parse(line)
    except UnicodeDecodeError:
        rows.add_bad(number, NOT_UTF8)
    except json.JSONDecodeError as error:
        cut_off = error.pos >= len(error.doc.rstrip()) or is_unterminated_string(error)
        rows.add_bad(number, f"invalid JSON at column {error.colno}: {problem_of(error)}. {_advice(cut_off)}")
    except long_json.InvalidJson as error:
        rows.add_bad(number, f"invalid JSON at byte {error.position + 1}: {error}. {_advice(error.cut_off)}")
    except RecursionError:
        rows.add_bad(number, TOO_DEEP)
    except ValueError as error:
        rows.add_bad(number, str(error))
    else:
        rows.add(number, row)


def _advice(cut_off: bool) -> str:
    return "Is the line cut off?" if cut_off else "Each line must be one JSON object."


def _parse_ids_with_arrow(data: bytes, first_line: int, reading: Reading) -> Rows | None:
    """Arrow is ten times as fast. None for anything unusual, which is left for the json module to name."""
    try:
        first_row = json.loads(data.lstrip().partition(b"\n")[0])
        if not data.isascii():
            data.decode()  # Arrow would not notice invalid UTF-8 in the columns that it ignores.
    except (ValueError, RecursionError):
        return None
    codes = np.frombuffer(data, np.uint8)
    line_breaks = np.flatnonzero(codes == ord("\n"))
    line_count = len(line_breaks) if data.endswith(b"\n") else len(line_breaks) + 1
    if not isinstance(first_row, dict) or _may_be_nested_deeply(codes, line_count):
        return None

    names = _id_column_names(first_row, reading)
    schema = pa.schema([pa.field(name, pa.list_(_ID_COLUMN_TYPES[column])) for column, name in names.items()])
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            read_options=pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            parse_options=pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
    except pa.ArrowException:
        return None

    numbers: Sequence[int] = range(first_line, first_line + line_count)
    line_lengths = np.diff(line_breaks, prepend=-1)
    may_have_blank_lines = len(table) != line_count or (line_lengths < _SHORTEST_ID_ROW).any()
    if may_have_blank_lines:
        numbers = [number for number, line in enumerate(data.split(b"\n"), first_line) if line.strip()]
    if len(table) != len(numbers):  # Arrow allows two rows on one line, and one row on two.
        return None
    ids = id_table(table, names)
    if ids is None:
        return None
    rows = Rows(reading)
    rows.set_id_table(numbers, ids)
    return rows


def _may_be_nested_deeply(codes: np.ndarray, line_count: int) -> bool:
    opening_brackets = int(np.count_nonzero((codes | _BRACKET_BIT) == ord("{")))
    return opening_brackets > _USUAL_BRACKETS_PER_ROW * line_count + MAX_NESTING


def _id_column_names(first_row: Row, reading: Reading) -> dict[str, str]:
    """The names of the columns of ids, spelled as in the first row."""
    wanted = reading.finder.wanted_names(reading.finder.shapes[0])
    return {column: find_column(first_row, name) or name for column, name in wanted.items()}
