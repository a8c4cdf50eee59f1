"""The things that rows come from: files, and data sets from `datasets` or from Python."""

import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import datasets

from hf_clm.data.reading.formats import READERS, columnar, format_of
from hf_clm.data.reading.objects import ObjectInput, cache_files, object_fingerprint
from hf_clm.data.reading.opening import readable
from hf_clm.data.reading.row_size import out_of_memory_named
from hf_clm.data.reading.rows import Chunk, Cursor, Reading
from hf_clm.errors import UserError
from hf_clm.system import disk


class StoredInput(Protocol):
    """What the token store asks of an input."""

    label: str

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]: ...

    def fingerprint(self, known: dict[str, str]) -> str:
        """A digest of the content. `known` remembers digests from one run to the next."""


class Input(StoredInput, Protocol):
    size: int  # in bytes, or 0 if unknown

    def files(self) -> list[Path]:
        """The local files that it reads, as far as they are known."""

    def needs_restoring(self, reading: Reading) -> bool:
        """Whether a columnar format may have changed its rows."""

    def glance(self) -> str:
        """A digest that reads little, for data that is streamed."""


class FileInput:
    def __init__(self, path: Path) -> None:
        self.path, self.label, self.format = path, str(path), format_of(path)
        with readable(path):
            self.size = path.stat().st_size

    def files(self) -> list[Path]:
        return [self.path]

    def needs_restoring(self, reading: Reading) -> bool:
        is_table = self.format in ("parquet", "arrow")
        return is_table and columnar.needs_restoring(columnar.schema_of(self.path, self.format), reading)

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
        return READERS[self.format](self.path, reading, cursor)

    def fingerprint(self, known: dict[str, str]) -> str:
        with readable(self.path):
            status = self.path.stat()
            stamp = f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
            # File times tick coarsely, so a file written just now may change again under the same stamp.
            settled = time.time() - status.st_ctime > 0.05
            digest = known.get(stamp) or disk.file_digest(self.path)
        if settled:
            known[stamp] = digest
        return f"{self.format}-{digest}"

    def glance(self) -> str:
        with readable(self.path):
            return disk.sampled_digest(self.path, 16 << 20)


class DatasetInput:
    """A `datasets.Dataset`, or a list of rows. Either holds its rows, so a digest of the object stands for them."""

    size = 0

    def __init__(self, dataset: datasets.Dataset | Sequence[Any], label: str) -> None:
        self.dataset, self.label = dataset, label

    def files(self) -> list[Path]:
        return cache_files(self.dataset)

    def needs_restoring(self, reading: Reading) -> bool:
        dataset = self.dataset
        return isinstance(dataset, datasets.Dataset) and columnar.needs_restoring(dataset.data.schema, reading)

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
        dataset = self.dataset
        if not isinstance(dataset, datasets.Dataset):
            return ObjectInput(dataset, self.label).chunks(reading, cursor)
        columns = columnar.needed_columns(self.label, dataset.column_names, reading)
        table, start, step = dataset.with_format("arrow", columns=columns), cursor or 0, columnar.BATCH_ROWS
        batches = (table[at : at + step].select(columns) for at in range(start, len(table), step))
        return columnar.chunks(batches, start, reading, cursor)

    def fingerprint(self, known: dict[str, str]) -> str:
        return object_fingerprint(self.dataset)

    def glance(self) -> str:
        return disk.digest_of([self.label, len(self.dataset), list(itertools.islice(self.dataset, 64))])


def object_input(dataset: Any, label: str, seeks: bool = False) -> Input:
    if isinstance(dataset, Iterator):
        dataset = list(dataset)
    is_table = isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"
    if is_table or type(dataset) in (list, tuple):
        return DatasetInput(dataset, label)
    return ObjectInput(dataset, label, seeks and isinstance(dataset, datasets.IterableDataset))


def settle_kind(inputs: Sequence[Input], reading: Reading) -> Reading:
    """Learn from the first rows whether the source holds text, ids or messages."""
    first_problem = None
    peek = dataclasses.replace(reading, chunk_bytes=1 << 16, looks_ahead=True)
    # Plain text says the least, since it may only be lying beside the data.
    for source in sorted(inputs, key=lambda source: getattr(source, "format", None) == "text"):
        for chunk in source.chunks(peek, None):
            with out_of_memory_named(source.label):
                rows = chunk.parse()
            if rows.kind:
                return dataclasses.replace(reading, kind=rows.kind)
            if rows.bad:
                first_problem = first_problem or f"{source.label}, {rows.unit} {rows.bad[0][0]}: {rows.bad[0][1]}"
                if len(rows.bad) > 10:
                    break
    others = f" and {len(inputs) - 1} more" if len(inputs) > 1 else ""
    raise UserError(
        first_problem or f"{inputs[0].label}{others}: the data set is empty: it has no rows. Check the files."
    )
