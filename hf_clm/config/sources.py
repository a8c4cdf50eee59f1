"""What `train_file` and `validation_file` may look like."""

import glob
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from hf_clm.config.row_rules import columns_problems
from hf_clm.errors import UserError, raise_all, suggestion
from hf_clm.system.types import Json, JsonObject

PYTHON_STDLIB = "builtin:python-stdlib"
_ENTRY_KEYS = ("path", "weight", "name", "columns")


@dataclass(frozen=True)
class Source:
    paths: tuple[str, ...]  # files, folders or globs
    name: str = ""
    weight: float | None = None
    columns: JsonObject | None = None  # in place of the options columns and text_column


def train_sources(value: str | list[Json]) -> list[Source]:
    """Paths alone are one source. A list with a mapping in it is a mix, with one source for each entry."""
    entries = [value] if isinstance(value, str) else value
    if all(isinstance(entry, str) for entry in entries):
        return [Source(_paths(entries, "train_file"))]

    sources = [_source_of_mix(entry, f"train_file entry {number}") for number, entry in enumerate(entries, start=1)]
    has_weight = [source.weight is not None for source in sources]
    if any(has_weight) and not all(has_weight):
        raise UserError("train_file: some entries have a weight and some do not. Give all of them one, or none.")
    names = [source.name for source in sources]
    if len(set(names)) < len(names):
        raise UserError(f'train_file: entries share a name ({", ".join(names)}). Give each its own "name".')
    return sources


def validation_sources(value: str | list[Json] | JsonObject) -> list[Source]:
    """Paths alone are one source. A mapping has one source for each name."""
    if not isinstance(value, dict):
        return [Source(_paths(value, "validation_file"))]
    if not value:
        raise UserError("validation_file is an empty mapping. Name a path in it, or remove the key.")
    for name in value:
        if not re.fullmatch(r"[\w.-]+", str(name)):
            raise UserError(f"validation_file: the name {name!r} becomes part of a metric. Use letters, digits, _ . -")
    return [Source(_paths(paths, f"validation_file {name}"), name=str(name)) for name, paths in value.items()]


def missing_paths(key: str, sources: list[Source]) -> list[str]:
    """One problem for each path or glob that leads to nothing. `key` is the option that gave the sources."""
    problems = []
    for source in sources:
        for path in source.paths:
            if not _exists(path):
                problems.append(f"{key}: {_why_missing(path)}")
    return problems


def _exists(path: str) -> bool:
    expanded = os.path.expanduser(path)
    if path == PYTHON_STDLIB or os.path.exists(expanded):
        return True
    return any(glob.iglob(expanded, recursive=True))


def _why_missing(path: str) -> str:
    if "://" in path:
        return "URLs are not read. Download the file, or use dataset_name for a hub data set."
    expanded = os.path.expanduser(path)
    cause = "no file matches" if glob.has_magic(expanded) else "no such file or folder:"
    return f"{cause} {path}.{_advice_on_missing(Path(expanded))}"


def _advice_on_missing(path: Path) -> str:
    if os.access(path.parent, os.R_OK) and path.parent.is_dir():
        similar_name = suggestion(path.name, os.listdir(path.parent))
        if similar_name:
            return similar_name
    if path.is_absolute():
        return " Check the path."
    return f" Relative paths start at {Path.cwd()}."


def _paths(value: Json, label: str) -> tuple[str, ...]:
    paths = [value] if isinstance(value, str | os.PathLike) else value
    if not isinstance(paths, list) or not paths or not all(_is_path(path) for path in paths):
        raise UserError(f"{label} must be a path or a list of paths, not {value!r}.")
    return tuple(os.fspath(path) for path in paths)


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and value != ""


def _source_of_mix(entry: Json, label: str) -> Source:
    if isinstance(entry, str):
        entry = {"path": entry}
    if not isinstance(entry, dict) or "path" not in entry:
        raise UserError(f'{label} must be a path or {{"path": …, "weight": …, "name": …}}, not {entry!r}.')
    for key in entry:
        if key not in _ENTRY_KEYS:
            raise UserError(f"{label}: unknown key {key!r}.{suggestion(str(key), _ENTRY_KEYS)}")
    paths = _paths(entry["path"], f"{label}: path")
    columns = entry.get("columns")
    if columns is not None:
        raise_all(columns_problems(columns, label=f"{label}: columns"))
    weight = _weight(entry.get("weight"), label)
    return Source(paths, name=str(entry.get("name", paths[0])), weight=weight, columns=columns)


def _weight(value: Json, label: str) -> float | None:
    if value is None:
        return None
    mistake = UserError(f"{label}: weight must be a number above 0, not {value!r}.")
    try:
        weight = float(value)
    except (TypeError, ValueError):
        raise mistake from None
    if isinstance(value, bool) or not 0 < weight < math.inf:
        raise mistake
    return weight
