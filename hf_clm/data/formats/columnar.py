"""Parquet and Arrow files, and the tables of `datasets`. The cursor is a row number."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...errors import UserError
from ..opening import open_bytes, readable
from ..rows import IDS, MESSAGES, NOT_UTF8, Chunk, Cursor, IdTable, Reading, Rows, find_column

_COMPANIONS = {IDS: ("labels", "attention_mask"), MESSAGES: ("tools",)}
BATCH_ROWS = 1024


def read_parquet(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    with (
        readable(path),
        open_bytes(path) as stream,
        pq.ParquetFile(stream if stream.seekable() else _held(stream)) as file,
    ):
        columns = needed_columns(str(path), file.schema_arrow.names, reading)
        start, group = 0, 0
        while group < file.num_row_groups and start + file.metadata.row_group(group).num_rows <= (cursor or 0):
            start, group = start + file.metadata.row_group(group).num_rows, group + 1
        for number in range(group, file.num_row_groups):
            batches = file.iter_batches(BATCH_ROWS, row_groups=[number], columns=columns, use_threads=False)
            yield from chunks(batches, start, reading, cursor)
            start += file.metadata.row_group(number).num_rows


def read_arrow(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    with readable(path), open_bytes(path) as probe, open_bytes(path) as stream:
        if probe.read(6) == b"ARROW1":
            file = pa.ipc.open_file(stream if stream.seekable() else _held(stream))
            batches = (file.get_batch(number) for number in range(file.num_record_batches))
        else:
            file = batches = pa.ipc.open_stream(stream)
        columns = needed_columns(str(path), file.schema.names, reading)
        yield from chunks((batch.select(columns) for batch in batches), 0, reading, cursor)


def _held(stream: Any) -> pa.BufferReader:
    return pa.BufferReader(stream.read())


def needed_columns(label: str, names: list[str], reading: Reading) -> list[str]:
    if (chosen := reading.choose(names)) is None:
        raise UserError(f"{label}: {reading.no_column(names)}")
    return [chosen[1], *filter(None, (find_column(names, name) for name in _COMPANIONS.get(chosen[0], ())))]


def chunks(batches: Iterable[Any], start: int, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    """`start` is the number of rows ahead of the first batch."""
    for batch in batches:
        step = max(1, len(batch) * reading.chunk_bytes // max(1, batch.nbytes))
        for at in range(max(0, (cursor or 0) - start), len(batch), step):
            piece = batch.slice(at, step)
            yield Chunk(partial(_parse, piece, start + at + 1, reading), start + at + len(piece))
        start += len(batch)


def _parse(batch: Any, first_row: int, reading: Reading) -> Rows:
    rows = Rows(reading, unit="row")
    if reading.kind == IDS and (table := id_table(batch, batch.schema.names[0])) is not None:
        rows.kind, rows.numbers, rows.table = IDS, range(first_row, first_row + len(batch)), table
        return rows
    try:
        records = batch.to_pylist()
    except UnicodeDecodeError:
        records = None
    for at in range(len(batch)):
        try:
            record = records[at] if records else batch.slice(at, 1).to_pylist()[0]
            # Some writers store text as bytes.
            rows.add(first_row + at, {k: v.decode() if isinstance(v, bytes) else v for k, v in record.items()})
        except UnicodeDecodeError:
            rows.bad.append((first_row + at, NOT_UTF8))
    return rows


def id_table(table: Any, column: str) -> IdTable | None:
    """The ids of a table with no nulls and no odd types, without a Python loop. Otherwise None."""
    arrays: list[Any] = []
    lengths: Any = None
    for name in (column, *(find_column(table.schema.names, name) for name in _COMPANIONS[IDS])):
        if name is None or (name != column and table[name].null_count == len(table)):
            arrays.append(None)
            continue
        lists = table[name]
        if lists.null_count or not pa.types.is_integer(getattr(lists.type, "value_type", pa.null())):
            return None
        if pa.types.is_dictionary(lists.type) or (values := pc.list_flatten(lists)).null_count:
            return None
        own = pc.list_value_length(lists).to_numpy()
        if lengths is not None and (own != lengths).any():
            return None
        lengths = own
        arrays.append(values.to_numpy())
    return IdTable(arrays[0], lengths.astype(int), arrays[1], arrays[2])
