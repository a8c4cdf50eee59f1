"""Reading the bytes of a store's parts, each page verified before its first use."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hf_clm.data.store import part_format
from hf_clm.data.store.index import Damaged
from hf_clm.data.store.part import report, verify_page
from hf_clm.data.store.stamp import Stamp
from hf_clm.errors import RunError, first_line
from hf_clm.system.byte_ranges import ByteRanges

# The pause between two looks at the files grows with their number, so that many parts cost no more than one.
_PAUSE_SECONDS_PER_PART = 0.004


class PartFacts(NamedTuple):
    size: int
    first_page: int  # Among the checksums of all the parts' pages.
    pages_in_use: int  # How many hold tokens of the corpus.


@dataclass(slots=True)
class _OpenPart:
    facts: PartFacts
    stamp: Stamp | None
    is_page_verified: bytearray


class Verifier:
    """A part is opened when it is first read. A page is verified again if its file has been written to since.

    Parts are known by their number in `paths`, and `facts` has a row of `PartFacts` for each.
    """

    def __init__(self, paths: Sequence[Path], facts: np.ndarray, page_checksums: np.ndarray) -> None:
        self._paths = paths
        self._facts = facts
        self._page_checksums = page_checksums
        self._files = ByteRanges(paths)
        self._open_parts: dict[int, _OpenPart] = {}
        self._next_look = 0.0
        self.complete = False  # Whether all tokens have been verified.

    def __reduce__(self) -> tuple[object, ...]:
        """A worker that is spawned maps the parts anew, and so verifies what it reads."""
        return Verifier, (self._paths, self._facts, self._page_checksums)

    def read(self, number: int, start: int, end: int) -> np.ndarray:
        try:
            if not self.complete:
                self._verify(number, start, end)
            return self._bytes(number, start, end)
        except Damaged as damage:
            raise report(self._paths[number], damage) from None

    def verify_whole(self, number: int) -> None:
        """It raises `Damaged`, which at the start can still be mended."""
        self._verify(number, 0, self._open(number).facts.size)

    def note_if_complete(self) -> None:
        parts = list(self._open_parts.values())
        self.complete = len(parts) == len(self._paths) and all(
            part.is_page_verified.count(True) >= part.facts.pages_in_use for part in parts
        )

    def notice_changes(self) -> None:
        """Call it before reading a sample or a batch."""
        if time.monotonic() < self._next_look:
            return
        for number, part in list(self._open_parts.items()):
            try:
                self._verify_again_if_changed(number, part)
            except Damaged as damage:
                raise report(self._paths[number], damage) from None
        if not self.complete:
            self.note_if_complete()
        self._next_look = time.monotonic() + _PAUSE_SECONDS_PER_PART * len(self._open_parts)

    def _open(self, number: int) -> _OpenPart:
        facts = PartFacts(*self._facts[number].tolist())
        stamp = Stamp.of(self._paths[number])
        _check_size(stamp, facts.size)
        part = _OpenPart(facts, stamp, is_page_verified=bytearray(part_format.pages_in(facts.size)))
        return self._open_parts.setdefault(number, part)

    def _bytes(self, number: int, start: int, end: int) -> np.ndarray:
        try:
            return self._files.read(number, start, end)
        except FileNotFoundError as error:
            raise Damaged("it is missing") from error
        except OSError as error:
            problem = f"cannot read the token store's {self._paths[number]}: {first_line(error)}"
            raise RunError(f"{problem}. Set another cache_dir, unless that can be put right.") from error

    def _verify(self, number: int, start: int, end: int) -> None:
        part = self._open_parts.get(number) or self._open(number)
        for page in range(start // part_format.PAGE_BYTES, (end - 1) // part_format.PAGE_BYTES + 1):
            if not part.is_page_verified[page]:
                self._verify_page(number, part, page)
                part.is_page_verified[page] = True

    def _verify_page(self, number: int, part: _OpenPart, page: int) -> None:
        start = page * part_format.PAGE_BYTES
        content = self._bytes(number, start, start + part_format.PAGE_BYTES)
        verify_page(page, content.data, self._page_checksums.item(part.facts.first_page + page))

    def _verify_again_if_changed(self, number: int, part: _OpenPart) -> None:
        stamp = Stamp.of(self._paths[number])  # None if the file has been removed, which its mapped memory outlives.
        if stamp == part.stamp:
            return
        _check_size(stamp, part.facts.size)
        for page, is_verified in enumerate(part.is_page_verified):
            if is_verified:
                self._verify_page(number, part, page)
        part.stamp = stamp


def _check_size(stamp: Stamp | None, size: int) -> None:
    """Touching a mapped page that the file has lost would kill the process."""
    if stamp is not None and stamp.size < size:
        raise Damaged(f"it has {stamp.size} bytes, and not {size}")
