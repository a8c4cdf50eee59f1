"""Reading the files of a run folder, also while the run writes them."""

import bisect
import json
import math
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hf_clm.system import disk
from hf_clm.system.metric_names import STEP
from hf_clm.system.types import JsonObject

METRICS = "metrics.jsonl"
_RECENT_LINES = 50


@dataclass
class Series:
    """One metric over a run, in arrays since a long run logs millions of values. NaN stands for any not finite."""

    steps: array = field(default_factory=lambda: array("d"))
    values: array = field(default_factory=lambda: array("d"))

    def at(self, step: int) -> float | None:
        """The value that was logged at this step, if there is one and it is finite."""
        index = bisect.bisect_right(self.steps, step) - 1
        if index < 0 or self.steps[index] != step or math.isnan(self.values[index]):
            return None
        return self.values[index]

    def until(self, step: int) -> "Series":
        end = bisect.bisect_right(self.steps, step)
        return Series(self.steps[:end], self.values[:end])


def read_object(path: Path) -> JsonObject:
    """Empty if the file is missing or is no JSON object, so that what there is can still be shown."""
    try:
        content = disk.read_json(path) if path.is_file() else {}
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def read_log(path: Path) -> Iterator[JsonObject]:
    return _records(_lines(path))


def read_series(path: Path, *, all_of_training: bool) -> dict[str, Series]:
    """By metric. Parsing takes most of the time, so the training logs can be limited to the recent ones."""
    lines = _lines(path) if all_of_training else _evaluations_and_recent(_lines(path))
    by_metric: dict[str, Series] = defaultdict(Series)
    for record in _records(lines):
        step = record[STEP]
        for metric, value in record.items():
            if value is None or type(value) in (int, float):  # The log has null for a value that is not finite.
                series = by_metric[metric]
                series.steps.append(step)
                series.values.append(value if value is not None and math.isfinite(value) else math.nan)
    return dict(by_metric)


def _lines(path: Path) -> Iterator[str]:
    if path.is_file():
        with open(path, encoding="utf-8", errors="replace") as file:
            yield from file


def _evaluations_and_recent(lines: Iterable[str]) -> Iterator[str]:
    recent: deque[str] = deque()
    for line in lines:
        recent.append(line)
        if len(recent) > _RECENT_LINES:
            earlier = recent.popleft()
            if '"eval/' in earlier:
                yield earlier
    yield from recent


def _records(lines: Iterable[str]) -> Iterator[JsonObject]:
    """Those that name their step."""
    for line in lines:
        try:
            record = json.loads(line)
        except ValueError:  # The run is still writing this line, or was killed while it did.
            continue
        if isinstance(record, dict) and type(record.get(STEP)) is int:
            yield record
