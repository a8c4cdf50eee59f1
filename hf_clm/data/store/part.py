"""One file of a token store, with the JSON index beside it: writing it, and opening it only as far as it is sound.

The index holds a checksum of itself and of every page of the part, so no byte of either is taken on trust.
"""

import contextlib
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from hf_clm.data.reading.rows import Cursor
from hf_clm.data.store.documents import Documents, Tally
from hf_clm.errors import first_line
from hf_clm.system import disk

FORMAT_VERSION = 1
PAGE_BYTES = 1 << 16  # no more than the kernel reads ahead anyway
_BATCH_TOKENS = 1 << 20


class Damaged(Exception):
    """A part or its index is not what was written. The message says how."""


@dataclass
class Piece:
    """Consecutive rows of one part that came from one input."""

    input: str
    start: Cursor
    end: Cursor
    complete: bool
    first_row: int
    rows: int
    tally: Tally
    part: str = ""


@dataclass
class Index:
    size: int
    pieces: list[Piece]
    pages: np.ndarray | None  # a checksum for each; None in a store from before pages had them

    @classmethod
    def read(cls, part: Path) -> "Index":
        try:
            fields = disk.read_json(part.with_suffix(".json"))
            if "damaged" in fields:
                raise Damaged(fields["damaged"])
            is_older = fields.keys() == {"format_version", "bytes", "pieces"}
            if not is_older and fields.pop("checksum") != disk.digest_of(fields):
                raise Damaged("its index has changed")
            pieces = [Piece(**{**f, "tally": Tally.from_json(f["tally"])}, part=part.name) for f in fields["pieces"]]
            pages = np.frombuffer(bytes.fromhex(fields["pages"]), "<u4") if "pages" in fields else None
            size, written = part.stat().st_size, fields["bytes"]
        except FileNotFoundError as error:
            raise Damaged("it is missing") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged("its index cannot be read") from error
        if size != written:
            raise Damaged(f"it has {size} bytes, and not {written}")
        return cls(size, pieces, pages)

    def write(self, part: Path) -> None:
        assert self.pages is not None
        pieces = [{**vars(piece), "tally": piece.tally.to_json()} for piece in self.pieces]
        for piece in pieces:
            del piece["part"]
        fields = {"format_version": FORMAT_VERSION, "bytes": self.size, "pieces": pieces}
        fields["pages"] = self.pages.tobytes().hex()
        disk.write_json(part.with_suffix(".json"), {**fields, "checksum": disk.digest_of(fields)}, None)


def mark_damaged(part: Path, damage: Damaged) -> None:
    """For the next start. The part stays, so that other processes that read it notice the damage too."""
    disk.write_json(part.with_suffix(".json"), {"damaged": str(damage)})


def remove(part: Path) -> None:
    """The index goes first, since a part without one counts as absent."""
    part.with_suffix(".json").unlink(missing_ok=True)
    part.unlink(missing_ok=True)


class Part:
    """A part in mapped memory. Opening it verifies all but its ids and labels, which `verify` does page by page."""

    def __init__(self, path: Path) -> None:
        self.path, self.index = path, Index.read(path)
        try:
            self._stamp: _Stamp | None = _stamp(path)
            with pa.memory_map(str(path)) as file:
                self._buffer = file.read_buffer()
            self.table = pa.ipc.open_stream(self._buffer).read_all()
            self.table.validate()
            if self.index.pages is None:
                self._verify_documents()
                self.index.pages = _page_checksums(self._buffer)
                with contextlib.suppress(OSError):  # a read-only store is verified this way at every start
                    self.index.write(path)
            self._bytes = memoryview(self._buffer)
            self._unverified = bytearray(b"\1" * len(self.index.pages))
            self._verify_all_but_tokens()
        except (OSError, pa.ArrowException, ValueError, LookupError, TypeError, AttributeError) as error:
            raise Damaged(f"it cannot be read: {first_line(error)}") from error

    @property
    def address(self) -> int:
        return self._buffer.address

    @property
    def size(self) -> int:
        return self.index.size

    @property
    def verified(self) -> bool:
        return 1 not in self._unverified

    def documents(self, first_row: int, end_row: int) -> list[Documents]:
        batches = self.table.slice(first_row, end_row - first_row).to_batches()
        return [_documents(batch) for batch in batches if len(batch)]

    def verify(self, start: int, end: int) -> None:
        """The pages that hold these bytes, unless they have been verified."""
        for page in range(start // PAGE_BYTES, -(-end // PAGE_BYTES)):
            if self._unverified[page]:
                self._verify_page(page)
                self._unverified[page] = 0

    def _verify_page(self, page: int) -> None:
        assert self.index.pages is not None
        start, end = page * PAGE_BYTES, min((page + 1) * PAGE_BYTES, self.size)
        if _checksum(self._bytes[start:end]) != self.index.pages[page]:
            raise Damaged(f"its bytes {start:,} to {end - 1:,} do not match their checksum")

    def notice_changes(self) -> None:
        """If the file has been written to, verify again all that may have been read from it."""
        stamp = None  # if the file has lost its name, which the mapping outlives
        with contextlib.suppress(OSError):
            stamp = _stamp(self.path)
        if stamp == self._stamp:
            return
        if stamp and stamp.size < self.size:  # touching the lost pages would kill the process
            raise Damaged(f"it has {stamp.size} bytes, and not {self.size}")
        for page, unverified in enumerate(self._unverified):
            if not unverified:
                self._verify_page(page)
        self._stamp = stamp

    def _verify_all_but_tokens(self) -> None:
        start = 0
        for batch in self.table.to_batches():
            for tokens in (batch["input_ids"].values.buffers()[1], batch["labels"].values.buffers()[1]):
                if tokens is not None and tokens.size:
                    self.verify(start, tokens.address - self.address)
                    start = tokens.address - self.address + tokens.size
        self.verify(start, self.size)

    def _verify_documents(self) -> None:
        """What an older store offers: a checksum for each document, and counts that must agree with them."""
        self.table.validate(full=True)
        row = 0
        for piece in self.index.pieces:
            documents = tokens = 0
            largest = -1
            for stored in self.documents(row, row + piece.rows):
                again = Documents(stored.ids, stored.lengths, stored.continues, stored.labels).with_checksums()
                if not np.array_equal(np.asarray(again.checksums), np.asarray(stored.checksums)):
                    raise Damaged("its tokens do not match their checksums")
                documents, tokens = documents + int((~stored.continues).sum()), tokens + len(stored.ids)
                for values in (stored.ids, stored.labels):
                    if values is not None and len(values):
                        largest = max(largest, int(values.max()))
            tally = piece.tally
            if (row, documents, tokens, largest) != (piece.first_row, tally.documents, tally.tokens, tally.largest_id):
                raise Damaged("its index does not match its tokens")
            row += piece.rows
        if row != len(self.table):
            raise Damaged("its index does not match its tokens")


class PartWriter:
    def __init__(self, folder: Path, job: str) -> None:
        self.opened, self.tokens, self.rows = time.monotonic(), 0, 0
        self.folder, self.partial = folder, folder / f"_{job}-{uuid.uuid4().hex[:8]}"
        self.pieces: list[Piece] = []
        self.pending: list[Documents] = []
        self.written = 0
        self.stream: Any = None

    def add(self, piece: Piece, documents: Documents) -> None:
        last = self.pieces[-1] if self.pieces else None
        if last and last.input == piece.input:
            last.end, last.complete, last.rows = piece.end, piece.complete, last.rows + piece.rows
            last.tally.add(piece.tally)
        else:
            piece.first_row = self.rows
            self.pieces.append(piece)
        self.pending.append(documents)
        self.rows, self.tokens = self.rows + len(documents.lengths), self.tokens + len(documents.ids)
        if self.tokens - self.written >= _BATCH_TOKENS:
            self._flush()

    def _flush(self) -> None:
        batch = _batch(Documents.join(self.pending))
        if self.stream is None:
            self.stream = pa.ipc.new_stream(str(self.partial), batch.schema)
        self.stream.write_batch(batch)
        self.pending, self.written = [], self.tokens

    def close(self) -> None:
        if not self.pieces:
            return
        if self.pending:
            self._flush()
        self.stream.close()
        self.stream = None
        disk.sync(self.partial)
        with open(self.partial, "rb") as file:
            pages = np.array([_checksum(page) for page in iter(lambda: file.read(PAGE_BYTES), b"")], "<u4")
        part = self.partial.replace(self.folder / f"part-{time.time_ns()}-{self.partial.name[-8:]}.arrow")
        try:
            Index(part.stat().st_size, self.pieces, pages).write(part)
        except OSError:  # on a full disk, a part without an index would only take up room
            remove(part)
            raise

    def discard(self) -> None:
        self.stream = None
        self.partial.unlink(missing_ok=True)


class _Stamp(NamedTuple):
    inode: int
    size: int
    written: int
    changed: int


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _checksum(page: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(page) & 0xFFFFFFFF


def _page_checksums(content: pa.Buffer) -> np.ndarray:
    view = memoryview(content)
    return np.array([_checksum(view[at : at + PAGE_BYTES]) for at in range(0, len(view), PAGE_BYTES)], "<u4")


def _batch(documents: Documents) -> pa.RecordBatch:
    offsets = np.concatenate([[0], np.cumsum(documents.lengths)]).astype(np.int32)
    labels = pa.nulls(len(documents.lengths), pa.list_(pa.int32()))
    if documents.labels is not None:
        labels = pa.ListArray.from_arrays(offsets, documents.labels)
    ids = pa.ListArray.from_arrays(offsets, documents.ids)
    return pa.record_batch(
        {"input_ids": ids, "labels": labels, "continues": documents.continues, "checksum": documents.checksums}
    )


def _documents(batch: pa.RecordBatch) -> Documents:
    ids, labels = batch["input_ids"], batch["labels"]
    return Documents(
        ids.flatten().to_numpy(),
        np.diff(ids.offsets.to_numpy()),
        batch["continues"].to_numpy(zero_copy_only=False),
        None if labels.null_count else labels.flatten().to_numpy(),
        batch["checksum"].to_numpy(),
    )
