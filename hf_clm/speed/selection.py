"""Turning speed-ups on, one after another. All ranks choose alike."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from hf_clm.errors import UserError, first_line
from hf_clm.speed.objective import Objective
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning, TurnedOn, Unavailable
from hf_clm.system import console, ranks

Result = TypeVar("Result")
# Raises if the objective does not compute what the model does.
Check = Callable[[Objective], None]


def attempt(function: Callable[[], Result]) -> tuple[Result | None, str | None]:
    """The function's result and None, or else None and the reason why it failed on some rank."""
    result = None
    own_reason = None
    try:
        result = function()
    except UserError:
        raise
    except Exception as error:  # A kernel can fail to build in any way.
        own_reason = first_line(error)
    for reason in ranks.gather(own_reason):
        if reason:
            return None, reason
    return result, None


def select(candidates: Sequence[SpeedUp], tuning: Tuning, setup: Setup, check: Check | None = None) -> Tuning:
    """Turn on each candidate that applies and whose `check` succeeds. One line says why any other is off."""
    unchecked = _turn_on_each(candidates, tuning, setup, check=None)
    added = unchecked.speed_ups[len(tuning.speed_ups) :]
    if check is None or not added:
        return unchecked
    # One check of them all nearly always succeeds, and saves a check of each.
    _, reason = attempt(lambda: check(unchecked.objective))
    if reason is None:
        return unchecked
    if len(added) > 1:
        return _turn_on_each(candidates, tuning, setup, check=check)
    # Without the one that has failed, another may apply.
    failed = added[0].speed_up
    _say_off(failed, reason)
    others = [speed_up for speed_up in candidates if speed_up is not failed]
    return select(others, tuning, setup, check=check)


def _turn_on_each(candidates: Sequence[SpeedUp], tuning: Tuning, setup: Setup, *, check: Check | None) -> Tuning:
    for speed_up in candidates:
        applies_on_all_ranks = all(ranks.gather(speed_up.applies(tuning, setup)))
        if not applies_on_all_ranks:
            continue
        with_speed_up, reason = attempt(partial(_turn_on, speed_up, tuning, setup, check=check))
        if with_speed_up is None:
            _say_off(speed_up, reason)
        else:
            tuning = with_speed_up
    return tuning


def _turn_on(speed_up: SpeedUp, tuning: Tuning, setup: Setup, *, check: Check | None) -> Tuning:
    if obstacle := speed_up.obstacle(setup.extensions):
        raise Unavailable(obstacle)
    tuning = speed_up.turn_on(tuning, setup)
    if check is not None:
        check(tuning.objective)
    turned_on = TurnedOn(speed_up, speed_up.label(tuning, setup))
    return dataclasses.replace(tuning, speed_ups=(*tuning.speed_ups, turned_on))


def _say_off(speed_up: SpeedUp, reason: str | None) -> None:
    console.note(f"{speed_up.name} is off: {reason}.")
