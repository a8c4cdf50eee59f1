"""The token store: a folder of Arrow files that are written once and never changed.

Each part has a JSON index beside it, written after it, that lists the stretches of input files that it holds.
Files are known by their content, so a renamed one is found again and an edited one is not.
"""

import contextlib
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pyarrow as pa

from .. import console, disk
from ..errors import RunError, UserError
from .documents import Documents, Tally
from .encoder import Encoder
from .inputs import Input
from .rows import Chunk, Cursor, Rows, ready

FORMAT_VERSION = 1
_BATCH_TOKENS = 1 << 20
_PART_TOKENS = 1 << 29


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


class TokenStore:
    def __init__(self, cache: Path, encoder: Encoder) -> None:
        self.encoder, self.recipe = encoder, encoder.recipe()
        self.root = cache / f"tokens-v{FORMAT_VERSION}"
        self.folder = self.root / disk.digest_of(self.recipe)

    def load(
        self, inputs: Sequence[Input], overwrite: bool = False, quiet: bool = False
    ) -> tuple[list[Documents], Tally]:
        """The inputs' documents, memory-mapped, after tokenizing whatever the store lacks."""
        try:
            chains = self._prepared(inputs, overwrite, quiet)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise UserError(f"cannot write the token store {self.root}: {error.strerror}. Set cache_dir.") from error
        except OSError as error:
            raise RunError(
                f"cannot write the token store {self.root}: {error}. Free space, or set cache_dir."
            ) from error
        total = Tally()
        spans: list[list[Any]] = []
        for source, chain in zip(inputs, chains, strict=True):
            for piece in chain:
                self.encoder.check(piece.tally, source.label)
                total.add(piece.tally, source.label)
                if spans and spans[-1][0] == piece.part and spans[-1][2] == piece.first_row:
                    spans[-1][2] += piece.rows
                elif piece.rows:
                    spans.append([piece.part, piece.first_row, piece.first_row + piece.rows])
        tables = {part: _read(self.folder / part) for part in {span[0] for span in spans}}
        batches = [batch for part, start, end in spans for batch in tables[part].slice(start, end - start).to_batches()]
        return [_documents(batch) for batch in batches if len(batch)], total

    def _prepared(self, inputs: Sequence[Input], overwrite: bool, quiet: bool) -> list[list[Piece]]:
        name = disk.digest_of([str(Path.cwd()), inputs[0].label])
        prints = self._fingerprints(inputs, self.root / "digests" / f"{name}.json", overwrite)
        chains = self._chains(prints)
        if not overwrite and all(chain and chain[-1].complete for chain in chains):
            return chains
        self.folder.mkdir(parents=True, exist_ok=True)
        job = disk.digest_of(prints)
        with filelock.FileLock(self.folder / f"{job}.lock"):
            disk.write_json(self.folder / "store.json", {"format_version": FORMAT_VERSION, **self.recipe})
            for leftover in self.folder.glob(f"_{job}-*"):
                leftover.unlink()
            old = {piece.part for chain in chains for piece in chain} if overwrite else set()
            chains = [[] for _ in prints] if overwrite else self._chains(prints)
            todo = {
                key: (source, chain[-1].end if chain else None)
                for key, source, chain in reversed(list(zip(prints, inputs, chains, strict=True)))
                if not (chain and chain[-1].complete)
            }
            self._tokenize({key: todo[key] for key in prints if key in todo}, job, quiet)
            for part in old:
                if {piece.input for piece in self._index(self.folder / part)} <= set(prints):
                    (self.folder / part).with_suffix(".json").unlink(missing_ok=True)
                    (self.folder / part).unlink(missing_ok=True)
        return self._chains(prints)

    @staticmethod
    def _fingerprints(inputs: Sequence[Input], memo: Path, overwrite: bool) -> list[str]:
        known: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError):
            known = {} if overwrite else disk.read_json(memo)
        before = dict(known)
        prints = [source.fingerprint(known) for source in inputs]
        if known != before:
            with contextlib.suppress(OSError):  # a read-only store still opens
                memo.parent.mkdir(parents=True, exist_ok=True)
                current = {key.partition("-")[2] for key in prints}
                disk.write_json(memo, {stamp: digest for stamp, digest in known.items() if digest in current}, None)
        return prints

    @staticmethod
    def _index(part: Path) -> list[Piece]:
        """A part that is damaged counts as absent, and its inputs are tokenized again."""
        try:
            index = disk.read_json(part.with_suffix(".json"))
            if part.stat().st_size != index["bytes"]:
                return []
            return [Piece(**{**f, "tally": Tally.from_json(f["tally"])}, part=part.name) for f in index["pieces"]]
        except (OSError, ValueError, KeyError):
            return []

    def _chains(self, prints: list[str]) -> list[list[Piece]]:
        """For each input, the pieces that cover it from its start, as far as they go. Newer parts win."""
        parts = sorted(self.folder.glob("part-*.arrow"))
        pieces = {(piece.input, json.dumps(piece.start)): piece for part in parts for piece in self._index(part)}
        chains: list[list[Piece]] = []
        for key in prints:
            chains.append([])
            piece = pieces.get((key, "null"))
            while piece is not None:
                chains[-1].append(piece)
                piece = None if piece.complete else pieces.get((key, json.dumps(piece.end)))
        return chains

    def _tokenize(self, todo: dict[str, tuple[Input, Cursor]], job: str, quiet: bool) -> None:
        def chunks() -> Iterator[tuple[tuple[str, Cursor, Cursor, bool], str, Chunk]]:
            # One chunk is held back, to know which is an input's last.
            for key, (source, cursor) in todo.items():
                held = None
                for chunk in source.chunks(self.encoder.reading, cursor):
                    if held is not None:
                        yield (key, cursor, held.end, False), source.label, held
                        cursor = held.end
                    held = chunk
                yield (key, cursor, None, True), source.label, held or ready(Rows(self.encoder.reading), None)

        started, writer = time.monotonic(), _PartWriter(self.folder, job)
        try:
            with console.progress("Preparing", None, unit=" tokens", unit_scale=True, disable=quiet or not todo) as bar:
                for (key, start, end, complete), documents, tally in self.encoder.encode_all(chunks()):
                    writer.add(Piece(key, start, end, complete, 0, len(documents.lengths), tally), documents)
                    bar.update(tally.tokens)
                    # A kill loses the open part, so parts stay a small share of the work so far.
                    now = time.monotonic()
                    overdue = now - writer.opened > max(1.0, (now - started) / 20) and (complete or start != end)
                    if overdue or writer.tokens > _PART_TOKENS:
                        writer.close()
                        writer = _PartWriter(self.folder, job)
            writer.close()
        finally:
            writer.discard()


class _PartWriter:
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
        part = self.partial.replace(self.folder / f"part-{time.time_ns()}-{self.partial.name[-8:]}.arrow")
        pieces = [{**vars(piece), "tally": piece.tally.to_json()} for piece in self.pieces]
        for piece in pieces:
            del piece["part"]
        index = {"format_version": FORMAT_VERSION, "bytes": part.stat().st_size, "pieces": pieces}
        disk.write_json(part.with_suffix(".json"), index, None)

    def discard(self) -> None:
        self.stream = None
        self.partial.unlink(missing_ok=True)


def _batch(documents: Documents) -> pa.RecordBatch:
    offsets = np.concatenate([[0], np.cumsum(documents.lengths)]).astype(np.int32)
    labels = pa.nulls(len(documents.lengths), pa.list_(pa.int32()))
    if documents.labels is not None:
        labels = pa.ListArray.from_arrays(offsets, documents.labels)
    ids = pa.ListArray.from_arrays(offsets, documents.ids)
    return pa.record_batch(
        {"input_ids": ids, "labels": labels, "continues": documents.continues, "checksum": documents.checksums}
    )


def _read(part: Path) -> pa.Table:
    with pa.memory_map(str(part)) as file:
        return pa.ipc.open_stream(file).read_all()


def _documents(batch: pa.RecordBatch) -> Documents:
    ids, labels = batch["input_ids"], batch["labels"]
    return Documents(
        ids.flatten().to_numpy(),
        np.diff(ids.offsets.to_numpy()),
        batch["continues"].to_numpy(zero_copy_only=False),
        None if labels.null_count else labels.flatten().to_numpy(),
        batch["checksum"].to_numpy(),
    )
