"""What runs and their libraries leave among the data, when output_dir or cache_dir lies in the data's folder."""

import functools
import glob
import os
import re
from pathlib import Path

from hf_clm.data.reading import copied_runs
from hf_clm.system import sweep_record
from hf_clm.system.ownership import may_hold_a_run, written_by_a_run
from hf_clm.system.urls import DataPath, RemotePath

# A pattern for a folder's name, and the entries of which any one shows it to be a cache or a tracker's log.
_GENERATED_FOLDERS = {
    re.compile("hf-clm"): ("tokens-v1", "tokenizers", "usage", "arrays-v1", "remote-v1", "downloads-v1"),
    re.compile("(models|datasets)--.+"): ("refs", "snapshots", "blobs"),
    re.compile("[0-9a-f]{16,}"): ("dataset_info.json",),
    re.compile("wandb"): ("latest-run",),
    re.compile("xet"): ("logs",),
}
# No run's record lists its lock, a cache's tag, or a file that a kill left half written.
_GENERATED_FILE = re.compile(r"_lock|CACHEDIR\.TAG|_.+\.[0-9a-f]{8}\.partial")


class Generated:
    """It looks for runs above each folder only once, since a corpus may have a million files. Make one for a search."""

    def __init__(self) -> None:
        self._file_lists_above = functools.cache(copied_runs.file_lists_above)
        self._is_below_a_run = functools.cache(_is_below_a_run)
        self._has_folder = functools.cache(self.has)

    def has(self, path: DataPath) -> bool:
        """A run folder as a whole does not count as generated, since a user's files may lie in it too."""
        if copied_runs.is_named(path, self._file_lists_above(path.parent)):
            return True
        if path.is_dir():
            return _is_generated_folder(path)
        if _GENERATED_FILE.fullmatch(path.name):
            return True
        if isinstance(path, RemotePath):
            return path.name == sweep_record.FILE
        return (self._is_below_a_run(path.parent) and written_by_a_run(path)) or sweep_record.wrote(path)

    def has_match(self, pattern: DataPath, match: DataPath) -> bool:
        """Whether a glob's match is generated, or lies in a generated folder.

        The folders that the glob spells out are not asked about: the user chose them, and they may lie within a cache.
        """
        spelled_out = _names_before_wildcard(pattern)
        if len(match.parts) > spelled_out and self.has(match):
            return True
        return any(self._has_folder(folder) for folder in match.parents if len(folder.parts) > spelled_out)


def is_generated_match(pattern: DataPath, match: DataPath) -> bool:
    return Generated().has_match(pattern, match)


def _is_below_a_run(folder: Path) -> bool:
    folder = folder.absolute()
    return any(may_hold_a_run(above) for above in (folder, *folder.parents))


def _is_generated_folder(folder: DataPath) -> bool:
    for name_pattern, entries in _GENERATED_FOLDERS.items():
        if name_pattern.fullmatch(folder.name) and any(_is_there(folder / entry) for entry in entries):
            return not _is_there(folder / "state.json")  # A data set from save_to_disk is data, whatever its name.
    return False


def _is_there(path: DataPath) -> bool:
    return path.exists() if isinstance(path, RemotePath) else os.path.lexists(path)


def _names_before_wildcard(pattern: DataPath) -> int:
    for index, name in enumerate(pattern.parts):
        if glob.has_magic(name):
            return index
    return len(pattern.parts)
