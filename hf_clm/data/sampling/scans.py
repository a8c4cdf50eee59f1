"""A source's samples without end: scan after scan, each in a new order."""

import dataclasses
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from hf_clm.data.sampling import bijection
from hf_clm.data.store.array_builder import chunks
from hf_clm.system.types import Json


class Indices(Protocol):
    """An array of samples' indices, or what computes one."""

    def __len__(self) -> int: ...

    def __getitem__(self, places: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Shuffle:
    """How a source's scans are ordered. Stored runs depend on each way."""

    seed: int | None  # None keeps the data's order.
    source: int | None  # A number, so that a mixture's sources differ. None for Trainer's shuffle.
    is_computed: bool = False

    @property
    def draws_whole_scans(self) -> bool:
        """If so there is only `draw`, and otherwise only `at`."""
        return self.seed is not None and not self.is_computed

    def at(self, places: np.ndarray, size: int, scans: np.ndarray | int) -> np.ndarray:
        if self.seed is None:
            return places
        return bijection.shuffled(places, size, key=f"seed {self.seed}, source {self.source}", scans=scans)

    def draw(self, order: np.ndarray, scan: int) -> None:
        """Fill `order`, which has a place for each sample. The result does not depend on its type."""
        if self.seed is not None and self.source is None:
            generator = torch.Generator().manual_seed(self.seed + scan)
            torch.randperm(len(order), generator=generator, out=torch.from_numpy(order))
            return
        for start, end in chunks(len(order)):
            order[start:end] = np.arange(start, end)
        if self.seed is not None and self.source is not None:
            # NumPy promises never to change the draws of RandomState, which it does not promise for Generator.
            np.random.RandomState([self.seed, scan, self.source]).shuffle(order)


@dataclass(frozen=True)
class Scans:
    size: int  # The source's samples.
    shuffle: Shuffle
    first_scan: int = 0
    rest: Indices | None = None  # What a trunk has left of the first scan.
    rest_key: Json = None  # All that decides `rest`.

    @property
    def key(self) -> Json:
        return [self.size, dataclasses.asdict(self.shuffle), self.first_scan, self.rest_key]

    @property
    def left_in_scan(self) -> int:
        return self.size if self.rest is None else len(self.rest)

    def scan_after(self, count: int) -> tuple[int, int]:
        """The scan that the next sample is of, and how many have been drawn from that."""
        if count < self.left_in_scan:
            return self.first_scan, count
        whole_scans, drawn = divmod(count - self.left_in_scan, self.size)
        return self.first_scan + 1 + whole_scans, drawn

    def computed(self, start: int, end: int) -> np.ndarray:
        """The samples from the `start`th to the `end`th, unless the shuffle draws whole scans."""
        drawn = [np.zeros(0, np.int64)]
        if self.rest is not None and start < len(self.rest):
            drawn.append(self.rest[np.arange(start, min(end, len(self.rest)))])
            start = len(self.rest)
        if start < end:
            scans, places = np.divmod(np.arange(start, end) - self.left_in_scan, self.size)
            drawn.append(self.shuffle.at(places, self.size, scans=self.first_scan + 1 + scans))
        return np.concatenate(drawn)

    def fill(self, samples: np.ndarray, start: int, *, scratch: np.ndarray) -> None:
        """Fill `samples` with those from the `start`th on. `scratch` has room for a scan."""
        filled = 0
        while filled < len(samples):
            scan, drawn = self.scan_after(start + filled)
            order: Indices = scratch[: self.size]
            if self.rest is not None and scan == self.first_scan:
                order = self.rest
            else:
                self.shuffle.draw(scratch[: self.size], scan)
            for first, end in chunks(min(len(order) - drawn, len(samples) - filled)):
                samples[filled : filled + end - first] = order[np.arange(drawn + first, drawn + end)]
                filled += end - first
