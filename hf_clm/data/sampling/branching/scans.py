"""A stored source's samples from some position on: the unseen rest of that scan, and then whole scans."""

import dataclasses
import math

import numpy as np

from hf_clm.data.sampling.branching.schema import Leg, ScanPosition
from hf_clm.data.sampling.order import permutation, trainers_permutation
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.pieces import Spans
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.sampling.stretches import Stretches


class Scans:
    def __init__(self, samples: Samples, seed: int | None, position: ScanPosition) -> None:
        self.samples = samples
        self.seed = seed
        self.position = position
        self._rest = self._rest_of_scan() if position["legs"] else None

    @property
    def left_in_scan(self) -> int:
        return len(self.samples if self._rest is None else self._rest)

    def drawn(self, skipped: int, count: int) -> np.ndarray:
        """The `count` samples that follow the first `skipped`."""
        scan, drawn_already = self._scan_after(skipped)
        size_of_first = self.left_in_scan if scan == self.position["scan"] else len(self.samples)
        further_scans = max(0, math.ceil((drawn_already + count - size_of_first) / len(self.samples)))
        orders = [self._order(each) for each in range(scan, scan + 1 + further_scans)]
        return np.concatenate(orders)[drawn_already : drawn_already + count]

    def position_after(self, drawn: int, untrained: list[int]) -> ScanPosition:
        scan, trained = self._scan_after(drawn - len(untrained))
        legs = self.position["legs"] if scan == self.position["scan"] else []
        if trained:
            leg = Leg(
                packing=dataclasses.asdict(self.samples.packing),
                limit=len(self.samples),
                seed=self.seed,
                drawn=trained + len(untrained),
                untrained=untrained,
            )
            legs = [*legs, leg]
        return ScanPosition(scan=scan, shuffle=self.position["shuffle"], legs=legs)

    def _scan_after(self, count: int) -> tuple[int, int]:
        """The scan that the next sample is of, and how many have been drawn from that."""
        if count < self.left_in_scan:
            return self.position["scan"], count
        whole_scans, drawn = divmod(count - self.left_in_scan, len(self.samples))
        return self.position["scan"] + 1 + whole_scans, drawn

    def _order(self, scan: int) -> np.ndarray:
        if scan == self.position["scan"] and self._rest is not None:
            return self._rest
        return self._shuffled(len(self.samples), self.seed, scan)

    def _shuffled(self, size: int, seed: int | None, scan: int) -> np.ndarray:
        shuffle = self.position["shuffle"]
        if shuffle is None:
            return trainers_permutation(size, seed=seed, epoch=scan)
        return permutation(size, seed=seed, epoch=scan, source=shuffle)

    def _rest_of_scan(self) -> np.ndarray:
        """What was seen is told by its tokens, since each leg may have cut them into other samples."""
        scan = self.position["scan"]
        seen = Stretches()
        for leg in self.position["legs"]:
            samples = self._samples_of(leg)
            order = _least_seen(samples, self._shuffled(len(samples), leg["seed"], scan), seen)
            is_trained = np.zeros(len(samples), bool)
            is_trained[order[: leg["drawn"]]] = True
            is_trained[leg["untrained"]] = False
            spans = _spans(samples, np.flatnonzero(is_trained))
            seen = seen.joined_with(spans.starts, spans.ends)
        return _least_seen(self.samples, self._shuffled(len(self.samples), self.seed, scan), seen)

    def _samples_of(self, leg: Leg) -> Samples:
        packing = Packing(**leg["packing"])
        if packing == self.samples.packing and leg["limit"] == len(self.samples):
            return self.samples
        return Samples(self.samples.corpus, packing, limit=leg["limit"])


def _least_seen(samples: Samples, order: np.ndarray, seen: Stretches) -> np.ndarray:
    """The unseen samples, in that order. Partly seen ones follow, until there are as many tokens as are unseen."""
    if not seen.end:
        return order
    spans = _spans(samples, np.arange(len(samples)))
    seen_tokens = np.bincount(spans.sample, weights=seen.tokens_within(spans.starts, spans.ends))
    seen_share = seen_tokens / samples.lengths
    share_in_order = seen_share[order]
    unseen = order[share_in_order == 0]
    partly_seen = order[(share_in_order > 0) & (share_in_order < 1)]
    partly_seen = partly_seen[np.argsort(seen_share[partly_seen], kind="stable")]
    lengths = samples.lengths[partly_seen]
    unseen_tokens = lengths.sum() - seen_tokens[partly_seen].sum()
    return np.concatenate([unseen, partly_seen[np.cumsum(lengths) - lengths / 2 <= unseen_tokens]])


def _spans(samples: Samples, chosen: np.ndarray) -> Spans:
    """Where tokens keep their place, one span serves for all the rows of a sample."""
    if not samples.pieces.in_place:
        return samples.pieces.spans(chosen)
    return Spans(
        sample=np.arange(len(chosen)),
        starts=samples.bounds[chosen],
        ends=samples.bounds[chosen + 1],
        is_apart=np.broadcast_to(True, len(chosen)),
    )
