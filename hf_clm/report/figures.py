"""Which metrics the page draws over the steps, and on what axes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hf_clm.report import scores
from hf_clm.report.axes import LARGEST, Axis, linear_axis, log_axis, step_axis
from hf_clm.report.charts import Curve, Figure, Mark
from hf_clm.report.drawn_runs import DrawnRun, line_style
from hf_clm.report.files import Series
from hf_clm.report.records import Run
from hf_clm.report.thinning import thinned
from hf_clm.system.console import plural

# The most points across a chart. The fewer, the smoother a noisy curve is, and the easier to follow through others.
_POINTS = 400
_POINTS_AMONG_OTHERS = 150
_POINTS_WHEN_MAGNIFIED = 40
_LEAST_POINTS = 20
_MOST_CURVES_WITH_BANDS = 4
_FEW_CURVES = 8
_LEAST_LOGS_TO_MAGNIFY = 5
_RATIO_FOR_LOG_SCALE = 20  # of the highest value to the lowest
_RATIO_OF_AN_OUTLIER = 1.5  # to the best run's loss


class _Line(NamedTuple):
    mark: Mark
    series: Series
    is_noisy: bool  # as a training log is, unlike an evaluation
    trunk: "_Line | None" = None
    branch_step: int = 0


def loss_figures(drawn: Sequence[DrawnRun]) -> Iterator[Figure]:
    yield from _whole_and_magnified("Training loss", "train/loss", drawn)
    yield from _whole_and_magnified("Evaluation loss", "eval/loss", drawn)


def _whole_and_magnified(title: str, metric: str, drawn: Sequence[DrawnRun]) -> Iterator[Figure]:
    """A loss falls far at first, which hides how the runs differ later. So their ends get a chart too."""
    if lines := _lines_of_runs(drawn, metric):
        yield _over_steps(title, lines)
        yield from _magnified(title, lines)


def source_figures(drawn: Sequence[DrawnRun]) -> Iterator[Figure]:
    """A single run has its sources in one chart. Several have a chart for each source."""
    runs = [item.run for item in drawn]
    for split, title in (("train", "Training loss"), ("eval", "Evaluation loss")):
        metrics = scores.named_losses(runs, split)
        if len(runs) > 1:
            for name, metric in metrics.items():
                yield from _whole_and_magnified(f"{title} {name}", metric, drawn)
        elif metrics:
            names = list({**scores.named_losses(runs, "train"), **scores.named_losses(runs, "eval")})
            lines = [_line(_mark_of_source(name, names), runs[0], metrics[name]) for name in metrics]
            figure = _over_steps(f"{title} by source", lines)
            figure.legend = [line.mark for line in lines]
            yield figure


def _mark_of_source(name: str, all_names: list[str]) -> Mark:
    return Mark(line_style(all_names.index(name)), label=name)


def task_figures(drawn: Sequence[DrawnRun]) -> Iterator[Figure]:
    for metric in scores.task_metrics([item.run for item in drawn]):
        yield _over_steps(metric.removeprefix("eval/"), _lines_of_runs(drawn, metric))


def training_figures(drawn: Sequence[DrawnRun]) -> Iterator[Figure]:
    if lines := _lines_of_runs(drawn, "train/learning_rate"):
        figure = _over_steps("Learning rate", lines, from_zero=True, may_be_log=False)
        peaks = [peak for line in lines if (peak := np.nan_to_num(line.series.values).max()) > 0]
        if peaks and max(peaks) > _RATIO_FOR_LOG_SCALE * min(peaks):
            figure.y = log_axis(min(peaks) / 10, max(peaks))  # A schedule may end on 0, which this scale lacks.
        yield figure
    if lines := _lines_of_runs(drawn, "train/grad_norm"):
        yield _over_steps("Gradient norm", lines, from_zero=True)
    if lines := _lines_of_runs(drawn, "train/tokens_per_second"):
        yield _over_steps("Tokens per second", lines, from_zero=True, may_be_log=False)


def _lines_of_runs(drawn: Sequence[DrawnRun], metric: str) -> list[_Line]:
    with_metric = [item for item in drawn if metric in item.run.series]
    by_folder = {item.run.folder: _line(item.mark, item.run, metric) for item in with_metric}
    lines = []
    for item in with_metric:
        trunk = by_folder.get(item.trunk) if item.trunk else None
        lines.append(by_folder[item.run.folder]._replace(trunk=trunk))
    return lines


def _line(mark: Mark, run: Run, metric: str) -> _Line:
    is_noisy = metric.startswith("train/") and metric != "train/learning_rate"
    return _Line(mark, run.series[metric], is_noisy=is_noisy, branch_step=run.first_step)


def _over_steps(title: str, lines: list[_Line], *, from_zero: bool = False, may_be_log: bool = True) -> Figure:
    first_step = min(line.branch_step for line in lines)
    x = step_axis(first_step, max(max(line.series.steps) for line in lines))
    curves = _curves(lines, x, points_across=_POINTS if len(lines) == 1 else _POINTS_AMONG_OTHERS)
    starts = [[curve.leaves_trunk_at[1]] for curve in curves if curve.leaves_trunk_at]
    values = np.concatenate([*(line.series.values for line in lines), *starts])
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if len(values) else (0, 1)
    if may_be_log and 0 < low < high / _RATIO_FOR_LOG_SCALE:
        y = log_axis(low, high)
    else:
        y = linear_axis(low, high, from_zero=from_zero)
    has_crosses = any(len(curve.points.not_finite_at) for curve in curves)
    remarks = ["A cross marks a value that was not finite."] if has_crosses else []
    return Figure(title, x, y, curves=curves, remarks=remarks, with_bands=len(curves) <= _MOST_CURVES_WITH_BANDS)


def _magnified(title: str, lines: list[_Line]) -> Iterator[Figure]:
    """The second half of the steps, or all from shortly before the first branch, on the scale of the better runs."""
    last_step = max(max(line.series.steps) for line in lines)
    first_step = last_step // 2
    if branch_steps := [line.branch_step for line in lines if line.trunk]:
        first_step = min(branch_steps) - (last_step - min(branch_steps)) // 4
    is_short = max(len(line.series.steps) for line in lines) < _LEAST_LOGS_TO_MAGNIFY
    if is_short or first_step <= min(line.branch_step for line in lines):
        return
    x = step_axis(first_step, last_step)
    curves = _curves(lines, x, points_across=_POINTS_WHEN_MAGNIFIED)
    curves = [curve for curve in curves if np.isfinite(curve.points.means).any()]
    if not curves:
        return
    by_level = sorted(curves, key=_level)
    if len(curves) > _FEW_CURVES:
        by_level = by_level[: max(_FEW_CURVES, len(curves) // 2)]
    limit = _level(by_level[0]) + (_RATIO_OF_AN_OUTLIER - 1) * abs(_level(by_level[0]))
    values = np.concatenate([_values_without_spikes(curve) for curve in by_level if _level(curve) <= limit])
    y = linear_axis(np.nanmin(values), np.nanmax(values))
    above = sum(np.nanmin(curve.points.means) > y.high for curve in curves)
    remarks = [f"Above the chart: {plural(above, 'run')}."] if above else []
    if any(np.any(curve.points.highest > curve.points.lowest) for curve in curves):
        remarks.append("Each point is the mean of several logs.")
    yield Figure(f"{title} from step {first_step:,.0f}", x, y, curves=curves, remarks=remarks)


def _level(curve: Curve) -> float:
    return float(np.nanmedian(curve.points.means))


def _values_without_spikes(curve: Curve) -> np.ndarray:
    values = curve.points.means.copy()
    values[[spike.bin for spike in curve.points.spikes]] = _level(curve)
    return np.append(values, curve.leaves_trunk_at[1]) if curve.leaves_trunk_at else values


def _curves(lines: list[_Line], x: Axis, *, points_across: int) -> list[Curve]:
    curves = []
    for line in lines:
        if curve := _curve(line, x, points_across):
            curve.leaves_trunk_at = _point_on_trunk(line, x, points_across)
            curves.append(curve)
    return curves


def _curve(line: _Line, x: Axis, points_across: int) -> Curve | None:
    steps, values = np.asarray(line.series.steps), np.clip(line.series.values, -LARGEST, LARGEST)
    is_shown = steps >= x.low
    if not is_shown.any():
        return None
    steps, values = steps[is_shown], values[is_shown]
    share_of_chart = np.ptp(steps) / (x.high - x.low)
    most_points = max(_LEAST_POINTS, round(share_of_chart * (points_across if line.is_noisy else _POINTS)))
    return Curve(line.mark, thinned(steps, values, most_points))


def _point_on_trunk(line: _Line, x: Axis, points_across: int) -> tuple[float, float] | None:
    """It lies on the trunk's curve as that is drawn, also where the trunk logged nothing at the very step."""
    if line.trunk is None or not x.low <= line.branch_step or line.trunk.series.steps[0] > line.branch_step:
        return None
    trunk = _curve(line.trunk, x, points_across)
    if trunk is None or not (is_finite := np.isfinite(trunk.points.means)).any():
        return None
    return line.branch_step, float(
        np.interp(line.branch_step, trunk.points.steps[is_finite], trunk.points.means[is_finite])
    )
