"""The token store: a folder of Arrow files, its parts, that are written once and never changed.

Each part has a JSON index beside it, written after it, that lists the pieces of inputs that it holds.
A damaged part is removed, and its rows are tokenized again.
Files are known by their content, so a renamed one is found again and an edited one is not.
"""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import filelock

from hf_clm.data.reading.inputs import StoredInput
from hf_clm.data.reading.remembered import NotStored, RememberedInput
from hf_clm.data.store import former_chats, recount
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.filling import Missing, fill
from hf_clm.data.store.fingerprints import fingerprints_of
from hf_clm.data.store.index import Damaged, Index, Piece, indexed_parts, remove_part
from hf_clm.data.store.location import writing_to
from hf_clm.data.store.part import Part
from hf_clm.data.store.part_format import FORMAT_VERSION
from hf_clm.data.store.part_writer import remove_unfinished_parts
from hf_clm.data.store.row_places import InputTokens, RowPlaces
from hf_clm.data.store.tally import Tally
from hf_clm.data.store.verifier import StoredDocuments, Verifier
from hf_clm.errors import RunError, UserError
from hf_clm.system import console, disk

_MOST_REPAIRS = 3
# Parts beyond so many bytes are verified as they are read, so that the start does not wait for the disk.
_BYTES_VERIFIED_WHEN_OPENED = 1 << 30

# The pieces that cover one input from its start, in order, as far as the store has them.
_Chain = list[Piece]


class _Indexes(NamedTuple):
    sound: dict[str, Index]  # By the part's name, oldest first.
    damaged: dict[Path, Damaged]


class _OpenedParts(NamedTuple):
    sound: dict[str, Part]  # By name.
    damaged: dict[Path, Damaged]


@dataclass
class _RowRange:
    part: str
    first_row: int
    end_row: int


class TokenStore:
    def __init__(self, cache: Path, encoder: Encoder, as_first_chat_rules: bool = False) -> None:
        self.encoder = encoder
        self.token_rules = encoder.token_rules(as_first_chat_rules)
        self.root = cache / f"tokens-v{FORMAT_VERSION}"
        self.folder = self.root / disk.digest_of(self.token_rules)

    @classmethod
    def for_inputs(cls, cache: Path, encoder: Encoder, inputs: Sequence[StoredInput]) -> "TokenStore":
        store = cls(cache, encoder)
        if isinstance(inputs[0], RememberedInput):
            store.folder = inputs[0].store
            return store
        if not former_chats.may_keep_former_tokens(encoder):
            return store
        with writing_to(store.root):
            fingerprints = store._fingerprints(inputs, use_memo=True)
            are_kept = former_chats.keep_former_tokens(inputs, fingerprints, encoder, folder=store.root / "digests")
        return cls(cache, encoder, as_first_chat_rules=are_kept)

    def has_all(self, inputs: Sequence[StoredInput]) -> bool:
        """Whether there is nothing to tokenize."""
        if not self.folder.is_dir():
            return False
        return _all_complete(self._chains(self._fingerprints(inputs, use_memo=True)))

    def load(
        self, inputs: Sequence[StoredInput], overwrite: bool = False, quiet: bool = False
    ) -> tuple[StoredDocuments, Tally]:
        """The inputs' documents, memory-mapped, after tokenizing whatever the store lacks or has damaged."""
        with writing_to(self.root):
            chains = self._complete_chains(inputs, overwrite=overwrite, quiet=quiet)
            parts = self._open_parts(chains)
            # Removing a damaged part may bring an older one with the same rows to light, which may be damaged too.
            for _ in range(_MOST_REPAIRS):
                if not parts.damaged:
                    break
                _remove_damaged(parts.damaged)
                chains = self._complete_chains(inputs, overwrite=False, quiet=quiet)
                parts = self._open_parts(chains)
        if parts.damaged:
            path, damage = next(iter(parts.damaged.items()))
            raise RunError(f"the token store's {path} is damaged as soon as it is written: {damage}. Set cache_dir.")
        tally = self._checked_tally(inputs, chains)
        batches = []
        for rows in _row_ranges(chains):
            batches += parts.sound[rows.part].documents(rows.first_row, rows.end_row)
        places = self._row_places(inputs, chains, parts.sound)
        return StoredDocuments(batches, Verifier(list(parts.sound.values())), places, self.root.parent), tally

    def _row_places(self, inputs: Sequence[StoredInput], chains: list[_Chain], parts: dict[str, Part]) -> RowPlaces:
        tokens = []
        remembered = []
        for item, chain in zip(inputs, chains, strict=True):
            remembered.append(RememberedInput(item.names, digest=chain[0].input, store=self.folder))
            for piece in chain:
                read = partial(parts[piece.part].documents, piece.first_row, piece.end_row)
                tokens.append(InputTokens(item.names, tokens=piece.tally.tokens, read=read))
        return RowPlaces(tokens, inputs=remembered)

    def _checked_tally(self, inputs: Sequence[StoredInput], chains: list[_Chain]) -> Tally:
        """The tokens may have been stored under other settings, so the encoder checks each piece again."""
        total = Tally()
        for item, chain in zip(inputs, chains, strict=True):
            tallies = [piece.tally for piece in chain]
            memo = self.folder / f"recount-{chain[0].input}.json"
            total.add(recount.uncounted(item, self.encoder.reading, stored=tallies, memo=memo))
            for tally in tallies:
                self.encoder.check(tally, item.label)
                total.add(tally, item.label)
        return total

    def _open_parts(self, chains: list[_Chain]) -> _OpenedParts:
        parts = _OpenedParts(sound={}, damaged={})
        names = {piece.part for piece in itertools.chain.from_iterable(chains)}
        bytes_left_to_verify = _BYTES_VERIFIED_WHEN_OPENED
        for name in sorted(names):
            try:
                part = Part(self.folder / name)
                if part.size <= bytes_left_to_verify:
                    bytes_left_to_verify -= part.size
                    part.verify(0, part.size)
                parts.sound[name] = part
            except Damaged as damage:
                parts.damaged[self.folder / name] = damage
        return parts

    def _complete_chains(self, inputs: Sequence[StoredInput], overwrite: bool, quiet: bool) -> list[_Chain]:
        """For each input, a chain that reaches its end. What the store lacks for that is tokenized."""
        fingerprints = self._fingerprints(inputs, use_memo=not overwrite)
        chains = self._chains(fingerprints)
        if not overwrite and _all_complete(chains):
            return chains
        if isinstance(inputs[0], RememberedInput):
            raise NotStored
        _remove_damaged(self._read_indexes().damaged)
        self.folder.mkdir(parents=True, exist_ok=True)
        job = disk.digest_of(fingerprints)
        with filelock.FileLock(self.folder / f"{job}.lock"):
            disk.write_json(self.folder / "store.json", {"format_version": FORMAT_VERSION, **self.token_rules})
            remove_unfinished_parts(self.folder, job)
            # Another process may have done the work while this one waited for the lock, so we look again.
            reused: list[_Chain] = [[] for _ in inputs] if overwrite else self._chains(fingerprints)
            missing = _missing(inputs, fingerprints, reused)
            fill(self.folder, missing, encoder=self.encoder, job=job, quiet=quiet)
            if overwrite:
                self._remove_replaced_parts(chains, set(fingerprints))
        chains = self._chains(fingerprints)
        if not _all_complete(chains):
            raise RunError(f"the token store {self.folder} lost a part as it was written. Run the same command again.")
        return chains

    def _remove_replaced_parts(self, old_chains: list[_Chain], rewritten: set[str]) -> None:
        """An old part stays if it also holds an input that is not among the `rewritten` ones."""
        old_parts = {piece.part for piece in itertools.chain.from_iterable(old_chains)}
        for name, index in self._read_indexes().sound.items():
            if name in old_parts and all(piece.input in rewritten for piece in index.pieces):
                remove_part(self.folder / name)

    def _fingerprints(self, inputs: Sequence[StoredInput], use_memo: bool) -> list[str]:
        return fingerprints_of(inputs, self.root / "digests", use_memo=use_memo)

    def _read_indexes(self) -> _Indexes:
        indexes = _Indexes(sound={}, damaged={})
        for part in indexed_parts(self.folder):
            try:
                indexes.sound[part.name] = Index.read(part)
            except Damaged as damage:
                indexes.damaged[part] = damage
            except OSError:
                # It may be another user's, and that we cannot read it does not make it damaged.
                continue
        return indexes

    def _chains(self, fingerprints: list[str]) -> list[_Chain]:
        """One chain for each fingerprint. Where two parts hold the same rows, the newer one is taken."""
        pieces_by_start = {}
        for index in self._read_indexes().sound.values():
            for piece in index.pieces:
                pieces_by_start[piece.input, json.dumps(piece.start)] = piece
        chains = {fingerprint: _take_chain(pieces_by_start, fingerprint) for fingerprint in set(fingerprints)}
        return [chains[fingerprint] for fingerprint in fingerprints]


def _take_chain(pieces_by_start: dict[tuple[str, str], Piece], fingerprint: str) -> _Chain:
    """Each piece is taken out as it is used, so that one that ends where it starts cannot be followed for ever."""
    chain: _Chain = []
    cursor = None
    while not _is_complete(chain):
        piece = pieces_by_start.pop((fingerprint, json.dumps(cursor)), None)
        if piece is None:
            break
        chain.append(piece)
        cursor = piece.end
    return chain


def _is_complete(chain: _Chain) -> bool:
    return bool(chain) and chain[-1].complete


def _all_complete(chains: list[_Chain]) -> bool:
    return all(_is_complete(chain) for chain in chains)


def _missing(inputs: Sequence[StoredInput], fingerprints: list[str], chains: list[_Chain]) -> list[Missing]:
    """Inputs with the same content are tokenized once."""
    missing: dict[str, Missing] = {}
    for item, fingerprint, chain in zip(inputs, fingerprints, chains, strict=True):
        if fingerprint not in missing and not _is_complete(chain):
            missing[fingerprint] = Missing(item, fingerprint, start=chain[-1].end if chain else None)
    return list(missing.values())


def _row_ranges(chains: list[_Chain]) -> list[_RowRange]:
    """Pieces that follow each other in a part are joined, so that many small files give few batches."""
    ranges: list[_RowRange] = []
    for piece in itertools.chain.from_iterable(chains):
        if ranges and ranges[-1].part == piece.part and ranges[-1].end_row == piece.first_row:
            ranges[-1].end_row = piece.end_row
        elif piece.rows:
            ranges.append(_RowRange(piece.part, piece.first_row, piece.end_row))
    return ranges


def _remove_damaged(damaged: dict[Path, Damaged]) -> None:
    for part, damage in damaged.items():
        problem = f"the token store's {part} is damaged: {damage}."
        try:
            remove_part(part)
        except OSError as error:
            raise UserError(f"{problem} It cannot be replaced: {error.strerror}. Set another cache_dir.") from error
        console.warn(f"{problem} Its rows are tokenized again.")
