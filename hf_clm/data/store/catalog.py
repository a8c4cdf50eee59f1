"""Which pieces a token store holds. A process reads each part's index once, however many sources share the store."""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hf_clm.data.store.index import Damaged, Index, Piece, index_path, indexed_parts
from hf_clm.data.store.stamp import Stamp

# The pieces that cover one input from its start, in order, as far as the store has them.
Chain = list[Piece]

RULES_FILE = "store.json"  # It is written anew after rows have been replaced, which tells the other processes.
_STORES_REMEMBERED = 16


class ListedPart(NamedTuple):
    """What an index says, without the checksums of the pages, which grow with the tokens."""

    size: int
    checksum: str
    pieces: list[Piece]
    stamps: int  # A hash of the part's and the index's, from before they were read.


class Catalog:
    def __init__(self, folder: Path) -> None:
        self.parts: dict[str, ListedPart] = {}  # By name.
        self.damaged: dict[str, Damaged] = {}
        self._folder = folder
        self._rules_stamp: Stamp | None = None
        self._pieces: defaultdict[str, list[Piece]] = defaultdict(list)  # By their input.

    def chains(self, fingerprints: Sequence[str]) -> list[Chain]:
        """One chain for each fingerprint. Where two parts hold the same rows, the newer one is taken."""
        distinct = set(fingerprints)
        for name in {piece.part for fingerprint in distinct for piece in self._pieces.get(fingerprint, ())}:
            if self._stamps(name) != self.parts[name].stamps:
                self._read(name)
        may_have_newer = Stamp.of(self._folder / RULES_FILE) != self._rules_stamp
        if may_have_newer or not all(is_complete(self._chain(fingerprint)) for fingerprint in distinct):
            self.list_folder()
        chains = {fingerprint: self._chain(fingerprint) for fingerprint in distinct}
        return [chains[fingerprint] for fingerprint in fingerprints]

    def list_folder(self) -> None:
        self._rules_stamp = Stamp.of(self._folder / RULES_FILE)
        names = indexed_parts(self._folder)
        for name in (self.parts.keys() | self.damaged.keys()) - names:
            self._forget(name)
        for name in names - self.parts.keys():
            self._read(name)

    def _read(self, name: str) -> None:
        self._forget(name)
        stamps = self._stamps(name)
        try:
            index = Index.read(self._folder / name)
        except Damaged as damage:
            self.damaged[name] = Damaged(str(damage))  # Its traceback would keep the whole index in memory.
            return
        except OSError:
            return  # It may be another user's, and that we cannot read it does not make it damaged.
        self.parts[name] = ListedPart(index.size, index.checksum, index.pieces, stamps)
        for piece in index.pieces:
            self._pieces[piece.input].append(piece)

    def _forget(self, name: str) -> None:
        self.damaged.pop(name, None)
        if name in self.parts:
            for fingerprint in {piece.input for piece in self.parts.pop(name).pieces}:
                self._pieces[fingerprint] = [piece for piece in self._pieces[fingerprint] if piece.part != name]

    def _stamps(self, name: str) -> int:
        part = self._folder / name
        return hash((Stamp.of(part), Stamp.of(index_path(part))))

    def _chain(self, fingerprint: str) -> Chain:
        """Each piece is taken out as it is used, so that one that ends where it starts cannot be followed for ever."""
        oldest_first = sorted(self._pieces.get(fingerprint, ()), key=lambda piece: piece.part)
        by_start = {json.dumps(piece.start): piece for piece in oldest_first}
        chain: Chain = []
        cursor = None
        while not is_complete(chain):
            piece = by_start.pop(json.dumps(cursor), None)
            if piece is None:
                break
            chain.append(piece)
            cursor = piece.end
        return chain


def catalog_of(folder: Path) -> Catalog:
    return _catalog_at(folder.absolute())


@functools.lru_cache(_STORES_REMEMBERED)
def _catalog_at(folder: Path) -> Catalog:
    return Catalog(folder)


def is_complete(chain: Chain) -> bool:
    return bool(chain) and chain[-1].complete
