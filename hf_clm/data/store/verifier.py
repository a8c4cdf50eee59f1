"""Verifying tokens as a run reads them from its parts."""

import bisect
import itertools
import time
from collections.abc import Iterable, Sequence

import numpy as np

from hf_clm.data.store.part import Damaged, Part, mark_damaged
from hf_clm.errors import RunError

_SECONDS_PER_PART = 0.004  # between two looks at the files, so that many parts cost no more than one


class Verifier:
    """A page is verified before its first use, and again if its file has been written to since."""

    def __init__(self, opened: Sequence[Part] = ()) -> None:
        self.parts = sorted(opened, key=lambda part: part.address)
        self.complete = all(part.verified for part in self.parts)  # then reads need no `verify`
        self._addresses = [part.address for part in self.parts]
        self._next_look = 0.0

    def notice_changes(self) -> None:
        """Call it before reading a sample or a batch."""
        if time.monotonic() < self._next_look:
            return
        for part in self.parts:
            try:
                part.notice_changes()
            except Damaged as damage:
                raise _stop(part, damage) from None
        self.complete = self.complete or all(part.verified for part in self.parts)
        self._next_look = time.monotonic() + _SECONDS_PER_PART * len(self.parts)

    def verify(self, slices: Iterable[tuple[np.ndarray, np.ndarray | None]]) -> None:
        """`slices` are ids and labels, as views into the parts."""
        for array in itertools.chain.from_iterable(slices):
            if array is not None and len(array):
                address = array.ctypes.data
                part = self.parts[bisect.bisect_right(self._addresses, address) - 1]
                start = address - part.address
                try:
                    part.verify(start, start + array.nbytes)
                except Damaged as damage:
                    raise _stop(part, damage) from None


def _stop(part: Part, damage: Damaged) -> RunError:
    """The other ranks would time out while this one tokenized, so it is the next start that makes the part again."""
    try:
        mark_damaged(part.path, damage)
        fix = "Run"
    except OSError:
        fix = "Remove it, or set another cache_dir, and run"
    return RunError(
        f"the token store's {part.path} is damaged: {damage}. "
        f"{fix} the same command again: the part is made anew from its source, and the run continues."
    )
