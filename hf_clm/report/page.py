"""Filling the page's template. Jinja escapes all text from data, settings or a model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from hf_clm.report import contents
from hf_clm.report.charts import COLOURS, Curve, chart
from hf_clm.report.records import Run, read_run
from hf_clm.system.console import printable


class _Figure(NamedTuple):
    title: str
    svg: Markup


def render_report(runs: Sequence[Path]) -> str:
    """The page about these run folders. Nothing is written."""
    names = [folder.resolve().name for folder in runs]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in runs]
    return _render([read_run(folder, name) for folder, name in zip(runs, names, strict=True)])


def _render(runs: list[Run]) -> str:
    several_runs = len(runs) > 1
    colours = [COLOURS[number % len(COLOURS)] for number in range(len(runs))]
    return _template().render(
        title=", ".join(run.name for run in runs),
        several_runs=several_runs,
        overview=contents.overview(runs),
        legend=[(run.name, colour) for run, colour in zip(runs, colours, strict=True)],
        figures=_figures(runs, colours),
        evaluations=_by_run(runs, contents.evaluations),
        samples=_by_run(runs, contents.generations),
        ledgers=_by_run(runs, contents.ledger),
        settings=contents.settings_that_differ(runs) if several_runs else contents.settings_given(runs[0]),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hf_clm", "report"),
        autoescape=True,
        finalize=_as_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["cell"] = _cell
    return environment.get_template("page.html.jinja")


def _as_printable(value: object) -> str:
    """Spell out control characters, and replace the lone surrogates that UTF-8 cannot hold. Jinja escapes the rest."""
    if isinstance(value, Markup):  # a chart, or a piece of the template
        return value
    return printable(str(value)).encode("utf-8", "replace").decode()


def _cell(value: object) -> str:
    if value is None:
        return "–"
    if type(value) is int:  # a bool is shown as a word
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value)
    if abs(value) >= 1000 or value.is_integer():
        return f"{value:,.0f}"
    if abs(value) < 0.001:
        return f"{value:.3g}"
    return f"{value:.4f}".rstrip("0").rstrip(".")


def _by_run(runs: list[Run], content_of: Callable[[Run], object]) -> list[tuple[str, object]]:
    """Each run's name and content, for the runs that have any."""
    named = [(run.name, content_of(run)) for run in runs]
    return [(name, content) for name, content in named if content]


def _figures(runs: list[Run], colours: list[str]) -> list[_Figure]:
    figures = []
    for metric, title in contents.chart_titles(runs).items():
        curves = []
        for run, colour in zip(runs, colours, strict=True):
            if metric in run.series:
                series = run.series[metric]
                curves.append(Curve(series.steps, series.values, colour))
        if curves:
            # A chart may go in unescaped, since it holds no text of the user's.
            figures.append(_Figure(title, Markup(chart(curves, from_zero="loss" not in metric))))
    return figures
