"""The token store: a folder of Arrow files that are written once and never changed.

Each part has a JSON index beside it, written after it, that lists the stretches of input files that it holds.
A damaged part is removed, and its rows are tokenized again.
Files are known by their content, so a renamed one is found again and an edited one is not.
"""

import contextlib
import errno
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from hf_clm.data.reading.inputs import StoredInput
from hf_clm.data.reading.rows import Chunk, Cursor, Rows, ready
from hf_clm.data.store import part as parts
from hf_clm.data.store import recount
from hf_clm.data.store.documents import Documents, Tally
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.part import FORMAT_VERSION, Damaged, Index, Part, PartWriter, Piece
from hf_clm.data.store.verifier import Verifier
from hf_clm.errors import RunError, UserError
from hf_clm.system import console, disk

_PART_TOKENS = 1 << 29
_REPAIRS = 3
_VERIFIED_WHEN_OPENED = 1 << 30  # bytes; beyond them the start would wait for the disk


class StoredDocuments(list[Documents]):
    """Documents in mapped memory, with what verifies them as they are read."""

    verifier: Verifier


def recipe_of(encoder: Encoder) -> dict[str, Any]:
    """All that decides which tokens an input gives."""
    recipe = encoder.recipe()
    return {**recipe, "nulls": "absent"} if encoder.reading.restores_json else recipe


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Name the cause where the cache cannot be written."""
    try:
        yield
    except OSError as error:
        cause = f"cannot write the token store {folder}: {os.strerror(error.errno) if error.errno else error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise RunError(f"{cause} Free space, or set cache_dir.") from error
        raise UserError(f"{cause} Set cache_dir to a folder that can be written.") from error


class TokenStore:
    def __init__(self, cache: Path, encoder: Encoder) -> None:
        self.encoder, self.recipe = encoder, recipe_of(encoder)
        self.root = cache / f"tokens-v{FORMAT_VERSION}"
        self.folder = self.root / disk.digest_of(self.recipe)

    def load(
        self, inputs: Sequence[StoredInput], overwrite: bool = False, quiet: bool = False
    ) -> tuple[StoredDocuments, Tally]:
        """The inputs' documents, memory-mapped, after tokenizing whatever the store lacks or has damaged."""
        with writing_to(self.root):
            chains = self._prepared(inputs, overwrite, quiet)
            opened, damaged = self._open(chains)
            # Without a damaged part, an older one with the same rows may come to light, and be damaged too.
            for _ in range(_REPAIRS):
                if damaged:
                    self._discard(damaged)
                    chains = self._prepared(inputs, False, quiet)
                    opened, damaged = self._open(chains)
        for part, damage in damaged.items():
            raise RunError(f"the token store's {part} is damaged as soon as it is written: {damage}. Set cache_dir.")
        total = Tally()
        spans: list[list[Any]] = []
        for source, chain in zip(inputs, chains, strict=True):
            memo = self.folder / f"recount-{chain[0].input}.json"
            total.add(recount.uncounted(source, self.encoder.reading, [piece.tally for piece in chain], memo))
            for piece in chain:
                self.encoder.check(piece.tally, source.label)
                total.add(piece.tally, source.label)
                if spans and spans[-1][0] == piece.part and spans[-1][2] == piece.first_row:
                    spans[-1][2] += piece.rows
                elif piece.rows:
                    spans.append([piece.part, piece.first_row, piece.first_row + piece.rows])
        documents = StoredDocuments(batch for name, start, end in spans for batch in opened[name].documents(start, end))
        documents.verifier = Verifier(list(opened.values()))
        return documents, total

    def holds(self, inputs: Sequence[StoredInput]) -> bool:
        """Whether there is nothing to tokenize."""
        return self.folder.is_dir() and all(map(_is_whole, self._chains(self._fingerprints(inputs, False))))

    def _open(self, chains: list[list[Piece]]) -> tuple[dict[str, Part], dict[Path, Damaged]]:
        opened, damaged = {}, {}
        paths = sorted({self.folder / piece.part for chain in chains for piece in chain})
        budget = _VERIFIED_WHEN_OPENED
        for path in paths:
            try:
                opened[path.name] = part = Part(path)
                if part.size <= budget:
                    budget -= part.size
                    part.verify(0, part.size)
            except Damaged as damage:
                damaged[path] = damage
        return opened, damaged

    @staticmethod
    def _discard(damaged: dict[Path, Damaged]) -> None:
        for part, damage in damaged.items():
            problem = f"the token store's {part} is damaged: {damage}."
            try:
                parts.remove(part)
            except OSError as error:
                raise UserError(f"{problem} It cannot be replaced: {error.strerror}. Set another cache_dir.") from error
            console.warn(f"{problem} Its rows are tokenized again.")

    def _prepared(self, inputs: Sequence[StoredInput], overwrite: bool, quiet: bool) -> list[list[Piece]]:
        prints = self._fingerprints(inputs, overwrite)
        chains = self._chains(prints)
        if not overwrite and all(map(_is_whole, chains)):
            return chains
        self._discard(self._indexes()[1])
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
                if not _is_whole(chain)
            }
            self._tokenize({key: todo[key] for key in prints if key in todo}, job, quiet)
            for name, index in self._indexes()[0].items():
                if name in old and {piece.input for piece in index.pieces} <= set(prints):
                    parts.remove(self.folder / name)
        chains = self._chains(prints)
        if not all(map(_is_whole, chains)):
            raise RunError(f"the token store {self.folder} lost a part as it was written. Run the same command again.")
        return chains

    def _fingerprints(self, inputs: Sequence[StoredInput], overwrite: bool) -> list[str]:
        memo = self.root / "digests" / f"{disk.digest_of([str(Path.cwd()), inputs[0].label])}.json"
        known: dict[str, str] = {}
        # A damaged digest is no file's, so at worst its file is tokenized again.
        with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
            entries = {} if overwrite else disk.read_json(memo)
            known = {stamp: digest for stamp, digest in entries.items() if re.fullmatch("[0-9a-f]{32}", digest)}
        before = dict(known)
        prints = [source.fingerprint(known) for source in inputs]
        if known != before:
            with contextlib.suppress(OSError):  # a read-only store still opens
                memo.parent.mkdir(parents=True, exist_ok=True)
                current = {key.partition("-")[2] for key in prints}
                disk.write_json(memo, {stamp: digest for stamp, digest in known.items() if digest in current}, None)
        return prints

    def _indexes(self) -> tuple[dict[str, Index], dict[Path, Damaged]]:
        """The sound ones by their part's name, oldest first, and the others."""
        sound, damaged = {}, {}
        for part in sorted(index.with_suffix(".arrow") for index in self.folder.glob("part-*.json")):
            try:
                sound[part.name] = Index.read(part)
            except Damaged as damage:
                damaged[part] = damage
            except OSError:  # such as another user's, which is not ours to judge
                continue
        return sound, damaged

    def _chains(self, prints: list[str]) -> list[list[Piece]]:
        """For each input, the pieces that cover it from its start, as far as they go. Newer parts win."""
        indexes = self._indexes()[0].values()
        pieces = {(piece.input, json.dumps(piece.start)): piece for index in indexes for piece in index.pieces}
        chains: dict[str, list[Piece]] = {key: [] for key in prints}
        for key, chain in chains.items():
            piece = pieces.pop((key, "null"), None)
            while piece is not None:
                chain.append(piece)
                piece = None if piece.complete else pieces.pop((key, json.dumps(piece.end)), None)
        return [chains[key] for key in prints]

    def _tokenize(self, todo: dict[str, tuple[StoredInput, Cursor]], job: str, quiet: bool) -> None:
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

        started, writer = time.monotonic(), PartWriter(self.folder, job)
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
                        writer = PartWriter(self.folder, job)
            writer.close()
        finally:
            writer.discard()


def _is_whole(chain: list[Piece]) -> bool:
    return bool(chain) and chain[-1].complete
