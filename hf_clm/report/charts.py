"""Curves as SVG."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # safe for colour-blind readers
_MOST_POINTS = 400  # a longer curve is averaged down to this many
_MOST_MARKED_POINTS = 20
_LARGEST_UNABBREVIATED = 2000  # an axis that reaches higher is labelled as in 5k
_HEADROOM = 1.05


@dataclass
class Curve:
    steps: Sequence[float]
    values: Sequence[float]
    colour: str


def chart(curves: Sequence[Curve], *, from_zero: bool = False) -> str:
    """An <svg> element that holds no text of the user's. Titles and legends are the page's, which escapes them."""
    with matplotlib.rc_context(
        {
            "svg.fonttype": "none",
            "svg.hashsalt": "hf-clm",  # the same run then gives the same page
            "font.size": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    ):
        figure = Figure(figsize=(4.8, 2.7))
        axes = figure.add_axes((0.13, 0.16, 0.84, 0.79))
        for curve in curves:
            _draw(axes, curve)
        _label(axes)
        if from_zero:
            axes.set_ylim(0, axes.get_ylim()[1] * _HEADROOM)
        return _as_svg_element(figure)


def _draw(axes: Axes, curve: Curve) -> None:
    steps = np.asarray(curve.steps)
    values = np.asarray(curve.values)
    if len(steps) > _MOST_POINTS:
        # Draw the mean of each bin, within a band from its lowest to its highest value that keeps spikes visible.
        bin_starts = np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(int)
        lowest = np.fmin.reduceat(values, bin_starts)
        highest = np.fmax.reduceat(values, bin_starts)
        steps = _finite_means(steps, bin_starts)
        values = _finite_means(values, bin_starts)
        axes.fill_between(steps, lowest, highest, color=curve.colour, alpha=0.18, linewidth=0)
    marker = "o" if len(steps) <= _MOST_MARKED_POINTS else ""
    axes.plot(steps, values, color=curve.colour, linewidth=1.3, marker=marker, markersize=3)


def _finite_means(values: np.ndarray, bin_starts: np.ndarray) -> np.ndarray:
    """The mean of each bin's finite values, or NaN for a bin that has none."""
    sums = np.add.reduceat(np.nan_to_num(values), bin_starts)
    counts = np.add.reduceat(np.isfinite(values), bin_starts, dtype=int)
    return sums / np.where(counts > 0, counts, np.nan)


def _label(axes: Axes) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if axes.get_ylim()[1] > _LARGEST_UNABBREVIATED:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        axes.yaxis.set_major_formatter("{x:.4g}")
    axes.grid(alpha=0.25)


def _as_svg_element(figure: Figure) -> str:
    file = io.StringIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    document = file.getvalue()
    return document[document.index("<svg") :]  # the XML prologue has no place inside HTML
