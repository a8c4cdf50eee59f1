"""The things that rows come from: files, and data sets from `datasets` or from Python."""

import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from .. import disk
from ..errors import UserError
from .formats import READERS, columnar, format_of
from .opening import readable
from .rows import Chunk, Cursor, Reading, Rows, ready


class Input(Protocol):
    label: str
    size: int  # in bytes, or 0 if unknown

    def files(self) -> list[Path]:
        """The local files that it reads, as far as they are known."""

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]: ...

    def fingerprint(self, known: dict[str, str]) -> str:
        """A digest of the content. `known` remembers digests from one run to the next."""

    def glance(self) -> str:
        """A digest that reads little, for data that is streamed."""


class FileInput:
    def __init__(self, path: Path) -> None:
        self.path, self.label, self.format = path, str(path), format_of(path)
        with readable(path):
            self.size = path.stat().st_size

    def files(self) -> list[Path]:
        return [self.path]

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
    """A `datasets.Dataset` or `IterableDataset`, or any sequence of rows."""

    size = 0

    def __init__(self, dataset: Any, label: str) -> None:
        self.dataset, self.label = dataset, label

    def files(self) -> list[Path]:
        import datasets

        if isinstance(self.dataset, datasets.Dataset):
            return [Path(entry["filename"]) for entry in self.dataset.cache_files]
        return []

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
        import datasets

        dataset = self.dataset
        if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":
            columns = columnar.needed_columns(self.label, dataset.column_names, reading)
            table, start, step = dataset.with_format("arrow", columns=columns), cursor or 0, columnar.BATCH_ROWS
            batches = (table[at : at + step].select(columns) for at in range(start, len(table), step))
            yield from columnar.chunks(batches, start, reading, cursor)
            return
        count, state = cursor or (0, None)
        resumable = isinstance(dataset, datasets.IterableDataset)
        if resumable:
            dataset = dataset.with_format(None)  # a copy, since iterating moves its state
            if state is not None:
                dataset.load_state_dict(state)
            records = iter(dataset)
        elif hasattr(dataset, "__len__"):
            records = (dataset[at] for at in range(count, len(dataset)))
        else:
            records = itertools.islice(dataset, count, None)
        while batch := list(itertools.islice(records, columnar.BATCH_ROWS)):
            rows = Rows(reading, unit="row")
            for number, record in enumerate(batch, count + 1):
                rows.add(number, dict(record) if hasattr(record, "keys") else record)
            count += len(batch)
            yield ready(rows, [count, dataset.state_dict() if resumable else None])

    def fingerprint(self, known: dict[str, str]) -> str:
        from datasets.fingerprint import Hasher

        try:
            return f"dataset-{Hasher.hash(self.dataset)}"
        except Exception:  # an object that does not pickle is read afresh each time
            return f"dataset-{time.time_ns()}"

    def glance(self) -> str:
        size = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        return disk.digest_of([self.label, size, list(itertools.islice(self.dataset, 64))])


def settle_kind(inputs: Sequence[Input], reading: Reading) -> Reading:
    """Learn from the first rows whether the source holds text, ids or messages."""
    first_problem = None
    peek = dataclasses.replace(reading, chunk_bytes=1 << 16)
    # Plain text says the least, since it may only be lying beside the data.
    for source in sorted(inputs, key=lambda source: getattr(source, "format", None) == "text"):
        for chunk in source.chunks(peek, None):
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
