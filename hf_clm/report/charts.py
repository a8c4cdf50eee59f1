"""Placing curves and dots in a chart. The template draws them as SVG, and escapes their labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hf_clm.report.axes import Axis
from hf_clm.report.thinning import Thinned

# The size of the area within the axes. Its units are so small that whole numbers will do, which keeps the page small.
WIDTH = 2000
HEIGHT = 1100
_MOST_MARKED_POINTS = 20
_MOST_NAMED_SPIKES = 5
_TAG_WIDTH, _TAG_HEIGHT = 120, 52


class Mark(NamedTuple):
    """Whose curve or dot it is."""

    style: str  # classes of the style sheet, which give its colour and tie it to its run
    label: str  # shown under the pointer
    tag: str = ""  # written beside it, where there is room


@dataclass
class Curve:
    mark: Mark
    points: Thinned
    leaves_trunk_at: tuple[float, float] | None = None  # a step and a value


@dataclass
class Dot:
    mark: Mark
    x: float
    y: float
    is_hollow: bool = False


@dataclass
class Figure:
    title: str
    x: Axis
    y: Axis
    curves: list[Curve] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    links: list[list[Dot]] = field(default_factory=list)  # each is some dots to join with a line
    legend: list[Mark] = field(default_factory=list)  # where the colours stand for something other than runs
    remarks: list[str] = field(default_factory=list)
    with_bands: bool = False  # from the lowest to the highest of the values that a point averages


@dataclass
class Shapes:
    """What is drawn for one mark. Each text is the `d` of an SVG path."""

    mark: Mark
    line: str = ""
    band: str = ""
    spikes: str = ""
    named_spikes: list[tuple[str, str]] = field(default_factory=list)  # a path, and its step and value in words
    dots: str = ""
    rings: str = ""
    crosses: str = ""
    end: tuple[int, int] | None = None  # where its tag goes
    has_room_for_tag: bool = False


@dataclass
class Chart:
    x_ticks: list[tuple[int, str]]
    y_ticks: list[tuple[int, str]]
    x_title: str
    y_title: str
    shapes: list[Shapes]  # the first is drawn last, on top
    links: list[str]


def chart(figure: Figure) -> Chart:
    x, y = figure.x, figure.y
    plane = _Plane(x, y)
    shapes = [_shapes_of_curve(curve, plane, with_band=figure.with_bands) for curve in figure.curves]
    shapes += [_shapes_of_dot(dot, plane) for dot in figure.dots]
    links = [plane.line([dot.x for dot in link], [min(dot.y, y.high) for dot in link]) for link in figure.links]
    _find_room_for_tags(shapes)
    return Chart(
        x_ticks=[(int(plane.across(tick.value)), tick.label) for tick in x.ticks],
        y_ticks=[(int(plane.down(tick.value)), tick.label) for tick in y.ticks],
        x_title=_title(x),
        y_title=_title(y),
        shapes=shapes,
        links=links,
    )


def _title(axis: Axis) -> str:
    return f"{axis.title} (log scale)".strip() if axis.is_log else axis.title


@dataclass
class _Plane:
    x: Axis
    y: Axis

    def across(self, values: ArrayLike) -> np.ndarray:
        return np.rint(self.x.share(values) * WIDTH).astype(int)

    def down(self, values: ArrayLike) -> np.ndarray:
        """What lies far outside the chart is brought nearer, where it is still cut off."""
        return np.rint((1 - np.clip(self.y.share(values), -5, 5)) * HEIGHT).astype(int)

    def line(self, xs: ArrayLike, ys: ArrayLike) -> str:
        """It has a gap wherever a value is not finite."""
        xs, ys = np.asarray(xs), np.asarray(ys)
        finite = np.flatnonzero(np.isfinite(ys))
        path = ""
        for stretch in np.split(finite, np.flatnonzero(np.diff(finite) > 1) + 1):
            if len(stretch):
                points = np.column_stack([self.across(xs[stretch]), self.down(ys[stretch])])
                moves = " ".join(map(str, np.diff(points, axis=0).ravel().tolist())) or "0 0"
                path += f"M{points[0, 0]} {points[0, 1]}l{moves}"
        return path

    def spots(self, xs: ArrayLike, ys: ArrayLike) -> str:
        """Lines without length, which a round stroke shows as dots. Those outside the chart are left out."""
        places = zip(self.across(xs), self.down(ys), strict=True)
        return "".join(f"M{across} {down}h0" for across, down in places if 0 <= down <= HEIGHT)


def _shapes_of_curve(curve: Curve, plane: _Plane, *, with_band: bool) -> Shapes:
    points = curve.points
    is_finite = np.isfinite(points.means)
    steps, means = points.steps[is_finite], points.means[is_finite]
    shapes = Shapes(curve.mark)
    if curve.leaves_trunk_at is None:
        shapes.line = plane.line(points.steps, points.means)
    else:
        step, value = curve.leaves_trunk_at
        shapes.line = plane.line(np.append(step, points.steps), np.append(value, points.means))
        shapes.rings = plane.spots([step], [value])
    is_averaged = np.any(points.highest > points.lowest)
    if len(steps) <= _MOST_MARKED_POINTS and not is_averaged:
        shapes.dots = plane.spots(steps, means)
    if with_band and is_averaged:
        outline = np.append(points.highest[is_finite], points.lowest[is_finite][::-1])
        shapes.band = plane.line(np.append(steps, steps[::-1]), outline)
    tallest_first = sorted(points.spikes, key=lambda spike: -abs(spike.value - points.means[spike.bin]))
    for number, spike in enumerate(tallest_first):
        path = plane.line([points.steps[spike.bin], spike.step], [points.means[spike.bin], spike.value])
        if number < _MOST_NAMED_SPIKES:
            shapes.named_spikes.append((path, f"{spike.value:.4g} at step {spike.step:.0f}"))
        else:
            shapes.spikes += path
    shapes.crosses = _crosses(plane.across(points.not_finite_at))
    if len(steps):
        shapes.end = int(plane.across(steps[-1])), int(plane.down(means[-1]))
    return shapes


def _crosses(places: np.ndarray) -> str:
    """Along the top edge, and no closer together than they are wide."""
    _, firsts = np.unique(places // 40, return_index=True)
    return "".join(f"M{across - 14} 6l28 28m0-28l-28 28" for across in places[firsts])


def _shapes_of_dot(dot: Dot, plane: _Plane) -> Shapes:
    across, down = int(plane.across(dot.x)), int(plane.down(dot.y))
    if down < 0:
        return Shapes(dot.mark, crosses=f"M{across - 18} 28l18-26l18 26", end=(across, 14))  # an arrowhead
    spot = plane.spots([dot.x], [dot.y])
    if dot.is_hollow:
        return Shapes(dot.mark, rings=spot, end=(across, down))
    return Shapes(dot.mark, dots=spot, end=(across, down))


def _find_room_for_tags(shapes: Sequence[Shapes]) -> None:
    """Where two would overlap, the earlier one gets the place."""
    taken: list[tuple[int, int]] = []
    for shape in shapes:
        if shape.end is None or not 0 <= shape.end[1] <= HEIGHT:
            shape.end = None
            continue
        across, down = shape.end
        if all(abs(across - x) >= _TAG_WIDTH or abs(down - y) >= _TAG_HEIGHT for x, y in taken):
            shape.has_room_for_tag = True
            taken.append(shape.end)
