"""Curves as SVG."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # safe for colour-blind readers
_POINTS = 400
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hf-clm",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass
class Curve:
    steps: Sequence[float]
    values: Sequence[float]
    colour: str


def chart(curves: Sequence[Curve], from_zero: bool = False) -> str:
    """It holds no text but numbers. Titles and legends are the page's, which escapes them."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((4.8, 2.7))
        axes = figure.add_axes((0.13, 0.16, 0.84, 0.79))
        for curve in curves:
            steps, values = np.asarray(curve.steps), np.asarray(curve.values)
            if len(steps) > _POINTS:  # the band keeps spikes visible that the mean would hide
                starts = np.linspace(0, len(steps), _POINTS, endpoint=False).astype(int)
                low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
                counts = np.add.reduceat(np.isfinite(values), starts, dtype=int)
                values = np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan)
                steps = np.add.reduceat(steps, starts) / np.diff(starts, append=len(steps))
                axes.fill_between(steps, low, high, color=curve.colour, alpha=0.18, linewidth=0)
            marker = "o" if len(steps) <= 20 else ""
            axes.plot(steps, values, color=curve.colour, linewidth=1.3, marker=marker, markersize=3)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_formatter(EngFormatter(sep="") if axes.get_ylim()[1] > 2000 else "{x:.4g}")
        axes.grid(alpha=0.25)
        if from_zero:
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
