"""The runs in some folders, ranked. `hf-clm status`, the report and a sweep's end all show this."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_clm.report import differences, scores
from hf_clm.report.folders import read_folders
from hf_clm.report.records import Run
from hf_clm.report.scores import Metric, Score
from hf_clm.report.states import CAN_GO_ON, State
from hf_clm.system.types import JsonObject

_GIVEN_UP = (State.FAILED, State.PRUNED)


@dataclass
class Entry:
    run: Run
    score: Score | None
    settings: JsonObject  # those that are swept or differ
    rank: int | None = None  # from 1, for a run with a score; equal scores share one
    group: int | None = None  # from 1; scores are comparable only within a group


@dataclass
class Study:
    metric: Metric
    entries: list[Entry]  # the best first
    swept_keys: list[str]
    log_keys: set[str]  # those that a sweep drew on a logarithmic scale
    unequal_conditions: list[str]  # what keeps the scores from being comparable

    @property
    def runs(self) -> list[Run]:
        return [entry.run for entry in self.entries]

    def setting_labels(self) -> dict[str, list[str]]:
        """For each key that is swept or differs, each entry's value in brief."""
        keys = self.entries[0].settings
        by_key = {key: differences.labels([entry.settings[key] for entry in self.entries]) for key in keys}
        if "branch_from" in by_key:
            by_key["branch_from"] = [
                self.origin_of(run) or path for run, path in zip(self.runs, by_key["branch_from"], strict=True)
            ]
        return by_key

    def trunk_of(self, run: Run) -> Run | None:
        """Its id finds a trunk that has been moved, and tells it from a later run in the same folder."""
        point = run.branch_point
        if point is None:
            return None
        candidates = [other for other in self.runs if other is not run and other.tracker_id == point.trunk_id]
        for other in candidates:  # A copy of a run has the same id.
            if other.folder.resolve() == point.trunk.resolve():
                return other
        return candidates[0] if candidates and point.trunk_id else None

    def origin_of(self, run: Run) -> str | None:
        if run.branch_point is None:
            return None
        trunk = self.trunk_of(run)
        return f"{trunk.name if trunk else run.branch_point.trunk.name}/checkpoint-{run.branch_point.step}"

    def remarks(self) -> list[str]:
        """How to read the ranking."""
        name = self.metric.name
        scored = [entry for entry in self.entries if entry.score]
        if not scored:
            return [f"No run has a finite {name} yet."]
        if scores.is_score(name):
            meaning = f"{'highest' if self.metric.greater_is_better else 'lowest'} {name}"
        else:
            meaning = f"last {name}, which is noisy and is not of held-out data"
        if len(self.entries) == 1:
            return [f"The score is the run's {meaning}."]
        remarks = [f"Ranked by each run's {meaning}."]
        if any(entry.run.state in CAN_GO_ON for entry in scored):
            remarks[0] += " An unfinished run has its score so far."
        if any(entry.run.state in _GIVEN_UP for entry in scored):
            remarks[0] += " Failed and pruned runs come last."
        if self.unequal_conditions:
            differing = ", ".join(self.unequal_conditions)
            remarks.append(f"Scores with different letters are not comparable. The runs differ in: {differing}.")
        return remarks

    def score_label(self, entry: Entry) -> str | None:
        """With its group's letter, where not all scores are comparable."""
        if entry.score is None or entry.group is None:
            return None
        label = scores.brief_number(entry.score.value)
        if self.unequal_conditions:
            rounds, letter = divmod(entry.group - 1, 26)
            label += f" ({chr(ord('a') + letter)}{rounds or ''})"
        return label


def read_study(
    folders: Sequence[Path], *, metric: str | None = None, all_of_training: bool = False, within_runs: bool = True
) -> Study:
    """`metric` is as the user spelled it. The charts need `all_of_training`, which is slower to read."""
    runs, sweeps = read_folders(folders, all_of_training=all_of_training, within_runs=within_runs)
    runs.sort(key=lambda run: differences.natural_order(run.name))
    chosen = scores.choose_metric(runs, sweeps, asked_for=metric)
    swept_keys = list(dict.fromkeys(key for sweep in sweeps for key in sweep.keys))
    entries = []
    for run, settings in zip(runs, differences.settings_that_differ(runs, swept_keys), strict=True):
        entries.append(Entry(run, score=scores.score_of(run, chosen), settings=settings))
    entries = _ranked(entries, chosen)
    unequal_conditions = _group_by_conditions([entry for entry in entries if entry.score], chosen)
    log_keys = {key for sweep in sweeps for key in sweep.log_keys}
    return Study(chosen, entries, swept_keys=swept_keys, log_keys=log_keys, unequal_conditions=unequal_conditions)


def _ranked(entries: list[Entry], metric: Metric) -> list[Entry]:
    def place(entry: Entry) -> tuple[bool, bool, float]:
        if entry.score is None:
            return True, False, 0.0
        value = entry.score.value
        return False, entry.run.state in _GIVEN_UP, -value if metric.greater_is_better else value

    entries = sorted(entries, key=place)
    places = [place(entry) for entry in entries]
    for entry, its_place in zip(entries, places, strict=True):
        entry.rank = places.index(its_place) + 1 if entry.score else None
    return entries


def _group_by_conditions(scored: list[Entry], metric: Metric) -> list[str]:
    """Give each entry its group, and return the conditions in which the groups differ."""
    groups: list[JsonObject] = []
    for entry in scored:
        conditions = scores.conditions(entry.run, metric)
        if conditions not in groups:
            groups.append(conditions)
        entry.group = groups.index(conditions) + 1
    return scores.unequal(groups)
