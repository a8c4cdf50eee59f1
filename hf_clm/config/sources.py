"""What `train_file` and `validation_file` may look like."""

import glob
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hf_clm.config.row_rules import columns_problems
from hf_clm.errors import UserError, raise_all, suggestion
from hf_clm.system import urls
from hf_clm.system.types import Json, JsonObject

PYTHON_STDLIB = "builtin:python-stdlib"
_ENTRY_KEYS = ("path", "weight", "name", "columns", "token_dtype")
_TOKEN_DTYPES = ("uint8", "uint16", "int32", "uint32", "int64")
_MEGATRON_SUFFIXES = (".idx", ".bin")  # Its pair of files may be named by their prefix.


@dataclass(frozen=True)
class Source:
    paths: tuple[str, ...]  # files, folders or globs
    name: str = ""
    weight: float | None = None
    columns: JsonObject | None = None  # in place of the options columns and text_column
    token_dtype: str | None = None  # in place of the option


def train_sources(value: str | list[Json]) -> list[Source]:
    """Paths alone are one source. A list with a mapping in it is a mix, with one source for each entry."""
    _check_urls(value, "train_file")
    entries = [value] if isinstance(value, str) else value
    _refuse_megatrons_blend(entries)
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
    _check_urls(value, "validation_file")
    if not isinstance(value, dict):
        return [Source(_paths(value, "validation_file"))]
    if not value:
        raise UserError("validation_file is an empty mapping. Name a path in it, or remove the key.")
    for name in value:
        if not re.fullmatch(r"[\w.-]+", str(name)):
            raise UserError(f"validation_file: the name {name!r} becomes part of a metric. Use letters, digits, _ . -")
    return [Source(_paths(paths, f"validation_file {name}"), name=str(name)) for name, paths in value.items()]


def missing_paths(key: str, sources: list[Source]) -> list[str]:
    """One problem for each path or glob that leads to nothing. `key` is the option that gave the sources.

    URLs are left to `missing_urls`, which one rank calls for all.
    """
    problems = []
    for source in sources:
        for path in source.paths:
            if not urls.is_url(path) and not _exists(path):
                problems.append(f"{key}: {_why_missing(path)}")
    return problems


def urls_in(value: Json) -> Iterator[str]:
    """Those in a setting, however it is laid out."""
    if urls.is_url(value):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from urls_in(item)


def missing_urls(key: str, value: Json) -> list[str]:
    """One problem for each URL that leads to nothing."""
    return [f"{key}: {_why_url_is_missing(url)}" for url in urls_in(value) if not _url_exists(url)]


def _refuse_megatrons_blend(entries: list[Json]) -> None:
    """Megatron's --data-path takes weights and prefixes in turn."""
    words = entries[0].split() if len(entries) == 1 and isinstance(entries[0], str) else entries
    if len(words) < 2 or len(words) % 2 or not all(re.fullmatch(r"\d*\.?\d+", str(word)) for word in words[::2]):
        return
    if not any(isinstance(entry, str) and _exists(entry) for entry in entries[::2]):  # A path may look like that.
        example = json.dumps({"path": words[1], "weight": float(words[0])}, default=str)
        raise UserError(f"train_file takes a weight within its source's entry. Write it as [{example}, …].")


def _check_urls(value: Json, key: str) -> None:
    """This comes before any other check, whose message might repeat a URL with a password in it."""
    raise_all([f"{key}: {problem}" for url in urls_in(value) if (problem := urls.problem_with(url))])


def _url_exists(url: str) -> bool:
    path = urls.data_path(url)
    if path.exists() or urls.matches(path) or urls.matches(urls.data_path(f"{url}.idx")):
        return True
    return any(urls.data_path(url + suffix).is_file() for suffix in _MEGATRON_SUFFIXES)


def _why_url_is_missing(url: str) -> str:
    if glob.has_magic(url):
        return f"no file matches {url}. Check the bucket and the path."
    return f"no such file or folder: {url}. Check the bucket and the path."


def _exists(path: str) -> bool:
    expanded = os.path.expanduser(path)
    if path == PYTHON_STDLIB or os.path.exists(expanded):
        return True
    if any(os.path.exists(expanded + suffix) for suffix in _MEGATRON_SUFFIXES):
        return True
    return any(glob.iglob(expanded, recursive=True)) or any(glob.iglob(f"{expanded}.idx", recursive=True))


def _why_missing(path: str) -> str:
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
    token_dtype = entry.get("token_dtype")
    if token_dtype is not None and token_dtype not in _TOKEN_DTYPES:
        raise UserError(f"{label}: token_dtype must be one of {', '.join(_TOKEN_DTYPES)}, not {token_dtype!r}.")
    name = str(entry.get("name", paths[0]))
    return Source(paths, name=name, weight=weight, columns=columns, token_dtype=token_dtype)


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
