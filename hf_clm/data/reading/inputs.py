"""The things that rows come from: files, and data sets from `datasets` or from Python."""

import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import datasets
import xxhash

from hf_clm.data.reading.formats import READERS, columnar, format_of
from hf_clm.data.reading.objects import DIGEST_ROWS, ObjectInput, cache_files, object_fingerprint
from hf_clm.data.reading.opening import read_errors_named
from hf_clm.data.reading.row_names import RowNames
from hf_clm.data.reading.rows import Chunk, Cursor, Reading
from hf_clm.system import disk, urls
from hf_clm.system.urls import DataPath, RemotePath

_FILE_TIME_TICK_SECONDS = 0.05
_SAMPLED_DIGEST_BYTES = 16 << 20


class StoredInput(Protocol):
    """What the token store asks of an input."""

    label: str
    names: RowNames

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
        """The rows after `cursor`."""

    def fingerprint(self, known: dict[str, str]) -> str:
        """A digest of the content. `known` remembers digests from one run to the next."""


class Input(StoredInput, Protocol):
    size: int  # in bytes, or 0 if unknown

    def files(self) -> list[Path]:
        """The local files that it reads, as far as they are known."""

    def needs_restoring(self, reading: Reading) -> bool:
        """Whether a columnar format may have changed its rows."""

    def sampled_digest(self) -> str:
        """A digest that reads little, for data that is streamed."""


class FileInput:
    def __init__(self, path: DataPath) -> None:
        self.path = path
        self.label = str(path)
        self.format = format_of(path)
        self.names = RowNames(self.label, is_file=True, is_plain_text=self.format == "text")
        with read_errors_named(path):
            self.size = urls.size_of(path)

    def files(self) -> list[Path]:
        return [self.path] if isinstance(self.path, Path) else []

    def needs_restoring(self, reading: Reading) -> bool:
        if self.format not in ("parquet", "arrow"):
            return False
        return columnar.needs_restoring(columnar.schema_of(self.path, self.format), reading)

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
        read = READERS[self.format]
        return read(self.path, reading, cursor)

    def fetch_ahead(self) -> None:
        """A hint that the file is about to be read from its start."""
        if isinstance(self.path, RemotePath):
            self.path.fetch_start()

    def stamp(self) -> str:
        """The key under which `fingerprint` remembers the file's digest."""
        with read_errors_named(self.path):
            return urls.stamp_of(self.path)

    def fingerprint(self, known: dict[str, str]) -> str:
        stamp = self.stamp()
        if isinstance(self.path, RemotePath):  # Its server's version stands for the content, which is not downloaded.
            return f"{self.format}-{xxhash.xxh3_128_hexdigest(stamp.encode())}"
        with read_errors_named(self.path):
            # File times tick coarsely, so a file written just now may change again under the same stamp.
            is_stamp_reliable = time.time() - self.path.stat().st_ctime > _FILE_TIME_TICK_SECONDS
            digest = known.get(stamp) or disk.file_digest(self.path)
        if is_stamp_reliable:
            known[stamp] = digest
        return f"{self.format}-{digest}"

    def sampled_digest(self) -> str:
        if isinstance(self.path, RemotePath):
            return disk.digest_of([self.size, self.path.file.checksum])
        with read_errors_named(self.path):
            return disk.sampled_digest(self.path, _SAMPLED_DIGEST_BYTES)


class DatasetInput:
    """A `datasets.Dataset`, or a list of rows. Either holds its rows, so a digest of the object stands for them."""

    size = 0

    def __init__(self, dataset: datasets.Dataset | Sequence[object], label: str) -> None:
        self.dataset = dataset
        self.label = label
        self.names = RowNames(label)

    def files(self) -> list[Path]:
        return cache_files(self.dataset)

    def needs_restoring(self, reading: Reading) -> bool:
        if not isinstance(self.dataset, datasets.Dataset):
            return False
        return columnar.needs_restoring(self.dataset.data.schema, reading)

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
        if not isinstance(self.dataset, datasets.Dataset):
            return ObjectInput(self.dataset, self.label).chunks(reading, cursor)
        table = columnar.Table(self.label, self.dataset.column_names)
        columns = columnar.needed_columns(table, reading)
        as_tables = self.dataset.with_format("arrow", columns=columns)
        rows_read = cursor or 0
        starts = range(rows_read, len(as_tables), columnar.BATCH_ROWS)
        batches = (as_tables[start : start + columnar.BATCH_ROWS].select(columns) for start in starts)
        return columnar.chunks(batches, table=table, rows_before=rows_read, reading=reading, cursor=cursor)

    def fingerprint(self, known: dict[str, str]) -> str:
        return object_fingerprint(self.dataset)

    def sampled_digest(self) -> str:
        first_rows = list(itertools.islice(self.dataset, DIGEST_ROWS))
        return disk.digest_of([self.label, len(self.dataset), first_rows])


def object_input(dataset: object, label: str, seeks: bool = False) -> Input:
    """The input for a data set object. `ObjectInput` explains `seeks`."""
    if isinstance(dataset, Iterator):
        dataset = list(dataset)
    # A Dataset with a transform, or a subclass of list, may compute other rows than it holds.
    if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":
        return DatasetInput(dataset, label)
    if type(dataset) is list or type(dataset) is tuple:
        return DatasetInput(dataset, label)
    return ObjectInput(dataset, label, seeks=seeks and isinstance(dataset, datasets.IterableDataset))
