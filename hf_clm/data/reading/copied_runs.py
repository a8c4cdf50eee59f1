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


def file_lists_above(folder: DataPath) -> list[DataPath]:
    """The lists that runs keep of their files, in this folder and those above it."""
    return [file for above in (folder, *folder.parents)[:_DEEPEST_NESTING] for file in _lists_in(above)]


def is_named(path: DataPath, file_lists: list[DataPath]) -> bool:
    """Whether the file or folder is a run's. What else lies in the run's folder is a user's."""
    if path.name in (RECORD, MIRROR_INDEX, MIRROR_SCRATCH):
        return True
    for file_list in file_lists:
        name = "/".join(path.parts[len(file_list.parent.parts) :])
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
