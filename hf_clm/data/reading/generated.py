"""What runs and their libraries leave among the data, when output_dir or cache_dir lies in the data's folder."""

import glob
import os
import re
from pathlib import Path

from hf_clm.system import sweep_record
from hf_clm.system.ownership import written_by_a_run

# A pattern for a folder's name, and the entries of which any one shows it to be a cache or a tracker's log.
_GENERATED_FOLDERS = {
    re.compile("hf-clm"): ("tokens-v1", "tokenizers"),
    re.compile("(models|datasets)--.+"): ("refs", "snapshots", "blobs"),
    re.compile("[0-9a-f]{16,}"): ("dataset_info.json",),
    re.compile("wandb"): ("latest-run",),
    re.compile("xet"): ("logs",),
}
# No run's record lists its lock, a cache's tag, or a file that a kill left half written.
_GENERATED_FILE = re.compile(r"_lock|CACHEDIR\.TAG|_.+\.[0-9a-f]{8}\.partial")


def is_generated(path: Path) -> bool:
    """A run folder as a whole does not count as generated, since a user's files may lie in it too."""
    if path.is_dir():
        return _is_generated_folder(path)
    return bool(_GENERATED_FILE.fullmatch(path.name)) or written_by_a_run(path) or sweep_record.wrote(path)


def is_generated_match(pattern: Path, match: Path) -> bool:
    """Whether a glob's match is generated, or lies in a generated folder.

    The folders that the glob spells out are not asked about, since the user chose them. They may lie within a cache.
    """
    spelled_out = _names_before_wildcard(pattern)
    below_wildcard = [path for path in (match, *match.parents) if len(path.parts) > spelled_out]
    return any(is_generated(path) for path in below_wildcard)


def _is_generated_folder(folder: Path) -> bool:
    if os.path.exists(folder / "state.json"):  # A data set from save_to_disk is data, whatever its name.
        return False
    for name_pattern, entries in _GENERATED_FOLDERS.items():
        if name_pattern.fullmatch(folder.name) and any(os.path.lexists(folder / entry) for entry in entries):
            return True
    return False


def _names_before_wildcard(pattern: Path) -> int:
    for index, name in enumerate(pattern.parts):
        if glob.has_magic(name):
            return index
    return len(pattern.parts)
