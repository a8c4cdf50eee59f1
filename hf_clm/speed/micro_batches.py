"""Dividing a rank's share of the global batch into micro-batches. The samples of a step stay the same."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

HEADROOM = 0.8  # We plan with this share of the device's memory. The rest is for fragmentation and for evaluation.
_ENOUGH_TOKENS = 65_536  # A larger micro-batch is no faster.


@dataclass(frozen=True)
class MicroBatchPlan:
    size: int
    recompute: bool = False  # Activation checkpointing is on.
    shard_gradients: bool = False  # FSDP2 reduces after every micro-batch, so that it need not hold whole gradients.


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def largest_that_fits(
    given: MicroBatchPlan,
    bytes_needed: Callable[[MicroBatchPlan], float],
    *,
    room: float,
    share: int,
    length: int,
    may_merge: bool,
) -> MicroBatchPlan:
    """The plan that the user has `given`, merged as far as `room` bytes allow, or split if it does not fit."""
    bytes_needed = cache(bytes_needed)  # Each answer traces a pass.
    if bytes_needed(given) > room / HEADROOM:  # The user's own size may use up the headroom.
        return _split(given, bytes_needed, room)
    if not may_merge:
        return given
    multiples = [size for size in divisors(share) if size % given.size == 0 and size > given.size]
    larger = [MicroBatchPlan(size, given.recompute) for size in multiples if size * length <= _ENOUGH_TOKENS]
    if not larger:
        return given
    # A straight line through two sizes rules out most of the others without tracing them.
    bytes_per_row = (bytes_needed(larger[0]) - bytes_needed(given)) / (larger[0].size - given.size)
    for plan in reversed(larger):
        extrapolated = bytes_needed(given) + (plan.size - given.size) * bytes_per_row
        if extrapolated <= room and bytes_needed(plan) <= room:
            return plan
    return given


def _split(given: MicroBatchPlan, bytes_needed: Callable[[MicroBatchPlan], float], room: float) -> MicroBatchPlan:
    """Recomputing costs more time than splitting does, so it is the last resort."""
    for recompute in (given.recompute, True):
        for size in reversed(divisors(given.size)):
            plan = MicroBatchPlan(size, recompute)
            if bytes_needed(plan) <= room:
                return plan
    return MicroBatchPlan(1, recompute=True)


def smaller(plan: MicroBatchPlan, share: int, may_split: bool, micro_batch: int) -> MicroBatchPlan | None:
    """What to try after running out of memory, or None if nothing is left. `micro_batch` is the user's size."""
    smallest_allowed = 1 if may_split else micro_batch
    sizes = [size for size in divisors(share) if smallest_allowed <= size < plan.size]
    if sizes:
        at_most_half = [size for size in sizes if size <= plan.size // 2]
        return MicroBatchPlan(max(at_most_half, default=min(sizes)), plan.recompute)
    if may_split and not plan.recompute:
        return MicroBatchPlan(plan.size, recompute=True)
    return None


def most_cautious(choices: list[MicroBatchPlan]) -> MicroBatchPlan:
    """What suits every rank."""
    return MicroBatchPlan(
        size=min(choice.size for choice in choices),
        recompute=any(choice.recompute for choice in choices),
        shard_gradients=any(choice.shard_gradients for choice in choices),
    )
