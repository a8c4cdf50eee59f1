"""A set of a source's tokens, such as those that a run has trained on."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Stretches:
    """They are sorted, and no two of them touch."""

    starts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    ends: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def from_text(cls, text: str) -> "Stretches":
        edges = np.cumsum(np.array(text.split(), np.int64))
        return cls(edges[::2], edges[1::2])

    def to_text(self) -> str:
        """The lengths of the gaps and the stretches in turn. In indented JSON, a list would take a line for each."""
        edges = np.stack([self.starts, self.ends], axis=1).ravel()
        return " ".join(map(str, np.diff(edges, prepend=0).tolist()))

    @property
    def end(self) -> int:
        return self.ends.item(-1) if len(self.ends) else 0

    def joined_with(self, starts: np.ndarray, ends: np.ndarray) -> "Stretches":
        """The new ones may come in any order, and overlap."""
        starts = np.sort(np.concatenate([self.starts, starts]), kind="stable")
        ends = np.sort(np.concatenate([self.ends, ends]), kind="stable")
        if not len(starts):
            return self
        # There is a gap wherever as many have ended as have started.
        gaps = np.flatnonzero(starts[1:] > ends[:-1])
        return Stretches(starts[np.append(0, gaps + 1)], ends[np.append(gaps, -1)])

    def without_those_before(self, place: int) -> "Stretches":
        is_kept = self.ends > place
        return Stretches(self.starts[is_kept], self.ends[is_kept])

    def overlaps(self, starts: np.ndarray, ends: np.ndarray) -> bool:
        return bool((self.starts.searchsorted(ends) > self.ends.searchsorted(starts, "right")).any())
