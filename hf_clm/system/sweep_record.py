"""The record of a sweep, in its folder: what is swept, the score, and each trial. Its keys are a stored format."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hf_clm.errors import UserError, first_line
from hf_clm.system import disk
from hf_clm.system.types import JsonObject

FILE = "_hf-clm-sweep.json"
BEST_SETTINGS = "best.json"
FORMAT_VERSION = 1


@dataclass
class Trial:
    name: str  # of its run folder, within the sweep's
    values: JsonObject  # by swept key; None where the key is not set
    # A started trial is running, or was stopped and will go on.
    state: Literal["waiting", "started", "finished", "pruned", "failed"] = "waiting"
    error: str | None = None  # why it failed, in one line
    failed_with: str | None = None  # the digest of the settings at that time; with others, it is tried again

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
    best_digests: list[str] = field(default_factory=list)  # of each file of best settings that the sweep has written


def read(folder: Path) -> SweepRecord | None:
    """None if the folder holds no sweep."""
    path = folder / FILE
    if not os.path.lexists(path):
        return None
    try:
        return parse(path.read_bytes(), str(folder))
    except OSError as error:
        raise _not_whole(str(folder), error) from None


def parse(content: bytes, folder: str) -> SweepRecord:
    """`folder` is the path or URL that it came from."""
    try:
        stored = dict(json.loads(content))
        version = stored.pop("format_version")
        if version <= FORMAT_VERSION:
            trials = [Trial(**trial) for trial in stored.pop("trials")]
            return SweepRecord(**stored, trials=trials)
    except (ValueError, TypeError, KeyError) as error:
        raise _not_whole(folder, error) from None
    raise UserError(f"{folder} was written by a newer hf-clm (format {version}). Upgrade hf-clm.")


def _not_whole(folder: str, error: Exception) -> UserError:
    return UserError(
        f"{folder}/{FILE} is not a whole record of a sweep ({first_line(error)}). "
        "Restore it from a copy, or choose another output_dir."
    )


def holds_own_best_settings(folder: Path, record: SweepRecord) -> bool:
    """Whether the file is there, and as the sweep wrote it."""
    path = folder / BEST_SETTINGS
    return path.is_file() and disk.digest_of(path.read_text("utf-8", errors="replace")) in record.best_digests


def wrote(path: Path) -> bool:
    """Whether this is a sweep's record or its best settings, which a folder of data must not pass off as data."""
    if path.name != BEST_SETTINGS:
        return path.name == FILE
    record = read(path.parent)
    return record is not None and holds_own_best_settings(path.parent, record)


def write(folder: Path, record: SweepRecord) -> None:
    disk.write_json(folder / FILE, {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)})
