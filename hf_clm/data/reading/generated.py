"""What runs and their libraries leave among the data, when output_dir or cache_dir lies in the data's folder."""

import glob
import itertools
import os
import re
from pathlib import Path

from hf_clm.system.ownership import written_by_a_run

# A folder's name, and the entries that show it to be a cache or a tracker's log.
_FOLDERS = (
    (re.compile("hf-clm"), ("tokens-v1", "tokenizers")),
    (re.compile("(models|datasets)--.+"), ("refs", "snapshots", "blobs")),
    (re.compile("[0-9a-f]{16,}"), ("dataset_info.json",)),
    (re.compile("wandb"), ("latest-run",)),
    (re.compile("xet"), ("logs",)),
)
# Locks, marks and what a kill left half written, which no record lists.
_FILES = re.compile(r"_lock|CACHEDIR\.TAG|_.+\.[0-9a-f]{8}\.partial")


def is_generated(path: Path) -> bool:
    """A run's own folder is not, since a user's files may lie in it too."""
    if path.is_dir():
        if os.path.exists(path / "state.json"):  # from save_to_disk, whatever its name
            return False
        marks = [mark for name, marks in _FOLDERS if name.fullmatch(path.name) for mark in marks]
        return any(os.path.lexists(path / mark) for mark in marks)
    return bool(_FILES.fullmatch(path.name)) or written_by_a_run(path)


def is_generated_match(pattern: Path, match: Path) -> bool:
    """The folders that a glob spells out are the user's choice, and may lie within a cache."""
    spelled_out = len(list(itertools.takewhile(lambda part: not glob.has_magic(part), pattern.parts)))
    return any(is_generated(path) for path in (match, *match.parents) if len(path.parts) > spelled_out)
