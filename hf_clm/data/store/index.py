"""The JSON index beside each part, which says what the part holds. A part without an index counts as absent.

The index holds a checksum of itself and of every page of the part, so no byte of either is taken on trust.
"""

import fnmatch
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np

from hf_clm.data.reading.rows import Cursor
from hf_clm.data.store.part_format import FORMAT_VERSION, PAGE_CHECKSUM_TYPE
from hf_clm.data.store.tally import StoredTally, Tally
from hf_clm.system import disk
from hf_clm.system.types import JsonObject

_KEYS_OF_FIRST_RELEASE = {"format_version", "bytes", "pieces"}  # Its indexes have no checksums.


class Damaged(Exception):
    """A part or its index is not what was written. The message says how."""


class _StoredPiece(TypedDict):
    input: str
    start: Cursor
    end: Cursor
    complete: bool
    first_row: int
    rows: int
    tally: StoredTally


@dataclass(slots=True)
class Piece:
    """Consecutive rows of one part that came from one input. A part's row is an entry of `Documents`."""

    input: str  # The input's fingerprint.
    start: Cursor
    end: Cursor
    complete: bool  # Whether the input ends with this piece.
    first_row: int
    rows: int
    tally: Tally
    part: str = ""  # The part's file name, which is known once the part is written.

    @property
    def end_row(self) -> int:
        return self.first_row + self.rows

    @classmethod
    def from_json(cls, stored: _StoredPiece, part: str) -> "Piece":
        return cls(
            input=stored["input"],
            start=stored["start"],
            end=stored["end"],
            complete=stored["complete"],
            first_row=stored["first_row"],
            rows=stored["rows"],
            tally=Tally.from_json(stored["tally"]),
            part=part,
        )

    def to_json(self) -> _StoredPiece:
        return _StoredPiece(
            input=self.input,
            start=self.start,
            end=self.end,
            complete=self.complete,
            first_row=self.first_row,
            rows=self.rows,
            tally=self.tally.to_json(),
        )


@dataclass
class Index:
    size: int  # The part's bytes.
    pieces: list[Piece]
    page_checksums: np.ndarray | None  # None in an index of the first release.
    checksum: str = ""  # The index's own, if it has been read and has one.

    @classmethod
    def read(cls, part: Path) -> "Index":
        try:
            index = cls._from_json(disk.read_json(index_path(part)), part.name)
            size = part.stat().st_size
        except FileNotFoundError as error:
            raise Damaged("it is missing") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged("its index cannot be read") from error
        if size != index.size:
            raise Damaged(f"it has {size} bytes, and not {index.size}")
        return index

    @classmethod
    def _from_json(cls, stored: JsonObject, part: str) -> "Index":
        if "damaged" in stored:
            raise Damaged(stored["damaged"])
        checksum = ""
        if stored.keys() != _KEYS_OF_FIRST_RELEASE:
            checksum = stored.pop("checksum")
            if checksum != disk.digest_of(stored):
                raise Damaged("its index has changed")
        page_checksums = None
        if "pages" in stored:
            page_checksums = np.frombuffer(bytes.fromhex(stored["pages"]), PAGE_CHECKSUM_TYPE)
        pieces = [Piece.from_json(piece, part) for piece in stored["pieces"]]
        return cls(size=stored["bytes"], pieces=pieces, page_checksums=page_checksums, checksum=checksum)

    def write(self, part: Path) -> None:
        assert self.page_checksums is not None
        stored: JsonObject = {
            "format_version": FORMAT_VERSION,
            "bytes": self.size,
            "pieces": [piece.to_json() for piece in self.pieces],
            "pages": self.page_checksums.tobytes().hex(),
        }
        stored["checksum"] = disk.digest_of(stored)
        disk.write_json(index_path(part), stored, indent=None)


def indexed_parts(folder: Path) -> set[str]:
    """The names of the parts that have an index. Sorting them puts the oldest first."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return set()
    return {name.removesuffix(".json") + ".arrow" for name in fnmatch.filter(names, "part-*.json")}


def mark_damaged(part: Path, damage: Damaged) -> None:
    """Tell the next start. The part stays, so that other processes that read it notice the damage too."""
    disk.write_json(index_path(part), {"damaged": str(damage)})


def remove_part(part: Path) -> None:
    """The index goes first, so that a kill leaves no index without its part."""
    index_path(part).unlink(missing_ok=True)
    part.unlink(missing_ok=True)


def index_path(part: Path) -> Path:
    return part.with_suffix(".json")
