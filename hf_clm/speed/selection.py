"""Turning parts on, one after another. All ranks choose alike."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from hf_clm.errors import UserError, first_line
from hf_clm.speed.objective import Objective
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning, Unavailable
from hf_clm.system import console, ranks

T = TypeVar("T")
Check = Callable[[Objective], None]


def attempt(work: Callable[[], T]) -> tuple[T | None, str | None]:
    """The result of `work`, or the reason why it failed on some rank."""
    result, reason = None, None
    try:
        result = work()
    except UserError:
        raise
    except Exception as error:  # a kernel can fail to build in any way
        reason = first_line(error)
    reason = next(filter(None, ranks.gather(reason)), None)
    return (None, reason) if reason else (result, None)


def select(parts: Sequence[SpeedUp], tuning: Tuning, setup: Setup, check: Check | None = None) -> Tuning:
    """Turn on each of `parts` that applies and passes `check`. One line says why any other that applies is off."""
    hoped = _turn_on_each(parts, tuning, setup, None)
    added = hoped.speed_ups[len(tuning.speed_ups) :]
    if check is None or not added:
        return hoped
    # All at once first, since that nearly always holds.
    _, reason = attempt(lambda: check(hoped.objective))
    if reason is None:
        return hoped
    if len(added) == 1:
        console.note(f"{added[0][0].name} is off: {reason}.")
        return select([part for part in parts if part is not added[0][0]], tuning, setup, check)
    return _turn_on_each(parts, tuning, setup, check)


def _turn_on_each(parts: Sequence[SpeedUp], tuning: Tuning, setup: Setup, check: Check | None) -> Tuning:
    for part in parts:
        if all(ranks.gather(part.applies(tuning, setup))):
            turned_on, reason = attempt(partial(_turn_on, part, tuning, setup, check))
            if turned_on is None:
                console.note(f"{part.name} is off: {reason}.")
            else:
                tuning = turned_on
    return tuning


def _turn_on(part: SpeedUp, tuning: Tuning, setup: Setup, check: Check | None) -> Tuning:
    if obstacle := part.obstacle(setup.extensions):
        raise Unavailable(obstacle)
    tuning = part.turn_on(tuning, setup)
    if check is not None:
        check(tuning.objective)
    return dataclasses.replace(tuning, speed_ups=(*tuning.speed_ups, (part, part.label(tuning, setup))))
