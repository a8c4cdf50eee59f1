"""Filling the page's template. Jinja escapes all text from data, settings or a model."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

from hf_clm.report import comparison, contents, figures
from hf_clm.report.charts import HEIGHT, WIDTH, chart
from hf_clm.report.drawn_runs import drawn_runs
from hf_clm.report.records import Run
from hf_clm.report.score_figures import score_figures
from hf_clm.report.scores import brief_number
from hf_clm.report.study import read_study
from hf_clm.system.console import plural, printable

_MOST_NAMES_IN_TITLE = 3


def render_report(folders: Sequence[Path], *, metric: str | None = None) -> str:
    """The page about these runs, or about the runs below these folders. Nothing is written."""
    study = read_study(folders, metric=metric, all_of_training=True, within_runs=False)
    runs = study.runs
    drawn = drawn_runs(study)
    marks = [item.mark for item in drawn[: len(runs)]]
    several_runs = len(runs) > 1
    return _template().render(
        chart=chart,
        title=_title(folders, runs),
        several_runs=several_runs,
        rows=list(zip(study.entries, marks, strict=True)),
        other_marks=[item.mark for item in drawn[len(runs) :]],
        first_table=comparison.ranking(study) if several_runs else contents.overview(runs[0], study.origin_of(runs[0])),
        score_figures=list(score_figures(study, marks)),
        loss_figures=list(figures.loss_figures(drawn)),
        source_table=comparison.losses_by_source(study),
        source_figures=list(figures.source_figures(drawn if several_runs else drawn[:1])),
        task_table=comparison.task_scores(study),
        task_figures=list(figures.task_figures(drawn)),
        training_figures=list(figures.training_figures(drawn)),
        evaluations=_by_run(runs, contents.evaluations),
        samples=_by_run(runs, contents.generations),
        ledgers=_by_run(runs, contents.ledger),
        settings=_by_run(runs, contents.settings_given),
    )


def _title(folders: Sequence[Path], runs: list[Run]) -> str:
    if len(runs) == 1:
        return runs[0].name
    if len(folders) == 1:
        return f"{os.path.basename(os.path.abspath(folders[0]))}: {plural(len(runs), 'run')}"
    if len(runs) <= _MOST_NAMES_IN_TITLE:
        return ", ".join(run.name for run in runs)
    return plural(len(runs), "run")


@functools.cache  # Compiling it takes longer than filling it for one run.
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hf_clm", "report"),
        autoescape=True,
        finalize=_as_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["cell"] = _cell
    environment.filters["aligned_cell"] = _aligned_cell
    environment.filters["breakable"] = _breakable
    environment.globals.update(WIDTH=WIDTH, HEIGHT=HEIGHT)
    return environment.get_template("page.html.jinja")


def _as_printable(value: object) -> str:
    """Spell out control characters, and replace the lone surrogates that UTF-8 cannot hold. Jinja escapes the rest."""
    if isinstance(value, Markup):  # a piece of the template
        return value
    return printable(str(value)).encode("utf-8", "replace").decode()


def _cell(value: object) -> str:
    if value is None:
        return "–"
    if type(value) is int:  # a bool is shown as a word
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value)
    if 0 < abs(value) < 0.001 or abs(value) >= 1e15:
        return f"{value:.3g}"
    if abs(value) >= 1000 or value.is_integer():
        return f"{value:,.0f}"
    return f"{value:.4f}".rstrip("0").rstrip(".")


def _aligned_cell(value: object) -> str:
    """With its trailing zeros, for a column whose numbers are compared."""
    return brief_number(value) if isinstance(value, float) else _cell(value)


def _breakable(name: str) -> Markup:
    """A long key may then wrap after each dot. Markup's join escapes the pieces."""
    return Markup("<wbr/>").join(re.split(r"(?<=\.)", _as_printable(name)))


def _by_run(runs: list[Run], content_of: Callable[[Run], object]) -> list[tuple[str, object]]:
    """Each run's name and content, for the runs that have any."""
    named = [(run.name, content_of(run)) for run in runs]
    return [(name, content) for name, content in named if content]
