"""JSON Lines. A file that turns out to hold an array, or indented objects, goes to json_array."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from ..opening import TOO_LONG, open_utf8
from ..rows import IDS, MAX_NESTING, NOT_UTF8, TOO_DEEP, Chunk, Cursor, Reading, Rows, find_column
from . import json_array
from .columnar import id_table
from .lines import line_blocks


def read(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    with open_utf8(path) as stream:
        head = stream.read(1 << 16).lstrip()
    if json_array.holds(head):
        yield from json_array.read(path, reading, cursor)
        return
    for block, line, end in line_blocks(path, reading.chunk_bytes, cursor):
        yield Chunk(partial(_parse, block, line, reading), end)


def _parse(block: bytes | None, first_line: int, reading: Reading) -> Rows:
    rows = Rows(reading)
    if block is None:
        rows.bad.append((first_line, TOO_LONG))
        return rows
    if reading.kind == IDS and _parse_ids(block, first_line, rows):
        return rows
    key = json.dumps(reading.text_column or reading.kind).encode()
    for number, line in enumerate(block.split(b"\n"), first_line):
        if not line or line.isspace():
            continue
        try:
            text = line.decode().removeprefix("\ufeff")  # joined files keep each one's mark
            record = (
                json.loads(text, object_pairs_hook=json_array.unique_keys) if line.count(key) > 1 else json.loads(text)
            )
            json_array.check_depth(record)
        except UnicodeDecodeError:
            rows.bad.append((number, NOT_UTF8))
        except json.JSONDecodeError as error:
            cut_off = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
            advice = "Is the line cut off?" if cut_off else "Each line must be one JSON object."
            rows.bad.append((number, f"invalid JSON at column {error.colno}: {error.msg}. {advice}"))
        except RecursionError:
            rows.bad.append((number, TOO_DEEP))
        except ValueError as error:
            rows.bad.append((number, str(error)))
        else:
            rows.add(number, record)
    return rows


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
