"""Parquet and Arrow files, and the tables of `datasets`. The cursor is the number of rows read."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hf_clm.config.row_shapes import IDS, LABELS, MASK, MEDIA
from hf_clm.data.reading import nulls
from hf_clm.data.reading.compression import open_bytes
from hf_clm.data.reading.opening import read_errors_named
from hf_clm.data.reading.rows import Chunk, Cursor, IdTable, Reading, Rows
from hf_clm.data.reading.values import NOT_UTF8
from hf_clm.errors import UserError, first_line
from hf_clm.system.types import Row
from hf_clm.system.urls import DataPath

Batch: TypeAlias = pa.RecordBatch | pa.Table

BATCH_ROWS = 1024
_ARROW_FILE_MAGIC = b"ARROW1"  # Arrow's other layout, the stream, has no magic number.
_READ_BYTES = 1 << 20


class Table(NamedTuple):
    label: str
    columns: list[str]  # all that it has, read or not


def read_parquet(path: DataPath, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    rows_read = cursor or 0
    with read_errors_named(path), open_bytes(path) as stream, pq.ParquetFile(_seekable(stream)) as file:
        table = Table(str(path), file.schema_arrow.names)
        columns = needed_columns(table, reading)
        rows_before = 0
        for group in range(file.num_row_groups):
            group_end = rows_before + file.metadata.row_group(group).num_rows
            if group_end > rows_read:
                batches = file.iter_batches(BATCH_ROWS, row_groups=[group], columns=columns, use_threads=False)
                yield from chunks(batches, table=table, rows_before=rows_before, reading=reading, cursor=cursor)
            rows_before = group_end


def read_arrow(path: DataPath, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    with read_errors_named(path), open_bytes(path) as stream:
        has_file_layout = _has_arrow_file_layout(path)
        if has_file_layout:
            reader = pa.ipc.open_file(_seekable(stream))
            whole_batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(stream)
            whole_batches = reader
        table = Table(str(path), reader.schema.names)
        columns = needed_columns(table, reading)
        batches = (batch.select(columns) for batch in whole_batches)
        yield from chunks(batches, table=table, rows_before=0, reading=reading, cursor=cursor)
        if not has_file_layout:
            _check_nothing_follows(path, stream)


def schema_of(path: DataPath, file_format: str) -> pa.Schema:
    with read_errors_named(path), open_bytes(path) as stream:
        if file_format == "parquet":
            return pq.read_schema(_seekable(stream))
        if _has_arrow_file_layout(path):
            return pa.ipc.open_file(_seekable(stream)).schema
        return pa.ipc.open_stream(stream).schema


def needs_restoring(schema: pa.Schema, reading: Reading) -> bool:
    columns_by_name: dict[str, str] = {}
    for columns in reading.finder.find_all(schema.names):
        columns_by_name |= {name: column for column, name in columns.names.items()}
    fields = [field for field in schema if field.name in columns_by_name]
    return any(nulls.needs_restoring(columns_by_name[field.name], field.type) for field in fields)


def needed_columns(table: Table, reading: Reading) -> list[str]:
    """Those of every shape that fits, since a row's own shape shows only in the columns that are not null in it."""
    fitting = reading.finder.find_all(table.columns)
    if not fitting:
        raise UserError(f"{table.label}: {reading.finder.missing_message(table.columns)}")
    return list(dict.fromkeys(name for columns in fitting for name in columns.all_names))


def chunks(
    batches: Iterable[Batch], table: Table, rows_before: int, reading: Reading, cursor: Cursor
) -> Iterator[Chunk]:
    """The rows after `cursor`, in chunks of about `chunk_bytes`. `rows_before` rows lie ahead of the first batch."""
    rows_read = cursor or 0
    for batch in batches:
        rows_per_chunk = max(1, len(batch) * reading.chunk_bytes // max(1, batch.nbytes))
        first_unread = max(0, rows_read - rows_before)
        for start in range(first_unread, len(batch), rows_per_chunk):
            piece = batch.slice(start, rows_per_chunk)
            yield Chunk(
                partial(_parse, piece, table=table, first_number=rows_before + start + 1, reading=reading),
                end=rows_before + start + len(piece),
                size=piece.nbytes,
                label=table.label,
            )
        rows_before += len(batch)


def id_table(batch: Batch, names: dict[str, str]) -> IdTable | None:
    """The ids of a batch with no nulls and no odd types, without a Python loop. Otherwise None."""
    ids = _flat_integers(batch[names[IDS]])
    if ids is None:
        return None
    lengths = _list_lengths(batch[names[IDS]])
    arrays = {}
    for column in (LABELS, MASK):
        name = names.get(column)
        if name is None or batch[name].null_count == len(batch):
            continue
        array = _flat_integers(batch[name])
        if array is None or (_list_lengths(batch[name]) != lengths).any():
            return None
        arrays[column] = array
    return IdTable(ids=ids, lengths=lengths.astype(int), labels=arrays.get(LABELS), mask=arrays.get(MASK))


def _seekable(stream: BinaryIO) -> BinaryIO | pa.BufferReader:
    return stream if stream.seekable() else pa.BufferReader(stream.read())


def _has_arrow_file_layout(path: DataPath) -> bool:
    with open_bytes(path) as stream:
        return stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC


def _check_nothing_follows(path: DataPath, stream: BinaryIO) -> None:
    """Arrow stops at its end mark, ahead of an archive's checksum and of anything joined to the file."""
    while rest := stream.read(_READ_BYTES):
        if rest.strip(b"\0"):
            raise UserError(f"{path} goes on after its table ends. Keep each Arrow stream in a file of its own.")


def _flat_integers(lists: pa.Array | pa.ChunkedArray) -> np.ndarray | None:
    """The items of a column of lists of integers. None for any other column, and for one with nulls."""
    item_type = getattr(lists.type, "value_type", pa.null())
    if lists.null_count or not pa.types.is_integer(item_type) or pa.types.is_dictionary(lists.type):
        return None
    items = pc.list_flatten(lists)
    return None if items.null_count else items.to_numpy()


def _list_lengths(lists: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return pc.list_value_length(lists).to_numpy()


def _parse(batch: Batch, table: Table, first_number: int, reading: Reading) -> Rows:
    rows = Rows(reading, unit="row", table_columns=table.columns)
    columns = reading.finder.find(batch.schema.names)
    assert columns is not None  # `needed_columns` has checked the names.
    if reading.kind == IDS:
        ids = id_table(batch, columns.names)
        if ids is not None:
            rows.set_id_table(range(first_number, first_number + len(batch)), ids)
            return rows

    try:
        all_rows = batch.to_pylist()
    except UnicodeDecodeError:
        all_rows = None  # The rows are then converted one by one, to find the bad ones.
    types = {field.name: field.type for field in batch.schema}
    media = {name for column, name in columns.names.items() if column in MEDIA}
    for index in range(len(batch)):
        number = first_number + index
        try:
            row = all_rows[index] if all_rows else batch.slice(index, 1).to_pylist()[0]
            rows.add(number, _as_read_from_json(row, types, media, reading))
        except UnicodeDecodeError:
            rows.add_bad(number, NOT_UTF8)
        except (ValueError, RecursionError) as error:
            rows.add_bad(number, f"a value of type Json cannot be read: {first_line(error)}.")
    return rows


def _as_read_from_json(row: Row, types: dict[str, pa.DataType], media: set[str], reading: Reading) -> Row:
    # Some writers store text as bytes.
    for name, value in row.items():
        if isinstance(value, bytes) and name not in media:
            row[name] = value.decode()
    if reading.restores_json:
        row = nulls.restore_row(row, types, json_is_parsed=False)
    if reading.kind is None:
        row = nulls.without_null_columns(row)
    return row
