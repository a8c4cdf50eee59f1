"""The record of a sweep, in its folder: what is swept, the score, and each trial. Its keys are a stored format."""

import dataclasses
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hf_clm.errors import UserError, first_line
from hf_clm.system import disk
from hf_clm.system.types import JsonObject

FILE = "_hf-clm-sweep.json"
FORMAT_VERSION = 1


@dataclass
class Trial:
    name: str  # of its run folder, within the sweep's
    values: JsonObject  # by swept key; None where the key is not set
    # A started trial is running, or was stopped and will go on.
    state: Literal["waiting", "started", "finished", "pruned", "failed"] = "waiting"
    error: str | None = None  # why it failed, in one line

    @property
    def has_ended(self) -> bool:
        return self.state in ("finished", "pruned", "failed")


@dataclass
class SweepRecord:
    metric: str  # a name in metrics.jsonl
    greater_is_better: bool
    keys: list[str]  # all that have been swept here
    log_keys: list[str] = field(default_factory=list)  # those that are drawn on a logarithmic scale
    trials: list[Trial] = field(default_factory=list)
    base: JsonObject = field(default_factory=dict)  # the settings that the trials share, without any secret
    best_digests: list[str] = field(default_factory=list)  # of each file of best settings that the sweep has written


def read(folder: Path) -> SweepRecord | None:
    """None if the folder holds no sweep."""
    path = folder / FILE
    if not os.path.lexists(path):
        return None
    try:
        stored = dict(disk.read_json(path))
        version = stored.pop("format_version")
        if version <= FORMAT_VERSION:
            trials = [Trial(**trial) for trial in stored.pop("trials")]
            return SweepRecord(**stored, trials=trials)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"{path} is not a whole record of a sweep ({first_line(error)}). "
            "Restore it from a copy, or choose another output_dir."
        ) from None
    raise UserError(f"{folder} was written by a newer hf-clm (format {version}). Upgrade hf-clm.")


def write(folder: Path, record: SweepRecord) -> None:
    disk.write_json(folder / FILE, {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)})
