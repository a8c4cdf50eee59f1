"""Finding the run folders and sweeps below a folder, among any other files."""

import os
from collections.abc import Iterator
from pathlib import Path

from hf_clm.report.files import METRICS, read_object
from hf_clm.system import sweep_record
from hf_clm.system.run_files import SCRATCH, STEP_KEY
from hf_clm.system.types import JsonObject

_HEAD_BYTES = 2**16


def is_run(folder: Path) -> bool:
    """A file's name is not enough, since other tools write a run.json or a metrics.jsonl too."""
    if is_run_record(read_object(folder / "run.json")):
        return True
    # An evaluation leaves no run.json, and neither do our callbacks in a stock Trainer.
    if not os.path.isfile(folder / METRICS):
        return False
    try:
        with open(folder / METRICS, "rb") as file:
            first_line = file.readline(_HEAD_BYTES)
    except OSError:
        return False
    return first_line.startswith(b"{") and STEP_KEY in first_line


def is_run_record(content: JsonObject) -> bool:
    return isinstance(content.get("format_version"), int) and isinstance(content.get("identity"), dict)


def folders_below(top: Path) -> Iterator[Path]:
    """The folder and all below it, by name. A link counts only if it leads straight to a run or a sweep."""
    yield top
    try:
        with os.scandir(top) as entries:
            names = sorted(entry.name for entry in entries if _may_hold_runs(entry))
    except OSError:  # It is someone else's, or a run has just removed it.
        return
    for name in names:
        folder = top / name
        if not os.path.islink(folder):
            yield from folders_below(folder)
        elif is_run(folder) or os.path.isfile(folder / sweep_record.FILE):
            yield folder


def _may_hold_runs(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith(".") or SCRATCH.fullmatch(entry.name):
        return False
    return entry.is_dir(follow_symlinks=False) or (entry.is_symlink() and os.path.isdir(entry.path))
