"""Parquet and Arrow files, and the tables of `datasets`. The cursor is a row number."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hf_clm.data.reading import nulls
from hf_clm.data.reading.opening import open_bytes, readable
from hf_clm.data.reading.rows import IDS, MESSAGES, NOT_UTF8, TEXT, Chunk, Cursor, IdTable, Reading, Rows, find_column
from hf_clm.errors import UserError, first_line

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
        # Arrow stops at its end mark, ahead of an archive's checksum and of anything joined to the file.
        while file is batches and (rest := stream.read(1 << 20)):
            if rest.strip(b"\0"):
                raise UserError(f"{path} goes on after its table ends. Keep each Arrow stream in a file of its own.")


def _held(stream: Any) -> pa.BufferReader:
    return pa.BufferReader(stream.read())


def schema_of(path: Path, file_format: str) -> pa.Schema:
    with readable(path), open_bytes(path) as probe, open_bytes(path) as stream:
        if file_format == "arrow" and probe.read(6) != b"ARROW1":
            return pa.ipc.open_stream(stream).schema
        seekable = stream if stream.seekable() else _held(stream)
        return pa.ipc.open_file(seekable).schema if file_format == "arrow" else pq.read_schema(seekable)


def needs_restoring(schema: pa.Schema, reading: Reading) -> bool:
    columns = needed_columns("", schema.names, reading) if reading.choose(schema.names) else []
    return any(nulls.needs_restoring(field.name, field.type) for field in schema if field.name in columns)


def needed_columns(label: str, names: list[str], reading: Reading) -> list[str]:
    if (chosen := reading.choose(names)) is None:
        raise UserError(f"{label}: {reading.no_column(names)}")
    if reading.kind is None and not reading.text_column:  # the first row decides, and a null is no column of its
        return list(filter(None, (find_column(names, name) for name in (IDS, MESSAGES, TEXT))))
    return [chosen[1], *filter(None, (find_column(names, name) for name in _COMPANIONS.get(chosen[0], ())))]


def chunks(batches: Iterable[Any], start: int, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    """`start` is the number of rows ahead of the first batch."""
    for batch in batches:
        step = max(1, len(batch) * reading.chunk_bytes // max(1, batch.nbytes))
        for at in range(max(0, (cursor or 0) - start), len(batch), step):
            piece = batch.slice(at, step)
            yield Chunk(partial(_parse, piece, start + at + 1, reading), start + at + len(piece), piece.nbytes)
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
    types = {field.name: field.type for field in batch.schema}
    for at in range(len(batch)):
        try:
            record = records[at] if records else batch.slice(at, 1).to_pylist()[0]
            # Some writers store text as bytes.
            record = {k: v.decode() if isinstance(v, bytes) else v for k, v in record.items()}
            if reading.restores_json:
                record = {name: nulls.restored(value, types[name]) for name, value in record.items()}
            rows.add(first_row + at, record if reading.kind else nulls.without_null_columns(record))
        except UnicodeDecodeError:
            rows.bad.append((first_row + at, NOT_UTF8))
        except (ValueError, RecursionError) as error:
            rows.bad.append((first_row + at, f"a value of type Json cannot be read: {first_line(error)}."))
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
