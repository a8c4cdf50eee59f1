"""Reading a run folder, also one that is being written."""

import bisect
import json
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_clm.checkpoints.final_model import step_of_checkpoint
from hf_clm.errors import UserError
from hf_clm.system import disk, ownership
from hf_clm.system.metric_names import STEP


@dataclass
class Run:
    name: str
    settings: dict[str, Any]
    given: set[str]
    ledger: dict[str, Any]
    state: str  # in words
    samples: list[dict[str, Any]]
    series: dict[str, tuple[array, array]] = field(default_factory=dict)  # steps and values; NaN where not finite
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    totals: dict[str, int] = field(default_factory=dict)  # of a finished run, whose last steps may not be logged
    best_step: int | None = None  # where the final model is an earlier checkpoint's

    def last(self, metric: str) -> float | None:
        """The latest value. The scores are those of the model that the run saved."""
        if metric in self.totals:
            return self.totals[metric]
        steps, values = self.series.get(metric, ((), ()))
        end = len(steps)
        if self.best_step is not None and metric.startswith("eval/"):
            end = bisect.bisect_right(steps, self.best_step)
        return values[end - 1] if end and math.isfinite(values[end - 1]) else None


def read_run(folder: Path, name: str) -> Run:
    if not (folder / "metrics.jsonl").is_file() and not (folder / "run.json").is_file():
        inner = [path.parent.name for path in folder.glob("*/metrics.jsonl")]
        hint = f" Did you mean {folder / inner[0]}?" if inner else " Give the folder that the run's plan names."
        raise UserError(f"{folder} is not a run folder: it has no metrics.jsonl.{hint}")
    settings = _mapping(folder / "args.json")
    defaults = settings.pop("_defaults", {})
    settings.pop("_format_version", None)
    status = _mapping(folder / "run.json").get("status")
    if status is not None:
        state = "finished" if status == "finished" else "not finished"
    else:  # only a training job records it
        state = "evaluation only" if settings.get("do_train") is False else "not recorded"
    run = Run(
        name,
        settings,
        settings.keys() - defaults.keys(),
        _mapping(folder / "ledger.json"),
        state,
        list(_lines(folder / "samples.jsonl")) if _has_samples(folder) else [],
    )
    for record in _lines(folder / "metrics.jsonl"):
        step = record[STEP]
        for key, value in record.items():
            if value is None or type(value) in (int, float):
                steps, values = run.series.get(key) or run.series.setdefault(key, (array("d"), array("d")))
                steps.append(step)
                values.append(math.nan if value is None else value)
        if "eval/loss" in record:
            run.evaluations.append(record)
    if status == "finished":
        _add_ending(run, _mapping(folder / "trainer_state.json"))
    return run


def _has_samples(folder: Path) -> bool:
    """A file of that name may be the user's own."""
    written = ownership.read(folder)
    return written.owns("samples.jsonl") or not written.checksums


def _add_ending(run: Run, state: dict[str, Any]) -> None:
    if "global_step" not in state:
        return
    run.totals[STEP] = state["global_step"]
    if tokens := state["stateful_callbacks"].get("hf_clm", {}).get("tokens"):
        run.totals["train/tokens"] = tokens
    if state["global_step"] < state["max_steps"]:
        run.state += f" early, of {state['max_steps']:,} steps"
    if run.settings.get("load_best_model_at_end") and state["best_model_checkpoint"]:
        run.best_step = step_of_checkpoint(state["best_model_checkpoint"])
        run.state += f", with the model and scores of step {run.best_step:,}"


def _mapping(path: Path) -> dict[str, Any]:
    try:
        return dict(disk.read_json(path))
    except (OSError, ValueError, TypeError):
        return {}


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with open(path, encoding="utf-8", errors="replace") as file:
            for line in file:
                try:
                    record = json.loads(line)
                except ValueError:  # still being written
                    continue
                if isinstance(record, dict) and type(record.get(STEP)) is int:
                    yield record
