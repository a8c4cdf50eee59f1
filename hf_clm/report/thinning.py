"""Reducing a long curve to the points that a chart can show, without losing its spikes."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_NEIGHBOURS = 7  # on each side: the bins that show how much the curve usually varies around here
_SPIKE_FACTOR = 4  # times that variation


@dataclass
class Thinned:
    """The mean, the lowest and the highest finite value of each bin. A short curve has a bin for each point."""

    steps: np.ndarray
    means: np.ndarray  # NaN where a bin has no finite value
    lowest: np.ndarray
    highest: np.ndarray
    is_spike: np.ndarray
    not_finite_at: np.ndarray  # a step of each bin that has such a value


def thinned(steps: np.ndarray, values: np.ndarray, most_points: int) -> Thinned:
    starts = np.linspace(0, len(steps), min(len(steps), most_points), endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(steps))
    middles = np.add.reduceat(steps, starts) / sizes
    counts = np.add.reduceat(np.isfinite(values), starts, dtype=int)
    shares_of_mean = np.nan_to_num(values) / np.repeat(np.maximum(counts, 1), sizes)  # A sum could overflow.
    means = np.where(counts > 0, np.add.reduceat(shares_of_mean, starts), np.nan)
    lowest = np.fmin.reduceat(values, starts)
    highest = np.fmax.reduceat(values, starts)

    spreads = np.nan_to_num(highest - lowest)
    around = sliding_window_view(np.pad(spreads, _NEIGHBOURS, mode="reflect"), 2 * _NEIGHBOURS + 1)
    # The upper quartile, since bins of one point, which have no spread, may lie among those of two.
    usual_spreads = np.quantile(around, 0.75, axis=1)
    return Thinned(
        steps=middles,
        means=means,
        lowest=lowest,
        highest=highest,
        is_spike=spreads / _SPIKE_FACTOR > usual_spreads,
        not_finite_at=middles[counts < sizes],
    )
