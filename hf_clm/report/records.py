"""Reading a run folder, also one that is being written."""

import json
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import disk
from ..errors import UserError
from ..metrics import STEP


@dataclass
class Run:
    name: str
    settings: dict[str, Any]
    given: set[str]
    ledger: dict[str, Any]
    finished: bool
    samples: list[dict[str, Any]]
    series: dict[str, tuple[array, array]] = field(default_factory=dict)  # steps and values; NaN where not finite
    evaluations: list[dict[str, Any]] = field(default_factory=list)

    def last(self, metric: str) -> float | None:
        value = self.series[metric][1][-1] if metric in self.series else math.nan
        return value if math.isfinite(value) else None


def read_run(folder: Path, name: str) -> Run:
    if not (folder / "metrics.jsonl").is_file() and not (folder / "run.json").is_file():
        inner = [path.parent.name for path in folder.glob("*/metrics.jsonl")]
        hint = f" Did you mean {folder / inner[0]}?" if inner else " Give the folder that the run's plan names."
        raise UserError(f"{folder} is not a run folder: it has no metrics.jsonl.{hint}")
    settings = _mapping(folder / "args.json")
    defaults = settings.pop("_defaults", {})
    settings.pop("_format_version", None)
    finished = _mapping(folder / "run.json").get("status") == "finished"
    run = Run(
        name,
        settings,
        settings.keys() - defaults.keys(),
        _mapping(folder / "ledger.json"),
        finished,
        list(_lines(folder / "samples.jsonl")),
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
    return run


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
