"""Where in `mirror_to` a run goes: under the name of its folder, so that many runs can share the setting."""

import os
from pathlib import Path

from hf_clm.checkpoints.mirror.index import is_inner_name
from hf_clm.checkpoints.mirror.object_storage import objects_at
from hf_clm.checkpoints.mirror.storage import Folder, Storage
from hf_clm.errors import UserError
from hf_clm.system import urls


def root(mirror_to: str) -> Storage:
    if urls.is_url(mirror_to):
        return objects_at(mirror_to.rstrip("/"))
    path = Path(mirror_to).expanduser()
    return Folder(path, anchor=Path(os.path.abspath(path)).parent)


def of_folder(mirror_to: str, folder: Path, run_name: str | None = None) -> Storage:
    """For the folder of a run or a sweep. A run_name with slashes counts whole."""
    absolute = Path(os.path.abspath(folder))
    is_named_by_it = run_name and is_inner_name(run_name) and absolute.as_posix().endswith(f"/{run_name}")
    storage = root(mirror_to).below(str(run_name) if is_named_by_it else absolute.name)
    if isinstance(storage, Folder):
        here, there = folder.resolve(), storage.path.resolve()
        if there.is_relative_to(here) or here.is_relative_to(there):
            raise UserError(f"mirror_to: the mirror {storage} would overlap {folder}. Choose a folder on another disk.")
    return storage
