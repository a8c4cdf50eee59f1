"""Cutting a rank's share of the global batch into passes. The samples of a step stay the same."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

HEADROOM = 0.8  # of the device's memory; the rest is for fragmentation and for evaluation
_ENOUGH_TOKENS = 1 << 16  # a larger pass is no faster


@dataclass(frozen=True)
class MicroBatchPlan:
    size: int
    recompute: bool = False  # activation checkpointing
    shard_gradients: bool = False  # FSDP2 reduces after every pass, so that it need not hold whole gradients


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def choose(
    micro_batch: int,
    share: int,
    length: int,
    room: float,
    needed: Callable[[int, bool], float],
    merge: bool,
    recompute: bool,
) -> MicroBatchPlan:
    """The largest pass that fits in `room` bytes. `needed(rows, recompute)` gives a pass's bytes."""
    needed = cache(needed)
    if needed(micro_batch, recompute) > room / HEADROOM:
        for recomputing in dict.fromkeys((recompute, True)):
            for size in reversed(divisors(micro_batch)):
                if needed(size, recomputing) <= room:
                    return MicroBatchPlan(size, recomputing)
        return MicroBatchPlan(1, True)
    larger = [
        size for size in divisors(share) if size % micro_batch == 0 and micro_batch < size <= _ENOUGH_TOKENS // length
    ]
    if not merge or not larger:
        return MicroBatchPlan(micro_batch, recompute)
    base = needed(micro_batch, recompute)
    per_row = (needed(larger[0], recompute) - base) / (larger[0] - micro_batch)
    fitting = [size for size in larger if base + (size - micro_batch) * per_row <= room]
    while fitting and needed(fitting[-1], recompute) > room:
        fitting.pop()
    return MicroBatchPlan(fitting[-1] if fitting else micro_batch, recompute)


def smaller(passes: MicroBatchPlan, share: int, may_split: bool, micro_batch: int) -> MicroBatchPlan | None:
    """What to try after running out of memory, or None if nothing is left."""
    floor = 1 if may_split else micro_batch
    sizes = [size for size in divisors(share) if floor <= size < passes.size]
    if sizes:
        return MicroBatchPlan(
            max((size for size in sizes if size <= passes.size // 2), default=sizes[0]), passes.recompute
        )
    return MicroBatchPlan(passes.size, True) if may_split and not passes.recompute else None


def most_cautious(choices: list[MicroBatchPlan]) -> MicroBatchPlan:
    """What suits every rank."""
    return MicroBatchPlan(
        min(choice.size for choice in choices),
        any(choice.recompute for choice in choices),
        any(choice.shard_gradients for choice in choices),
    )
