"""The runs that the page draws: each one's look, and the trunk that a branch leaves."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from hf_clm.report.charts import Mark
from hf_clm.report.files import read_object
from hf_clm.report.records import Run, read_run
from hf_clm.report.study import Study

_COLOURS, _DASHES = 10, 3  # as many as the style sheet has
_MOST_RUNS_WITHOUT_TAGS = 5  # Among more, a colour is hard to match with the legend, so the rank is written beside it.


class DrawnRun(NamedTuple):
    run: Run
    mark: Mark
    trunk: Path | None  # the folder of the drawn run that it branched from


def line_style(number: int) -> str:
    """Once the colours are used up, they come again with dashes, and then with dots."""
    rounds, colour = divmod(number, _COLOURS)
    return f"colour{colour} dash{rounds % _DASHES}"


def drawn_runs(study: Study) -> list[DrawnRun]:
    """The study's runs in its order, and after them, in grey, any trunks that it lacks."""
    drawn = []
    other_trunks: dict[Path, Run] = {}
    for number, entry in enumerate(study.entries):
        has_tag = entry.rank is not None and len(study.entries) > _MOST_RUNS_WITHOUT_TAGS
        style = f"run run{number} {line_style(number)}"
        mark = Mark(style, label=entry.run.name, tag=f"#{entry.rank}" if has_tag else "")
        trunk = study.trunk_of(entry.run) or _trunk_elsewhere(entry.run, other_trunks)
        drawn.append(DrawnRun(entry.run, mark, trunk=trunk.folder if trunk else None))
    for trunk in other_trunks.values():
        mark = Mark("run trunk", label=f"{trunk.name} (branched from)")
        drawn.append(DrawnRun(_as_background(trunk, study.runs), mark, trunk=None))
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


def _as_background(trunk: Run, runs: list[Run]) -> Run:
    """Only the metrics that the runs have too, and no further than they have got."""
    last_step = max(run.step for run in runs)
    shared = {}
    for metric, series in trunk.series.items():
        if series.steps[0] <= last_step and any(metric in run.series for run in runs):
            shared[metric] = series.until(last_step)
    return dataclasses.replace(trunk, series=shared)
