"""Reducing a long curve to the points that a chart can show, without losing its spikes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_SPIKE_FACTOR = 6  # times the usual change from one log to the next
_ROUNDING = 1e-9  # The mean of equal values can differ from them by this share.


class Spike(NamedTuple):
    bin: int
    step: float
    value: float


@dataclass
class Thinned:
    """The mean, the lowest and the highest finite value of each bin. A short curve has a bin for each point."""

    steps: np.ndarray
    means: np.ndarray  # NaN where a bin has no finite value
    lowest: np.ndarray
    highest: np.ndarray
    spikes: list[Spike]  # the values that the means would hide, upwards or downwards
    not_finite_at: np.ndarray  # a step of each bin that has such a value


def thinned(steps: np.ndarray, values: np.ndarray, most_points: int) -> Thinned:
    starts = np.linspace(0, len(steps), min(len(steps), most_points), endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(steps))
    middles = np.add.reduceat(steps, starts) / sizes
    counts = np.add.reduceat(np.isfinite(values), starts, dtype=int)
    means = np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts > 0, counts, np.nan)
    lowest = np.fmin.reduceat(values, starts)
    highest = np.fmax.reduceat(values, starts)

    # On a slope a bin's ends lie far from its mean too, but not beyond the means on both sides of it.
    padded = np.pad(means, 1, mode="edge")
    nearby = np.stack([padded[:-2], means, padded[2:]])
    margin = _SPIKE_FACTOR * _usual_change(values) + _ROUNDING * np.abs(means)
    spikes = []
    for stands_out, find in (
        (highest - np.fmax.reduce(nearby) > margin, np.nanargmax),
        (np.fmin.reduce(nearby) - lowest > margin, np.nanargmin),
    ):
        for number in np.flatnonzero(stands_out):
            index = starts[number] + find(values[starts[number] :][: sizes[number]])
            spikes.append(Spike(bin=int(number), step=steps[index], value=values[index]))
    return Thinned(
        steps=middles, means=means, lowest=lowest, highest=highest, spikes=spikes, not_finite_at=middles[counts < sizes]
    )


def _usual_change(values: np.ndarray) -> float:
    changes = np.abs(np.diff(values[np.isfinite(values)]))
    return float(np.median(changes)) if len(changes) else 0.0
