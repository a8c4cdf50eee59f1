"""A chart's axis: its range, its scale and its ticks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_MOST_TICKS = 7
_LEAST_RANGE = 1e-4  # of the values; ticks within a narrower range would all get the same label
_MARGIN = 0.05  # of the range, on each side
_SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
_LARGEST_UNABBREVIATED = 2000  # an axis that reaches higher is labelled as in 5k
LARGEST = 1e100  # A diverged run's values are drawn no higher, since their sums and margins would overflow.


class Tick(NamedTuple):
    value: float
    label: str


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[Tick]
    is_log: bool = False
    title: str = ""

    def share(self, values: ArrayLike) -> np.ndarray:
        """Where values lie, from 0 at the low end to 1 at the high end."""
        values = np.clip(values, -LARGEST, LARGEST)
        if not self.is_log:
            return (values - self.low) / (self.high - self.low)
        low, high = math.log(self.low), math.log(self.high)
        return (np.log(np.maximum(values, self.low / 10)) - low) / (high - low)


def linear_axis(low: float, high: float, *, from_zero: bool = False, title: str = "") -> Axis:
    low, high = np.clip([low, high], -LARGEST, LARGEST)
    if from_zero and low >= 0:
        low, high = 0, high * (1 + _MARGIN) or 1
    else:
        is_flat = math.isclose(low, high, rel_tol=_LEAST_RANGE, abs_tol=1 / LARGEST)
        margin = _MARGIN * (max(abs(high), 1) if is_flat else high - low)
        low, high = low - margin, high + margin
    return Axis(low, high, _labelled(_round_values(low, high)), title=title)


def step_axis(first: float, last: float) -> Axis:
    last = max(last, first + 1)
    steps = [step for step in _round_values(first, last) if float(step).is_integer()]
    return Axis(first, last, _labelled(steps), title="step")


def log_axis(low: float, high: float, *, title: str = "") -> Axis:
    low, high = np.clip([low, high], 1 / LARGEST, LARGEST)
    margin = np.clip((high / low) ** _MARGIN, 1 + _MARGIN, 2)
    low, high = low / margin, high * margin
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for factors in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        values = [factor * 10.0**exponent for exponent in exponents for factor in factors]
        values = [value for value in values if low <= value <= high]
        if len(values) <= _MOST_TICKS:
            break
    values = values[:: math.ceil(len(values) / _MOST_TICKS)] if len(values) > 2 else _round_values(low, high)
    return Axis(low, high, _labelled([value for value in values if value > 0]), is_log=True, title=title)


def category_axis(labels: Sequence[str], *, title: str) -> Axis:
    """A category's value is its index."""
    return Axis(-0.5, len(labels) - 0.5, [Tick(index, label) for index, label in enumerate(labels)], title=title)


def _round_values(low: float, high: float) -> list[float]:
    """The multiples, within the range, of 1, 2 or 5 times a power of ten."""
    least_distance = (high - low) / _MOST_TICKS
    power = 10.0 ** math.floor(math.log10(least_distance))
    distance = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power > least_distance)
    return [count * distance for count in range(math.ceil(low / distance), math.floor(high / distance) + 1)]


def _labelled(values: Sequence[float]) -> list[Tick]:
    abbreviates = any(abs(value) > _LARGEST_UNABBREVIATED for value in values)
    return [Tick(value, _label(value, abbreviates)) for value in values]


def _label(value: float, abbreviates: bool) -> str:
    for unit, suffix in _SUFFIXES:
        if abbreviates and unit <= abs(value) < 1000 * unit:
            return f"{value / unit:.6g}{suffix}"
    if 0 < abs(value) < 0.001:
        return np.format_float_scientific(value, precision=3, trim="-", exp_digits=1).replace(".e", "e")
    return f"{value:.6g}"
