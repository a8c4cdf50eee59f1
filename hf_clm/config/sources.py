"""What `train_file` and `validation_file` may look like."""

import glob
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_clm.errors import UserError, suggestion

PYTHON_STDLIB = "builtin:python-stdlib"


@dataclass(frozen=True)
class Source:
    paths: tuple[str, ...]
    name: str = ""
    weight: float | None = None


def train_sources(value: str | list) -> list[Source]:
    entries = [value] if isinstance(value, str) else value
    if all(isinstance(entry, str) for entry in entries):
        return [Source(_paths(entries, "train_file"))]
    sources = [_mixed(entry, f"train_file entry {number}") for number, entry in enumerate(entries, 1)]
    if len({source.weight is None for source in sources}) > 1:
        raise UserError("train_file: some entries have a weight and some do not. Give all of them one, or none.")
    names = [source.name for source in sources]
    if len(set(names)) < len(names):
        raise UserError(f'train_file: entries share a name ({", ".join(names)}). Give each its own "name".')
    return sources


def validation_sources(value: str | list | dict) -> list[Source]:
    if not isinstance(value, dict):
        return [Source(_paths(value, "validation_file"))]
    if not value:
        raise UserError("validation_file is an empty mapping. Name a path in it, or remove the key.")
    for name in value:
        if not re.fullmatch(r"[\w.-]+", str(name)):
            raise UserError(f"validation_file: the name {name!r} becomes part of a metric. Use letters, digits, _ . -")
    return [Source(_paths(paths, f"validation_file {name}"), str(name)) for name, paths in value.items()]


def missing_paths(key: str, sources: list[Source]) -> list[str]:
    problems = []
    for pattern in (path for source in sources for path in source.paths):
        path = os.path.expanduser(pattern)
        if pattern == PYTHON_STDLIB or os.path.exists(path) or next(glob.iglob(path, recursive=True), None):
            continue
        if "://" in pattern:
            problems.append(f"{key}: URLs are not read. Download the file, or use dataset_name for a hub data set.")
            continue
        folder = Path(path).parent
        hint = suggestion(Path(path).name, os.listdir(folder)) if os.access(folder, os.R_OK) and folder.is_dir() else ""
        what = "no file matches" if glob.has_magic(path) else "no such file or folder:"
        where = " Check the path." if os.path.isabs(path) else f" Relative paths start at {Path.cwd()}."
        problems.append(f"{key}: {what} {pattern}.{hint or where}")
    return problems


def _paths(value: Any, label: str) -> tuple[str, ...]:
    paths = [value] if isinstance(value, str | os.PathLike) else value
    if not isinstance(paths, list) or not paths or not all(isinstance(p, str | os.PathLike) and p for p in paths):
        raise UserError(f"{label} must be a path or a list of paths, not {value!r}.")
    return tuple(os.fspath(path) for path in paths)


def _mixed(entry: Any, label: str) -> Source:
    entry = {"path": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or "path" not in entry:
        raise UserError(f'{label} must be a path or {{"path": …, "weight": …, "name": …}}, not {entry!r}.')
    for key in entry.keys() - {"path", "weight", "name"}:
        raise UserError(f"{label}: unknown key {key!r}.{suggestion(str(key), ['path', 'weight', 'name'])}")
    paths, weight = _paths(entry["path"], f"{label}: path"), entry.get("weight")
    if weight is not None:
        try:
            weight = math.nan if isinstance(weight, bool) else float(weight)
        except (TypeError, ValueError):
            weight = math.nan
        if not 0 < weight < math.inf:
            raise UserError(f"{label}: weight must be a number above 0, not {entry['weight']!r}.")
    return Source(paths, str(entry.get("name", paths[0])), weight)
