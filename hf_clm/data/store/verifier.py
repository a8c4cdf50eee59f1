"""Verifying tokens as a run reads them from its parts."""

import bisect
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hf_clm.data.store.documents import Documents, Tokens
from hf_clm.data.store.in_memory import TokensInMemory
from hf_clm.data.store.index import Damaged, mark_damaged
from hf_clm.data.store.part import Part
from hf_clm.data.store.row_places import RowPlaces
from hf_clm.errors import RunError

# The pause between two looks at the files grows with their number, so that many parts cost no more than one.
_PAUSE_SECONDS_PER_PART = 0.004


class Verifier:
    """A page is verified before its first use, and again if its file has been written to since."""

    def __init__(self, parts: Sequence[Part] = ()) -> None:
        self._parts = sorted(parts, key=lambda part: part.address)
        self._addresses = [part.address for part in self._parts]
        self._next_look = 0.0
        self.complete = self._all_verified()  # Once this is true, readers need not call `verify`.

    def notice_changes(self) -> None:
        """Call it before reading a sample or a batch."""
        if time.monotonic() < self._next_look:
            return
        for part in self._parts:
            try:
                part.notice_changes()
            except Damaged as damage:
                raise _report(part, damage) from None
        if not self.complete:
            self.complete = self._all_verified()
        self._next_look = time.monotonic() + _PAUSE_SECONDS_PER_PART * len(self._parts)

    def verify(self, views: Iterable[Tokens]) -> None:
        """`views` lie in the parts' mapped memory."""
        for ids, labels in views:
            self._verify_array(ids)
            if labels is not None:
                self._verify_array(labels)

    def _verify_array(self, view: np.ndarray) -> None:
        if not len(view):
            return
        # The view's address in memory tells which part it lies in, and where.
        address = view.ctypes.data
        part = self._parts[bisect.bisect_right(self._addresses, address) - 1]
        start = address - part.address
        try:
            part.verify(start, start + view.nbytes)
        except Damaged as damage:
            raise _report(part, damage) from None

    def _all_verified(self) -> bool:
        return all(part.verified for part in self._parts)


@dataclass
class StoredDocuments:
    """Documents in mapped memory, with what verifies them as they are read."""

    batches: list[Documents]
    verifier: Verifier = field(default_factory=Verifier)
    places: RowPlaces = field(default_factory=RowPlaces)
    cache: Path | None = None


class VerifiedTokens(TokensInMemory):
    def __init__(self, stored: StoredDocuments) -> None:
        super().__init__([batch.tokens for batch in stored.batches])
        self._verifier = stored.verifier
        self.verified = stored.verifier.complete

    def __reduce__(self) -> tuple[object, ...]:
        self.notice_changes()
        if not self.verified:
            self._verifier.verify(self._segments)
        return TokensInMemory, (self._segments,)

    def views(self, start: int, end: int) -> list[Tokens]:
        views = super().views(start, end)
        if not self.verified:
            self._verifier.verify(views)
        return views

    def notice_changes(self) -> None:
        self._verifier.notice_changes()
        self.verified = self._verifier.complete


def _report(part: Part, damage: Damaged) -> RunError:
    """Mark the part for the next start to make again. The other ranks would time out if this one did so itself."""
    try:
        mark_damaged(part.path, damage)
        fix = "Run the same command again"
    except OSError:
        fix = "Remove it, or set another cache_dir, and run the same command again"
    return RunError(
        f"the token store's {part.path} is damaged: {damage}. "
        f"{fix}: the part is made anew from its source, and the run continues."
    )
