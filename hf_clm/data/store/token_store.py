"""The token store: a folder of Arrow files, its parts, that are written once and never changed.

Each part has a JSON index beside it, written after it, that lists the pieces of inputs that it holds.
A damaged part is removed, and its rows are tokenized again.
Files are known by their content, so a renamed one is found again and an edited one is not.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from hf_clm.data.reading.inputs import StoredInput
from hf_clm.data.reading.remembered import NotStored, RememberedInput
from hf_clm.data.store import former_chats, recount, usage
from hf_clm.data.store.arrays import Arrays
from hf_clm.data.store.catalog import RULES_FILE, Chain, catalog_of, is_complete
from hf_clm.data.store.document_index import ArrayIndex
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.filling import Missing, fill
from hf_clm.data.store.fingerprints import fingerprints_of
from hf_clm.data.store.index import Damaged, remove_part
from hf_clm.data.store.location import writing_to
from hf_clm.data.store.part_format import FORMAT_VERSION, pages_in
from hf_clm.data.store.part_writer import remove_unfinished_parts
from hf_clm.data.store.row_places import RowPlaces
from hf_clm.data.store.stored_places import PieceTokens
from hf_clm.data.store.stored_tokens import DamagedParts, RowRange, StoredTokens, part_names, write_layout
from hf_clm.data.store.tally import Tally
from hf_clm.errors import RunError, UserError
from hf_clm.system import console, disk

_MOST_REPAIRS = 3
# Parts beyond so many bytes are verified as they are read, so that the start does not wait for the disk.
_BYTES_VERIFIED_WHEN_OPENED = 1 << 30


@dataclass
class StoredDocuments:
    """What a `Corpus` is made of."""

    reader: StoredTokens
    index: ArrayIndex
    places: RowPlaces
    arrays: Arrays


class TokenStore:
    def __init__(self, cache: Path, encoder: Encoder, as_first_chat_rules: bool = False) -> None:
        self.encoder = encoder
        self.token_rules = encoder.token_rules(as_first_chat_rules)
        self.cache = cache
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
        usage.hold(self.cache, self.folder)
        return _all_complete(self._chains(self._fingerprints(inputs, use_memo=True)))

    def load(
        self, inputs: Sequence[StoredInput], overwrite: bool = False, quiet: bool = False, used_for: str = ""
    ) -> tuple[StoredDocuments, Tally]:
        """The inputs' documents, memory-mapped, after tokenizing whatever the store lacks or has damaged.

        `used_for` names the inputs in the listing of the cache.
        """
        used_for = used_for or inputs[0].label
        usage.hold(self.cache, self.folder, used_for)
        # Removing a damaged part may bring an older one with the same rows to light, which may be damaged too.
        for repairs in range(_MOST_REPAIRS + 1):
            with writing_to(self.root):
                chains = self._complete_chains(inputs, overwrite=overwrite and not repairs, quiet=quiet)
            try:
                documents = self._open(inputs, chains, used_for)
            except DamagedParts as found:
                damaged = found.damaged
                if repairs < _MOST_REPAIRS:
                    _remove_damaged(damaged)
            else:
                return documents, self._checked_tally(inputs, chains)
        path, damage = next(iter(damaged.items()))
        raise RunError(f"the token store's {path} is damaged as soon as it is written: {damage}. Set cache_dir.")

    def _open(self, inputs: Sequence[StoredInput], chains: list[Chain], used_for: str) -> StoredDocuments:
        ranges = _row_ranges(chains)
        listed = catalog_of(self.folder).parts
        content = [(rows.part, listed[rows.part].checksum, rows.first_row, rows.end_row) for rows in ranges]
        names = part_names(ranges)
        items = sum(rows.end_row - rows.first_row for rows in ranges) + pages_in(sum(listed[n].size for n in names))
        # The corpus's digest is among what is built here, so these arrays go by the rows that they are made of.
        arrays = Arrays(self.cache, disk.digest_of(content), used_for=used_for)
        layout = arrays.get("layout", lambda builder: write_layout(builder, self.folder, ranges), items=items)
        reader = StoredTokens([self.folder / name for name in names], layout)
        reader.verify_first_parts(_BYTES_VERIFIED_WHEN_OPENED)
        index = ArrayIndex.of(layout)
        return StoredDocuments(reader, index, self._row_places(inputs, chains), arrays.child(index.digest))

    def _row_places(self, inputs: Sequence[StoredInput], chains: list[Chain]) -> RowPlaces:
        tokens = []
        remembered = []
        for item, chain in zip(inputs, chains, strict=True):
            remembered.append(RememberedInput(item.names, digest=chain[0].input, store=self.folder))
            tokens += [PieceTokens(item.names, self.folder, piece) for piece in chain]
        return RowPlaces(tokens, inputs=remembered)

    def _checked_tally(self, inputs: Sequence[StoredInput], chains: list[Chain]) -> Tally:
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

    def _complete_chains(self, inputs: Sequence[StoredInput], overwrite: bool, quiet: bool) -> list[Chain]:
        """For each input, a chain that reaches its end. What the store lacks for that is tokenized."""
        fingerprints = self._fingerprints(inputs, use_memo=not overwrite)
        chains = self._chains(fingerprints)
        if not overwrite and _all_complete(chains):
            return chains
        if isinstance(inputs[0], RememberedInput):
            raise NotStored
        catalog = catalog_of(self.folder)
        _remove_damaged({self.folder / name: damage for name, damage in catalog.damaged.items()})
        self.folder.mkdir(parents=True, exist_ok=True)
        job = disk.digest_of(fingerprints)
        with filelock.FileLock(self.folder / f"{job}.lock"):
            self._write_rules()
            remove_unfinished_parts(self.folder, job)
            # Another process may have done the work while this one waited for the lock, so we look again.
            reused: list[Chain] = [[] for _ in inputs] if overwrite else self._chains(fingerprints)
            missing = _missing(inputs, fingerprints, reused)
            fill(self.folder, missing, encoder=self.encoder, job=job, quiet=quiet)
            if overwrite:
                self._remove_replaced_parts(chains, set(fingerprints))
                self._write_rules()
        catalog.list_folder()
        chains = self._chains(fingerprints)
        if not _all_complete(chains):
            raise RunError(f"the token store {self.folder} lost a part as it was written. Run the same command again.")
        return chains

    def _write_rules(self) -> None:
        disk.write_json(self.folder / RULES_FILE, {"format_version": FORMAT_VERSION, **self.token_rules})

    def _remove_replaced_parts(self, old_chains: list[Chain], rewritten: set[str]) -> None:
        """An old part stays if it also holds an input that is not among the `rewritten` ones."""
        old_parts = {piece.part for piece in itertools.chain.from_iterable(old_chains)}
        for name, listed in catalog_of(self.folder).parts.items():
            if name in old_parts and all(piece.input in rewritten for piece in listed.pieces):
                remove_part(self.folder / name)

    def _fingerprints(self, inputs: Sequence[StoredInput], use_memo: bool) -> list[str]:
        return fingerprints_of(inputs, self.root / "digests", use_memo=use_memo)

    def _chains(self, fingerprints: list[str]) -> list[Chain]:
        return catalog_of(self.folder).chains(fingerprints)


def _all_complete(chains: list[Chain]) -> bool:
    return all(is_complete(chain) for chain in chains)


def _missing(inputs: Sequence[StoredInput], fingerprints: list[str], chains: list[Chain]) -> list[Missing]:
    """Inputs with the same content are tokenized once."""
    missing: dict[str, Missing] = {}
    for item, fingerprint, chain in zip(inputs, fingerprints, chains, strict=True):
        if fingerprint not in missing and not is_complete(chain):
            missing[fingerprint] = Missing(item, fingerprint, start=chain[-1].end if chain else None)
    return list(missing.values())


def _row_ranges(chains: list[Chain]) -> list[RowRange]:
    """Pieces that follow each other in a part are joined, so that many small files give few batches."""
    ranges: list[RowRange] = []
    for piece in itertools.chain.from_iterable(chains):
        if ranges and ranges[-1].part == piece.part and ranges[-1].end_row == piece.first_row:
            ranges[-1].end_row = piece.end_row
        elif piece.rows:
            ranges.append(RowRange(piece.part, piece.first_row, piece.end_row))
    return ranges


def _remove_damaged(damaged: dict[Path, Damaged]) -> None:
    for part, damage in damaged.items():
        problem = f"the token store's {part} is damaged: {damage}."
        try:
            remove_part(part)
        except OSError as error:
            raise UserError(f"{problem} It cannot be replaced: {error.strerror}. Set another cache_dir.") from error
        console.warn(f"{problem} Its rows are tokenized again.")
