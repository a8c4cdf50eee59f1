"""Data sets from Python whose rows are known only by reading them: iterables, and sequences that compute their rows.

Such an object says nothing of the source behind it, and may give its rows only once. So the rows that are looked at
before the real reading are kept for it, and the token store knows the object by its rows.
"""

import contextlib
import io
import itertools
import pickle
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import xxhash
from datasets.fingerprint import Hasher
from torch.utils.data import IterableDataset

from hf_clm.data.reading import nulls
from hf_clm.data.reading.formats import columnar
from hf_clm.data.reading.row_size import out_of_memory_named
from hf_clm.data.reading.rows import MESSAGES, Chunk, Cursor, Reading, Rows, ready
from hf_clm.errors import UserError, first_line
from hf_clm.system import console, disk, internals

_Batch = tuple[list[Any], Any]  # records, and the data set's state after them
_GLANCE = 64  # rows


class Exhausted(UserError):
    """A data set that gave its rows once gives none the second time."""


class ObjectInput:
    """`seeks` says that the data set's `state_dict` loses nothing, which is not so for one with a shuffle buffer."""

    size = 0

    def __init__(self, dataset: Any, label: str, seeks: bool = False) -> None:
        self.dataset, self.label, self.seeks = dataset, label, seeks
        self._first: list[Any] | None = None  # the first few records
        self._kept: list[_Batch] = []  # looked at, and not yet read
        self._rest: Iterator[_Batch] | None = self._batches(0, None)  # of the first reading, until that begins
        self._recordings: dict[Reading, Recording] = {}

    def files(self) -> list[Path]:
        return cache_files(self.dataset)

    def needs_restoring(self, reading: Reading) -> bool:
        if not isinstance(self.dataset, datasets.Dataset | datasets.IterableDataset):
            return False
        if (schema := self._schema()) is None:
            return reading.kind == MESSAGES
        return columnar.needs_restoring(schema, reading)

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
        count, state = cursor or (0, None)
        types = {field.name: field.type for field in self._schema() or ()}
        from_table = isinstance(self.dataset, datasets.Dataset | datasets.IterableDataset)
        for records, after in self._look() if reading.looks_ahead else self._read(count, state):
            rows = Rows(reading, unit="row")
            for number, record in enumerate(records, count + 1):
                record = dict(record) if hasattr(record, "keys") else record
                if from_table and reading.kind is None:
                    record = nulls.without_null_columns(record)
                elif reading.restores_json:
                    record = {name: nulls.restored(value, types.get(name), True) for name, value in record.items()}
                rows.add(number, record)
            count += len(records)
            yield ready(rows, [count, after])

    def _schema(self) -> Any:
        """A `Dataset` comes here only with a transform, which its features do not describe."""
        is_typed = isinstance(self.dataset, datasets.IterableDataset) and self.dataset.features is not None
        return self.dataset.features.arrow_schema if is_typed else None

    def _look(self) -> Iterator[_Batch]:
        if self._rest is None:
            yield from self._read(0, None)
            return
        yield from self._kept
        for batch in self._rest:
            self._kept.append(batch)
            yield batch

    def _read(self, count: int, state: Any) -> Iterator[_Batch]:
        can_seek = self._is_sequence() or (self.seeks and state is not None)
        kept, rest, self._kept, self._rest = self._kept, self._rest, [], None
        if count and can_seek:
            yield from self._batches(count, state)
            return
        if count:
            console.note(f"{self.label} is read from its start again, to find its place after {count:,} rows.")
        for records, after in self._batches(0, None) if rest is None else itertools.chain(kept, rest):
            if len(records) > count:
                yield records[count:], after
            count = max(0, count - len(records))

    def _is_sequence(self) -> bool:
        has_index = hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__")
        return has_index and not isinstance(self.dataset, IterableDataset | datasets.IterableDataset)

    def _batches(self, count: int, state: Any) -> Iterator[_Batch]:
        dataset = self.dataset
        if isinstance(dataset, datasets.IterableDataset):
            dataset = dataset.with_format(None)  # a copy, since iterating moves its state
            if state is not None:
                dataset.load_state_dict(state)
        records = (dataset[at] for at in range(count, len(dataset))) if self._is_sequence() else iter(dataset)
        batch = list(itertools.islice(records, columnar.BATCH_ROWS))
        if not count:
            self._compare_start(batch[:_GLANCE])
        while batch:
            yield batch, dataset.state_dict() if self.seeks else None
            batch = list(itertools.islice(records, columnar.BATCH_ROWS))

    def _compare_start(self, first: list[Any]) -> None:
        if self._first is None:
            self._first = first
        elif self._first and not first:
            raise Exhausted(
                f"{self.label} can be iterated only once, and the run needs more rows than it gave. "
                "Shorten the run, turn streaming off, or pass a data set that starts again."
            )
        elif str(first) != str(self._first):
            console.note(
                f"{self.label} begins with other rows each time it is read, "
                "so a resume or a rollback may skip or repeat some."
            )

    def recorded(self, reading: Reading, folder: Path) -> "Recording":
        if reading not in self._recordings:
            self._recordings[reading] = Recording(self, reading, folder)
        return self._recordings[reading]

    def fingerprint(self, known: dict[str, str]) -> str:
        """Of the object, which may outlast its source. New runs go by that of the `Recording`."""
        return object_fingerprint(self.dataset)

    def glance(self) -> str:
        size = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        first = self._first
        if isinstance(self.dataset, datasets.IterableDataset) and internals.has_format(self.dataset):
            first = list(itertools.islice(self.dataset, _GLANCE))  # stored runs know it by its formatted rows
        return disk.digest_of([self.label, size, first])


class Recording:
    """All the rows of an object, in a file without a name, so that one reading serves to know and to tokenize them."""

    def __init__(self, source: ObjectInput, reading: Reading, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, _close, self._file)
        self._ends: list[int] = []  # the row count after each chunk
        digest = xxhash.xxh3_128()
        for chunk in _as_users_error(source.chunks(reading, None), source.label):
            with out_of_memory_named(source.label):
                rows = chunk.parse()
            content = io.BytesIO()
            pickler = pickle.Pickler(content, protocol=5)
            pickler.fast = True  # without its memo, equal rows give equal bytes
            try:
                pickler.dump((rows.kind, rows.numbers, rows.values, rows.bad))
            except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
                raise UserError(f"{source.label}: {first_line(error)}. Rows may hold only JSON's types.") from error
            digest.update(content.getbuffer())
            self._file.write(content.getbuffer())
            self._ends.append(chunk.end[0])
        self._file.flush()
        self.digest = digest.hexdigest()

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
        self._file.seek(0)
        for end in self._ends:
            kind, numbers, values, bad = pickle.load(self._file)  # written above, in a file that nobody else can name
            if end > (cursor or 0):
                yield ready(Rows(reading, unit="row", kind=kind, numbers=numbers, values=values, bad=bad), end)


class RecordedInput:
    """An object for the token store. A process that is told the `digest` need not read the object itself."""

    def __init__(self, source: ObjectInput, digest: str, folder: Path) -> None:
        self.source, self.digest, self.folder = source, digest, folder
        self.label = source.label

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
        return self.source.recorded(reading, self.folder).chunks(reading, cursor)

    def fingerprint(self, known: dict[str, str]) -> str:
        return f"rows-{self.digest}"


def _as_users_error(chunks: Iterator[Chunk], label: str) -> Iterator[Chunk]:
    """Or a source that fails would pass for a token store that cannot be written."""
    try:
        yield from chunks
    except OSError as error:
        raise UserError(f"{label} cannot be read: {first_line(error)}. Check its source.") from error


def _close(file: Any) -> None:
    with contextlib.suppress(OSError):  # a full disk has been reported
        file.close()


def object_fingerprint(dataset: Any) -> str:
    try:
        return f"dataset-{Hasher.hash(dataset)}"
    except Exception:  # an object that does not pickle is read afresh each time
        return f"dataset-{time.time_ns()}"


def cache_files(dataset: Any) -> list[Path]:
    is_table = isinstance(dataset, datasets.Dataset)
    return [Path(entry["filename"]) for entry in dataset.cache_files] if is_table else []
