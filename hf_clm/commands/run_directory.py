"""A run's relative paths start in the directory that it was started from, which need not be the user's now."""

import contextlib
import glob
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from hf_clm.commands.stored_run import StoredRun, key_of
from hf_clm.config.folder import DEFAULT_ROOT, folder_named_by
from hf_clm.system.types import Json

_KEYS_OF_PATHS = (
    "train_file",
    "validation_file",
    "dataset_name",
    "datasets",
    "model_name_or_path",
    "config_name",
    "tokenizer_name",
    "adapter_name_or_path",
    "chat_template",
    "chat_template_path",
    "cache_dir",
    "eval_metrics",
    "eval_tasks",
)


def directory_of(run: StoredRun) -> Path:
    """The run may have been moved, alone or with its project. So we take where most of its paths lead somewhere."""
    folder = Path(os.path.abspath(run.folder))
    as_named = folder_named_by(run.given) or DEFAULT_ROOT / folder.name
    candidates = []
    if not as_named.is_absolute():
        candidates += [parent for parent in (folder, *folder.parents) if parent / as_named == folder]
    if recorded := run.started.get("directory"):
        candidates.append(Path(recorded))
    candidates = [directory for directory in candidates if os.access(directory, os.X_OK)]
    paths = [path for key in _KEYS_OF_PATHS for path in _texts_in(run.given.get(key))]

    def paths_found_from(directory: Path) -> int:
        return sum(_exists(path, directory) for path in paths)

    return max([*candidates, Path.cwd()], key=paths_found_from)


@contextlib.contextmanager
def working_in(directory: Path, flags: Sequence[str]) -> Iterator[list[str]]:
    """Yields the user's flags, whose paths lead from there to where they led before."""
    if directory.samefile("."):
        yield list(flags)
        return
    flags = list(_with_absolute_paths(flags))
    with contextlib.chdir(directory):
        yield flags


def _with_absolute_paths(flags: Sequence[str]) -> Iterator[str]:
    key = ""
    for word in flags:
        flag, value = "", word
        if word.startswith("--"):
            name, equals_sign, value = word.partition("=")
            flag = name + equals_sign
            key = key_of(name)
        if value and key == "cache_dir":  # It need not exist yet.
            value = os.path.abspath(os.path.expanduser(value))
        elif value and _takes_paths(key):
            value = _absolute_in_flag(value)
        yield flag + value


def _takes_paths(key: str) -> bool:
    """Of the keys for one entry, those of a named evaluation set and of a source's path do."""
    return key in _KEYS_OF_PATHS or key.startswith("validation_file.") or key.endswith(".path")


def _absolute_in_flag(text: str) -> str:
    if text.startswith(("{", "[")):
        with contextlib.suppress(ValueError):  # The settings will say what is wrong with it.
            return json.dumps(_absolute(json.loads(text)))
    return _absolute(text)


def _absolute(value: Json) -> Json:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    if isinstance(value, dict) and "path" in value:
        return {**value, "path": _absolute(value["path"])}
    if isinstance(value, dict):
        return {name: _absolute(item) for name, item in value.items()}
    if isinstance(value, str) and _exists(value, Path.cwd()):
        return os.path.abspath(os.path.expanduser(value))
    return value


def _texts_in(value: Json) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _exists(path: str, directory: Path) -> bool:
    path = os.path.expanduser(path)
    return os.path.exists(directory / path) or any(glob.iglob(path, root_dir=directory, recursive=True))
