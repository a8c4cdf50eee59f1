"""The page's tables that have a row for each run."""

import math
import statistics

from hf_clm.report import scores
from hf_clm.report.contents import Table
from hf_clm.report.files import Series
from hf_clm.report.records import Run
from hf_clm.report.status_table import progress
from hf_clm.report.study import Study
from hf_clm.system import console

_RECENT_SHARE = 0.1  # of a run's logs


def ranking(study: Study) -> Table:
    is_evaluated = scores.is_score(study.metric.name)
    labels = study.setting_labels()
    header = [f"{'best' if is_evaluated else 'last'} {study.metric.name}"]
    # Most runs are at their best when they end, and then these two columns would say nothing.
    shows_final = is_evaluated and any(entry.score and entry.score.step != entry.run.step for entry in study.entries)
    if shows_final:
        header += ["at step", "final"]
    header += ["state", "step", "tokens", *labels]
    rows = []
    for number, entry in enumerate(study.entries):
        run = entry.run
        row: list[object] = [study.score_label(entry)]
        if shows_final:
            row += [entry.score.step if entry.score else None, run.latest(study.metric.name)]
        row += [run.state, progress(run), console.count(run.tokens) if run.tokens else None]
        rows.append([*row, *(by_entry[number] for by_entry in labels.values())])
    causes = [f"{run.name}, {run.state}: {run.cause}" for run in study.runs if run.cause]
    best_cells = [(number, 0) for number, entry in enumerate(study.entries) if entry.rank == 1]
    return Table(header, rows, remarks=[*study.remarks(), *causes], best_cells=best_cells)


def task_scores(study: Study) -> Table | None:
    names = scores.task_metrics(study.runs)
    if not names:
        return None
    rows = [[run.latest(name) for name in names] for run in study.runs]
    remarks = ["The last scores, or under load_best_model_at_end those of the model that was saved."]
    best_cells = []
    for column, name in enumerate(names):
        metric = study.metric if name == study.metric.name else scores.metric_named(name)
        values = {number: value for number, row in enumerate(rows) if (value := row[column]) is not None}
        if unequal := scores.unequal([scores.conditions(study.runs[number], metric) for number in values]):
            remarks.append(f"The scores of {name} are not comparable. The runs differ in: {', '.join(unequal)}.")
        elif len(set(values.values())) > 1:
            best = max(values.values()) if metric.greater_is_better else min(values.values())
            best_cells += [(number, column) for number, value in values.items() if value == best]
    return Table([name.removeprefix("eval/") for name in names], rows, remarks=remarks, best_cells=best_cells)


def losses_by_source(study: Study) -> Table | None:
    training = scores.named_losses(study.runs, "train")
    evaluation = scores.named_losses(study.runs, "eval")
    if not training and not evaluation:
        return None
    header = []
    for name in training:
        header += [f"{name} share", f"{name} training loss"]
    header += [f"{name} evaluation loss" for name in evaluation]
    rows = []
    for run in study.runs:
        tokens = {name: _own_tokens(run, name) for name in training}
        row: list[object] = []
        for name, metric in training.items():
            row += [f"{tokens[name] / sum(tokens.values()):.1%}" if tokens[name] else None, _recent_mean(run, metric)]
        rows.append([*row, *(run.latest(metric) for metric in evaluation.values())])
    remarks = []
    if training:
        remarks.append("A share is of the run's own tokens. A training loss is the mean of the last tenth of its logs.")
    return Table(header, rows, remarks=remarks)


def _recent_mean(run: Run, metric: str) -> float | None:
    """One log of one source may be of a single sample."""
    values = run.series.get(metric, Series()).values
    recent = values[-math.ceil(_RECENT_SHARE * len(values)) :]
    return statistics.fmean(recent) if recent and all(map(math.isfinite, recent)) else None


def _own_tokens(run: Run, source: str) -> float:
    """A branch's count goes on from its trunk's, so what it added after its first log stands for it."""
    counts = run.series.get(f"train/{source}/tokens", Series()).values
    if not counts:
        return 0
    return counts[-1] - counts[0] if run.branch_point else counts[-1]
