"""JSON Lines. A file that turns out to hold an array, or indented objects, goes to json_array."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from hf_clm.data.reading.formats import json_array, long_json
from hf_clm.data.reading.formats.columnar import id_table
from hf_clm.data.reading.formats.json_checks import check_depth, unique_keys
from hf_clm.data.reading.formats.lines import line_blocks
from hf_clm.data.reading.opening import LONG_ROW_BYTES, SKIP_ADVICE, TOO_LONG, open_utf8
from hf_clm.data.reading.rows import IDS, MAX_NESTING, NOT_UTF8, TOO_DEEP, Chunk, Cursor, Reading, Rows, find_column

_SPACE = re.compile(rb"\s*")


def read(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    with open_utf8(path) as stream:
        head = stream.read(1 << 16).lstrip()
    if json_array.holds(head):
        yield from json_array.read(path, reading, cursor)
        return
    refusal = None if reading.skip_bad_rows else SKIP_ADVICE
    for block, line, end in line_blocks(path, reading.chunk_bytes, cursor, refusal):
        yield Chunk(partial(_parse, block, line, reading), end, len(block or b""))


def _parse(block: bytearray | None, first_line: int, reading: Reading) -> Rows:
    """Blank lines only separate rows here, so they are not rows."""
    rows = Rows(reading)
    if block is None:
        rows.bad.append((first_line, TOO_LONG))
        return rows
    # Only the last line of a block can be much longer than a chunk.
    last_line = block.rfind(b"\n", 0, -1) + 1
    ends_long = len(block) - last_line > LONG_ROW_BYTES
    if reading.kind == IDS and not ends_long and _parse_ids(bytes(block), first_line, rows):
        return rows
    key = json.dumps(reading.text_column or reading.kind).encode()

    def parse_line(line: bytes) -> Any:
        text = line.decode().removeprefix("\ufeff")  # joined files keep each one's mark
        record = json.loads(text, object_pairs_hook=unique_keys) if line.count(key) > 1 else json.loads(text)
        check_depth(record)
        return record

    lines = bytes(memoryview(block)[: last_line if ends_long else None]).split(b"\n")
    for number, line in enumerate(lines, first_line):
        if line and not line.isspace():
            _add(rows, number, parse_line, line)
    if ends_long and not _SPACE.fullmatch(block, last_line):
        start = last_line + len(codecs.BOM_UTF8) * block.startswith(codecs.BOM_UTF8, last_line)
        _add(rows, first_line + len(lines) - 1, partial(long_json.parse, reading=reading), memoryview(block)[start:])
    return rows


def _add(rows: Rows, number: int, parse: Callable[[Any], Any], line: bytes | memoryview) -> None:
    try:
        record = parse(line)
    except UnicodeDecodeError:
        rows.bad.append((number, NOT_UTF8))
    except json.JSONDecodeError as error:
        cut_off = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        advice = "Is the line cut off?" if cut_off else "Each line must be one JSON object."
        rows.bad.append((number, f"invalid JSON at column {error.colno}: {error.msg}. {advice}"))
    except long_json.InvalidJson as error:
        advice = "Is the line cut off?" if error.cut_off else "Each line must be one JSON object."
        rows.bad.append((number, f"invalid JSON at byte {error.position + 1}: {error}. {advice}"))
    except RecursionError:
        rows.bad.append((number, TOO_DEEP))
    except ValueError as error:
        rows.bad.append((number, str(error)))
    else:
        rows.add(number, record)


def _parse_ids(block: bytes, first_line: int, rows: Rows) -> bool:
    """Parse a clean block with Arrow, ten times as fast. Anything unusual is left for Python to name."""
    try:
        first = json.loads(block.lstrip().partition(b"\n")[0])
        if not block.isascii():
            block.decode()
    except (ValueError, RecursionError):
        return False
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    lines = len(ends) + (not block.endswith(b"\n"))
    brackets = np.count_nonzero(data | 0x20 == ord("{"))  # [ and { differ in that one bit
    if not isinstance(first, dict) or brackets > 5 * lines + MAX_NESTING:
        return False
    types = {IDS: pa.int32(), "labels": pa.int32(), "attention_mask": pa.int8()}
    schema = pa.schema([(find_column(first, name) or name, pa.list_(type)) for name, type in types.items()])
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
    except pa.ArrowException:
        return False
    numbers: Any = range(first_line, first_line + lines)
    if len(table) != lines or (np.diff(ends, prepend=-1) < len('{"input_ids":[]}')).any():  # blank lines
        numbers = [number for number, line in enumerate(block.split(b"\n"), first_line) if line.strip()]
    if len(table) != len(numbers) or (ids := id_table(table, schema.names[0])) is None:
        return False
    rows.kind, rows.numbers, rows.table = IDS, numbers, ids
    return True
