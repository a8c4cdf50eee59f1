"""Reading a run folder, also one that is being written."""

import bisect
import json
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hf_clm.checkpoints.final_model import step_of_checkpoint
from hf_clm.errors import UserError
from hf_clm.system import disk, ownership
from hf_clm.system.metric_names import STEP
from hf_clm.system.types import JsonObject


@dataclass
class Series:
    """One metric over a run, in arrays since a long run logs millions of values. NaN stands for any not finite."""

    steps: array = field(default_factory=lambda: array("d"))
    values: array = field(default_factory=lambda: array("d"))


@dataclass
class Run:
    name: str
    status: str  # in words
    settings: JsonObject
    given_keys: set[str]  # the settings that the user gave
    ledger: JsonObject
    generations: list[JsonObject]  # the lines of samples.jsonl
    series: dict[str, Series] = field(default_factory=dict)  # by metric
    evaluations: list[JsonObject] = field(default_factory=list)
    totals: dict[str, int] = field(default_factory=dict)  # of a finished run, whose last steps may not be logged
    best_step: int | None = None  # set where the final model is an earlier checkpoint's

    def latest(self, metric: str) -> float | None:
        """A metric's last value, if it is finite. The scores are those of the model that the run saved."""
        if metric in self.totals:
            return self.totals[metric]
        series = self.series.get(metric, Series())
        end = len(series.steps)
        if self.best_step is not None and metric.startswith("eval/"):
            end = bisect.bisect_right(series.steps, self.best_step)
        if end == 0 or not math.isfinite(series.values[end - 1]):
            return None
        return series.values[end - 1]


def read_run(folder: Path, name: str) -> Run:
    _require_run_folder(folder)
    settings = _read_object(folder / "args.json")
    defaults = settings.pop("_defaults", {})
    settings.pop("_format_version", None)
    stored_status = _read_object(folder / "run.json").get("status")
    run = Run(
        name=name,
        status=_status_in_words(stored_status, settings),
        settings=settings,
        given_keys=settings.keys() - defaults.keys(),
        ledger=_read_object(folder / "ledger.json"),
        generations=_read_generations(folder),
    )
    for record in _read_log(folder / "metrics.jsonl"):
        _add_metrics(run, record)
    if stored_status == "finished":
        _add_ending(run, _read_object(folder / "trainer_state.json"))
    return run


def _require_run_folder(folder: Path) -> None:
    if (folder / "metrics.jsonl").is_file() or (folder / "run.json").is_file():
        return
    runs_inside = [path.parent for path in folder.glob("*/metrics.jsonl")]
    hint = f"Did you mean {runs_inside[0]}?" if runs_inside else "Give the folder that the run's plan names."
    raise UserError(f"{folder} is not a run folder: it has no metrics.jsonl. {hint}")


def _status_in_words(stored_status: str | None, settings: JsonObject) -> str:
    if stored_status is None:  # only a training job stores one
        return "evaluation only" if settings.get("do_train") is False else "not recorded"
    return "finished" if stored_status == "finished" else "not finished"


def _read_generations(folder: Path) -> list[JsonObject]:
    """A samples.jsonl that the folder's record does not list is the user's own file."""
    written = ownership.read(folder)
    if written.checksums and not written.owns("samples.jsonl"):
        return []
    return list(_read_log(folder / "samples.jsonl"))


def _add_metrics(run: Run, record: JsonObject) -> None:
    step = record[STEP]
    for metric, value in record.items():
        if value is None or type(value) in (int, float):  # the log has null for a value that is not finite
            if metric not in run.series:
                run.series[metric] = Series()
            series = run.series[metric]
            series.steps.append(step)
            series.values.append(math.nan if value is None else value)
    if "eval/loss" in record:
        run.evaluations.append(record)


def _add_ending(run: Run, trainer_state: JsonObject) -> None:
    if "global_step" not in trainer_state:
        return
    run.totals[STEP] = trainer_state["global_step"]
    if tokens := trainer_state["stateful_callbacks"].get("hf_clm", {}).get("tokens"):
        run.totals["train/tokens"] = tokens
    if trainer_state["global_step"] < trainer_state["max_steps"]:
        run.status += f" early, of {trainer_state['max_steps']:,} steps"
    if run.settings.get("load_best_model_at_end") and trainer_state["best_model_checkpoint"]:
        run.best_step = step_of_checkpoint(trainer_state["best_model_checkpoint"])
        run.status += f", with the model and scores of step {run.best_step:,}"


def _read_object(path: Path) -> JsonObject:
    """Empty if the file is missing or is no JSON object, so that the page shows what there is."""
    try:
        return dict(disk.read_json(path))
    except (OSError, ValueError, TypeError):
        return {}


def _read_log(path: Path) -> Iterator[JsonObject]:
    """The records that name their step."""
    if not path.exists():
        return
    with open(path, encoding="utf-8", errors="replace") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:  # the run is still writing this line
                continue
            if isinstance(record, dict) and type(record.get(STEP)) is int:
                yield record
