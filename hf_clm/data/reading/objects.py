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
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import datasets
import pyarrow as pa
import xxhash
from datasets.fingerprint import Hasher
from torch.utils.data import IterableDataset

from hf_clm.data.reading import nulls
from hf_clm.data.reading.conversation import Completion, Conversation
from hf_clm.data.reading.formats import columnar
from hf_clm.data.reading.row_names import RowNames
from hf_clm.data.reading.rows import CHAT_KINDS, Chunk, Cursor, Reading, Rows, parsed_chunk
from hf_clm.errors import UserError, first_line
from hf_clm.system import console, disk, internals
from hf_clm.system.types import Json, JsonObject, Row

DIGEST_ROWS = 64  # A streamed object is recognised by this many of its first rows.


class Exhausted(UserError):
    """A data set that gave its rows once gives none the second time."""


class _Batch(NamedTuple):
    rows: list[Row]  # as the data set gave them, and so not yet checked
    state_after: JsonObject | None  # the data set's `state_dict`, where it can seek


class ObjectInput:
    """The cursor is [rows read, the data set's state].

    `seeks` says that the data set's `state_dict` loses nothing, which is not so for one with a shuffle buffer.
    """

    size = 0

    def __init__(self, dataset: Any, label: str, seeks: bool = False) -> None:
        self.dataset = dataset  # any object that can be iterated or indexed
        self.label = label
        self.names = RowNames(label)
        self.seeks = seeks
        self._first_rows: list[Row] | None = None
        # Looking ahead begins the first scan and keeps its batches. The real reading then takes over both.
        self._first_scan: Iterator[_Batch] | None = self._scan()
        self._looked_at: list[_Batch] = []
        self._recordings: dict[Reading, Recording] = {}

    def files(self) -> list[Path]:
        return cache_files(self.dataset)

    def needs_restoring(self, reading: Reading) -> bool:
        if not self._is_from_datasets():
            return False
        schema = self._schema()
        if schema is None:
            return reading.kind in CHAT_KINDS
        return columnar.needs_restoring(schema, reading)

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
        rows_read, state = cursor or (0, None)
        types = {field.name: field.type for field in self._schema() or ()}
        drops_null_columns = self._is_from_datasets() and reading.kind is None
        batches = self._look_ahead() if reading.looks_ahead else self._read_from(rows_read, state)
        for batch in batches:
            rows = Rows(reading, unit="row")
            for number, row in enumerate(batch.rows, rows_read + 1):
                if hasattr(row, "keys"):
                    row = dict(row)
                if drops_null_columns:
                    row = nulls.without_null_columns(row)
                elif reading.restores_json:
                    row = nulls.restore_row(row, types, json_is_parsed=True)
                rows.add(number, row)
            rows_read += len(batch.rows)
            yield parsed_chunk(rows, end=[rows_read, batch.state_after])

    def recorded(self, reading: Reading, folder: Path) -> "Recording":
        if reading not in self._recordings:
            self._recordings[reading] = Recording(self, reading, folder)
        return self._recordings[reading]

    def fingerprint(self, known: dict[str, str]) -> str:
        """A digest of the object, which may stay the same when its rows change. New runs go by the `Recording`'s."""
        return object_fingerprint(self.dataset)

    def sampled_digest(self) -> str:
        length = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        first_rows = self._first_rows
        if isinstance(self.dataset, datasets.IterableDataset) and internals.has_format(self.dataset):
            # Stored runs know such a data set by its formatted rows, while we read it without its format.
            first_rows = list(itertools.islice(self.dataset, DIGEST_ROWS))
        return disk.digest_of([self.label, length, first_rows])

    def _is_from_datasets(self) -> bool:
        return isinstance(self.dataset, datasets.Dataset | datasets.IterableDataset)

    def _is_sequence(self) -> bool:
        has_index = hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__")
        return has_index and not isinstance(self.dataset, IterableDataset | datasets.IterableDataset)

    def _schema(self) -> pa.Schema | None:
        """A `Dataset` comes here only with a transform, which its features do not describe."""
        if isinstance(self.dataset, datasets.IterableDataset) and self.dataset.features is not None:
            return self.dataset.features.arrow_schema
        return None

    def _look_ahead(self) -> Iterator[_Batch]:
        """The batches from the start, without using up those that the real reading has yet to get."""
        if self._first_scan is None:
            yield from self._read_from(rows_read=0, state=None)
            return
        yield from self._looked_at
        for batch in self._first_scan:
            self._looked_at.append(batch)
            yield batch

    def _read_from(self, rows_read: int, state: JsonObject | None) -> Iterator[_Batch]:
        batches = self._take_scan_from_start()
        can_seek = self._is_sequence() or (self.seeks and state is not None)
        if rows_read and can_seek:
            yield from self._scan(rows_read, state)
            return
        if rows_read:
            console.note(f"{self.label} is read from its start again, to find its place after {rows_read:,} rows.")
        rows_to_skip = rows_read
        for batch in batches:
            if len(batch.rows) > rows_to_skip:
                yield _Batch(batch.rows[rows_to_skip:], batch.state_after)
            rows_to_skip = max(0, rows_to_skip - len(batch.rows))

    def _take_scan_from_start(self) -> Iterator[_Batch]:
        """The first scan, with the batches that were looked at. Once that is taken, a new scan."""
        if self._first_scan is None:
            return self._scan()
        batches = itertools.chain(self._looked_at, self._first_scan)
        self._looked_at = []
        self._first_scan = None
        return batches

    def _scan(self, rows_read: int = 0, state: JsonObject | None = None) -> Iterator[_Batch]:
        dataset = self.dataset
        if isinstance(dataset, datasets.IterableDataset):
            dataset = dataset.with_format(None)  # This makes a copy, so iterating does not move the user's state.
            if state is not None:
                dataset.load_state_dict(state)
        rows = _rows_by_index(dataset, start=rows_read) if self._is_sequence() else iter(dataset)
        batch = list(itertools.islice(rows, columnar.BATCH_ROWS))
        if rows_read == 0:
            self._compare_with_first_scan(batch[:DIGEST_ROWS])
        while batch:
            yield _Batch(batch, state_after=dataset.state_dict() if self.seeks else None)
            batch = list(itertools.islice(rows, columnar.BATCH_ROWS))

    def _compare_with_first_scan(self, first_rows: list[Row]) -> None:
        if self._first_rows is None:
            self._first_rows = first_rows
        elif self._first_rows and not first_rows:
            raise Exhausted(
                f"{self.label} can be iterated only once, and the run needs more rows than it gave. "
                "Shorten the run, turn streaming off, or pass a data set that starts again."
            )
        elif str(first_rows) != str(self._first_rows):  # Rows may hold arrays, which `!=` cannot compare.
            console.note(
                f"{self.label} begins with other rows each time it is read, "
                "so a resume or a rollback may skip or repeat some."
            )


class Recording:
    """All the rows of an object in a file without a name, so that one scan serves to digest and to tokenize them.

    The cursor is the number of rows read.
    """

    def __init__(self, source: ObjectInput, reading: Reading, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, _close_quietly, self._file)
        self._chunk_ends: list[int] = []  # the number of rows read after each chunk
        digest = xxhash.xxh3_128()
        for chunk in _read_errors_named(source.chunks(reading, cursor=None), source.label):
            pickled = _pickle_rows(chunk.parse(), source.label)
            digest.update(pickled)
            self._file.write(pickled)
            rows_read, _ = chunk.end
            self._chunk_ends.append(rows_read)
        self._file.flush()
        self.digest = digest.hexdigest()

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
        rows_read = cursor or 0
        self._file.seek(0)
        for end in self._chunk_ends:
            # Unpickling is safe, since we wrote the file and nobody else can name it.
            kind, numbers, values, bad = pickle.load(self._file)
            if end > rows_read:
                if reading.makes_chats:
                    values = [_chat_from_tuple(value) for value in values]
                yield parsed_chunk(Rows(reading, unit="row", kind=kind, numbers=numbers, values=values, bad=bad), end)


class RecordedInput:
    """An object for the token store. A rank that is told the `digest` need not read the object itself."""

    def __init__(self, source: ObjectInput, digest: str, folder: Path) -> None:
        self.source = source
        self.digest = digest
        self.folder = folder
        self.label = source.label
        self.names = source.names

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
        return self.source.recorded(reading, self.folder).chunks(reading, cursor)

    def fingerprint(self, known: dict[str, str]) -> str:
        return f"rows-{self.digest}"


def object_fingerprint(dataset: object) -> str:
    try:
        return f"dataset-{Hasher.hash(dataset)}"
    except Exception:  # An object that does not pickle gets a new fingerprint each time, and so is read afresh.
        return f"dataset-{time.time_ns()}"


def cache_files(dataset: object) -> list[Path]:
    if not isinstance(dataset, datasets.Dataset):
        return []
    return [Path(entry["filename"]) for entry in dataset.cache_files]


def _rows_by_index(dataset: Sequence[Row], start: int) -> Iterator[Row]:
    for index in range(start, len(dataset)):
        yield dataset[index]


def _pickle_rows(rows: Rows, label: str) -> memoryview:
    """The digest of these bytes names the rows in the token store, so their types and order must not change."""
    content = io.BytesIO()
    pickler = pickle.Pickler(content, protocol=5)
    pickler.fast = True  # Without the pickler's memo, equal rows give equal bytes.
    values = [_chat_as_tuple(value) for value in rows.values] if rows.reading.makes_chats else rows.values
    try:
        pickler.dump((rows.kind, rows.numbers, values, rows.bad))
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f"{label}: {first_line(error)}. Rows may hold only JSON's types.") from error
    return content.getbuffer()


def _chat_as_tuple(chat: Conversation | Completion) -> tuple[Json, ...]:
    """A pickled class would put its module into the digest. A plain chat has the form of its raw turns."""
    if isinstance(chat, Conversation) and chat.is_plain:
        return chat.turns, chat.tools
    return tuple(chat)


def _chat_from_tuple(fields: tuple[Json, ...]) -> Conversation | Completion:
    if isinstance(fields[0], str):
        return Completion(*fields)
    if len(fields) == len(Conversation._fields):
        return Conversation(*fields)
    turns, tools = fields
    return Conversation(turns, tools, is_plain=True)


def _read_errors_named(chunks: Iterator[Chunk], label: str) -> Iterator[Chunk]:
    """Our caller takes any OSError for a token store that cannot be written, so the object's own are named here."""
    try:
        yield from chunks
    except OSError as error:
        raise UserError(f"{label} cannot be read: {first_line(error)}. Check its source.") from error


def _close_quietly(file: IO[bytes]) -> None:
    """Closing fails on a full disk, which the write before it has already reported."""
    with contextlib.suppress(OSError):
        file.close()
