"""Filling the page's template. Jinja escapes all text from data, settings or a model."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

from hf_clm.report import comparison, contents, figures
from hf_clm.report.charts import HEIGHT, WIDTH, Mark, chart
from hf_clm.report.figures import DrawnRun
from hf_clm.report.files import read_object
from hf_clm.report.records import Run, read_run
from hf_clm.report.score_figures import score_figures
from hf_clm.report.study import Study, read_study
from hf_clm.system.console import plural, printable

_MOST_NAMES_IN_TITLE = 3
_MOST_RUNS_WITHOUT_TAGS = 5  # Among more, a colour is hard to match with the legend, so the rank is written beside it.


def render_report(folders: Sequence[Path], *, metric: str | None = None) -> str:
    """The page about these runs, or about the runs below these folders. Nothing is written."""
    study = read_study(folders, metric=metric, all_of_training=True, within_runs=False)
    runs = study.runs
    marks = _marks(study)
    drawn = _drawn_runs(study, marks)
    several_runs = len(runs) > 1
    return _template().render(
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


def _marks(study: Study) -> list[Mark]:
    marks = []
    for number, entry in enumerate(study.entries):
        has_tag = entry.rank is not None and len(study.entries) > _MOST_RUNS_WITHOUT_TAGS
        style = f"run run{number} {figures.line_style(number)}"
        marks.append(Mark(style, label=entry.run.name, tag=str(entry.rank) if has_tag else ""))
    return marks


def _drawn_runs(study: Study, marks: list[Mark]) -> list[DrawnRun]:
    """The study's runs, and after them any trunks that it lacks."""
    drawn = []
    other_trunks: dict[Path, Run] = {}
    for run, mark in zip(study.runs, marks, strict=True):
        trunk = study.trunk_of(run) or _trunk_elsewhere(run, other_trunks)
        drawn.append(DrawnRun(run, mark, trunk=trunk.folder if trunk else None))
    last_step = max(run.step for run in study.runs)
    for trunk in other_trunks.values():
        series = {metric: series.until(last_step) for metric, series in trunk.series.items()}
        shared = {metric: series[metric] for run in study.runs for metric in run.series if metric in series}
        shown = dataclasses.replace(trunk, series={metric: part for metric, part in shared.items() if part.steps})
        drawn.append(DrawnRun(shown, Mark("run trunk", label=f"{trunk.name}, the trunk"), trunk=None))
    return drawn


def _trunk_elsewhere(run: Run, already_read: dict[Path, Run]) -> Run | None:
    """It is looked for where it was, and beside the branch, in case both were moved."""
    point = run.branch_point
    if point is None or point.trunk_id is None:
        return None
    for folder in (point.trunk, run.folder.resolve().parent / point.trunk.name):
        if read_object(folder / "run.json").get("tracker_id") == point.trunk_id:
            if folder not in already_read:
                already_read[folder] = read_run(folder, folder.name)
            return already_read[folder]
    return None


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
    environment.globals.update(chart=chart, WIDTH=WIDTH, HEIGHT=HEIGHT)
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


def _by_run(runs: list[Run], content_of: Callable[[Run], object]) -> list[tuple[str, object]]:
    """Each run's name and content, for the runs that have any."""
    named = [(run.name, content_of(run)) for run in runs]
    return [(name, content) for name, content in named if content]
