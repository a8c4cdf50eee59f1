"""The files of runs that were copied among the data: by `mirror_to`, or to object storage by hand."""

import contextlib
import functools
import json
import os
from pathlib import PurePosixPath

from hf_clm.system import urls
from hf_clm.system.run_files import RECORD
from hf_clm.system.urls import DataPath, RemotePath

MIRROR_INDEX = "_hf-clm-mirror.json"
MIRROR_SCRATCH = "_hf-clm-incoming"
_DEEPEST_NESTING = 4  # of a run's files below its folder


def belongs_to_a_copied_run(path: DataPath) -> bool:
    """Whether it is a file or a folder that the run's own list names. Other files in the run's folder are a user's."""
    if path.name in (RECORD, MIRROR_INDEX, MIRROR_SCRATCH):
        return True
    for folder in path.parents[:_DEEPEST_NESTING]:
        for file_list in _lists_in(folder):
            name = "/".join(path.parts[len(folder.parts) :])
            if name in _names_in(file_list, urls.stamp_of(file_list)):
                return True
    return False


def _lists_in(folder: DataPath) -> list[DataPath]:
    if isinstance(folder, RemotePath):
        return [folder / name for name in (MIRROR_INDEX, RECORD) if (folder / name).is_listed_file()]
    return [folder / MIRROR_INDEX] if os.path.isfile(folder / MIRROR_INDEX) else []


@functools.lru_cache(maxsize=64)
def _names_in(file_list: DataPath, _stamp: str) -> frozenset[str]:
    content = b""
    with contextlib.suppress(OSError):
        content = file_list.read_bytes()
    files: list[str] = []
    for entry in content.splitlines() if file_list.name == RECORD else [content]:
        with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
            stored = json.loads(entry)
            files += map(str, [*stored.get("files", ()), *stored.get("loose", ())])
    return frozenset(files).union(str(folder) for file in files for folder in PurePosixPath(file).parents)
