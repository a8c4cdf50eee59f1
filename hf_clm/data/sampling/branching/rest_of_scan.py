"""A stored source's samples from some position on: the unseen rest of that scan, and then whole scans."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from hf_clm.data.sampling import bijection
from hf_clm.data.sampling.branching import seen_tokens
from hf_clm.data.sampling.branching.schema import Leg, ScanPosition
from hf_clm.data.sampling.branching.seen_tokens import Taken
from hf_clm.data.sampling.long_arrays import index_type
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.sampling.scans import Indices, Scans, Shuffle
from hf_clm.data.store.array_builder import Builder
from hf_clm.system.types import Json

_RESTS_KEPT = 8  # In the cache, for each corpus.


def scans_from(position: ScanPosition, samples: Samples, *, seed: int | None, is_computed: bool) -> Scans:
    shuffle = Shuffle(seed, position["shuffle"], is_computed)
    scan, legs = position["scan"], position["legs"]
    if not legs:
        return Scans(len(samples), shuffle, first_scan=scan)
    rest = _rest(samples, shuffle, scan, legs)
    return Scans(len(samples), shuffle, first_scan=scan, rest=rest, rest_key=_key(samples, shuffle, scan, legs))


def position_after(
    start: ScanPosition, scans: Scans, samples: Samples, *, drawn: int, untrained: list[int]
) -> ScanPosition:
    """`scans` are those from `start`."""
    scan, trained = scans.scan_after(drawn - len(untrained))
    legs = start["legs"] if scan == start["scan"] else []
    if trained:
        leg = Leg(
            packing=dataclasses.asdict(samples.packing),
            limit=len(samples),
            seed=scans.shuffle.seed,
            drawn=trained + len(untrained),
            untrained=untrained,
        )
        if scans.shuffle.is_computed:
            leg["computed"] = True
        legs = [*legs, leg]
    return ScanPosition(scan=scan, shuffle=start["shuffle"], legs=legs)


@dataclass(frozen=True)
class _WholeScan:
    size: int
    shuffle: Shuffle
    scan: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        return self.shuffle.at(places, self.size, self.scan)


@dataclass(frozen=True)
class _Untaken:
    """The samples that a leg has put off, and then those that it has not drawn."""

    taken: Taken

    def __len__(self) -> int:
        return len(self.taken.untrained) + max(0, len(self.taken.order) - self.taken.drawn)

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        untrained = self.taken.untrained
        was_put_off = places < len(untrained)
        samples = np.empty(len(places), np.int64)
        samples[was_put_off] = untrained[places[was_put_off]]
        samples[~was_put_off] = self.taken.order[places[~was_put_off] - len(untrained) + self.taken.drawn]
        return samples


@dataclass(frozen=True)
class _ShuffledAgain:
    order: Indices
    key: str

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        return self.order[bijection.shuffled(places, len(self.order), self.key)]


def _rest(samples: Samples, shuffle: Shuffle, scan: int, legs: list[Leg]) -> Indices:
    """The order in which a run takes what these legs have left of the scan."""
    if not legs and not shuffle.draws_whole_scans:
        return _WholeScan(len(samples), shuffle, scan)
    if legs and _goes_on_by_arithmetic(samples, shuffle, legs[-1]):
        rest = _Untaken(_taken_by_last(legs, samples, shuffle, scan))
        if shuffle.seed == legs[-1]["seed"]:
            return rest
        return _ShuffledAgain(rest, key=f"seed {shuffle.seed}, source {shuffle.source}, scan {scan}, leg {len(legs)}")

    def build(builder: Builder) -> None:
        order: Indices = _WholeScan(len(samples), shuffle, scan)
        if shuffle.draws_whole_scans:
            order = builder.scratch(index_type(len(samples)), len(samples))
            shuffle.draw(order, scan)
        taken = [_taken_by_last(legs[: number + 1], samples, shuffle, scan) for number in range(len(legs))]
        seen_tokens.least_seen(samples, order, taken, builder)

    key = _key(samples, shuffle, scan, legs)
    items = max([len(samples), *(leg["limit"] or 0 for leg in legs)])
    return samples.corpus.arrays.get("rest-of-scan", build, items=items, key=key, keep=_RESTS_KEPT)["order"]


def _goes_on_by_arithmetic(samples: Samples, shuffle: Shuffle, last: Leg) -> bool:
    """Otherwise what was seen must be told by its tokens, since a leg may have cut them into other samples."""
    goes_back_to_the_datas_order = shuffle.seed is None and last["seed"] is not None
    return shuffle.is_computed and _has_same_samples(last, samples) and not goes_back_to_the_datas_order


def _taken_by_last(legs: list[Leg], samples: Samples, shuffle: Shuffle, scan: int) -> Taken:
    """`samples` and `shuffle` are those of a later run."""
    leg = legs[-1]
    if not _has_same_samples(leg, samples):
        samples = Samples(samples.corpus, Packing(**leg["packing"]), limit=leg["limit"])
    its_shuffle = Shuffle(leg["seed"], shuffle.source, is_computed=leg.get("computed", False))
    order = _rest(samples, its_shuffle, scan, legs[:-1])
    return Taken(samples, order, drawn=leg["drawn"], untrained=np.array(leg["untrained"], np.int64))


def _has_same_samples(leg: Leg, samples: Samples) -> bool:
    return Packing(**leg["packing"]) == samples.packing and leg["limit"] == len(samples)


def _key(samples: Samples, shuffle: Shuffle, scan: int, legs: list[Leg]) -> Json:
    return [samples.key, dataclasses.asdict(shuffle), scan, legs]
