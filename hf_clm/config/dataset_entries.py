"""What `datasets`, TRL's list of data sets, may look like."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from hf_clm.errors import UserError, suggestion
from hf_clm.system.types import Json, JsonObject


@dataclass(frozen=True)
class Entry:
    """The first five fields are arguments of `datasets.load_dataset`."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str | list[str]] | None = None
    split: str = "train"
    columns: list[str] | None = None  # those to keep
    fraction: float | None = None  # its share of the rows


_KEYS = [field.name for field in dataclasses.fields(Entry)]


def parse(value: list[Json]) -> list[Entry]:
    entries = [_entry(item, f"datasets entry {number}") for number, item in enumerate(value, start=1)]
    fractions = [entry.fraction for entry in entries if entry.fraction is not None]
    if fractions and len(fractions) < len(entries):
        raise UserError("datasets: some entries have a fraction and some do not. Give all of them one, or none.")
    if fractions and not any(fractions):
        raise UserError("datasets: every fraction is 0, so there would be no rows. Raise one.")
    return entries


def problems(given: JsonObject) -> Iterator[str]:
    if not given.get("datasets"):
        return
    if "train_file" in given:
        yield "train_file and datasets both name the training data. Keep one of them."
    if "dataset_revision" in given:
        yield "dataset_revision belongs to dataset_name, and cannot serve each of datasets. Remove it."
    test_size = given.get("test_split_size")
    if test_size and test_size >= 1 and test_size != int(test_size):
        yield f"test_split_size must be a share below 1 or a whole number of rows, not {test_size:g}."
    has_fractions = any(entry.fraction is not None for entry in parse(given["datasets"]))
    if given.get("streaming") and (has_fractions or test_size):
        key = "fraction" if has_fractions else "test_split_size"
        yield f"{key} needs the number of rows, which a stream does not know. Remove it, or streaming."


def _entry(item: Json, label: str) -> Entry:
    if not isinstance(item, dict) or not item.get("path"):
        raise UserError(f'{label} must be a mapping with a path, as in {{"path": …, "split": …}}, not {item!r}.')
    for key in item:
        if key not in _KEYS:
            hint = suggestion(str(key), _KEYS) or f" It takes {', '.join(_KEYS)}."
            raise UserError(f"{label}: unknown key {key!r}.{hint}")
    entry = Entry(**{key: value for key, value in item.items() if value is not None})

    for key in ("path", "name", "data_dir", "split"):
        if not isinstance(getattr(entry, key), str | None):
            raise UserError(f"{label}: {key} must be text, not {item[key]!r}.")
    if entry.path == "pandas":
        raise UserError(f"{label}: path pandas reads pickles, which can run code. Save the table as Parquet.")
    if entry.columns is not None and not _is_list_of_text(entry.columns):
        raise UserError(f"{label}: columns must be a list of the names to keep, not {entry.columns!r}.")
    if entry.fraction is not None and not _is_share(entry.fraction):
        raise UserError(f"{label}: fraction must be a number of at least 0, not {entry.fraction!r}.")
    return entry


def _is_list_of_text(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def _is_share(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
