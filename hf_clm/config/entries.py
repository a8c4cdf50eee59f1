"""Keys for one entry within an option's value, such as config_overrides.n_layer or train_file.code.weight."""

import copy
from collections.abc import Mapping

from hf_clm.config import files, overrides
from hf_clm.errors import UserError, suggestion
from hf_clm.system.types import Json, JsonObject

# The entries of these options' lists are mappings. A key finds one by its name, its path, or its place from 0.
LISTS_OF_MAPPINGS = ("train_file", "datasets")


def with_entry(given: Mapping[str, Json], key: str, value: Json) -> Json:
    """The whole value of the key's option, with that one entry set. None takes the entry out."""
    name, _, path = key.partition(".")
    whole = _whole_value(given, name)
    mapping, entry = _place(whole, path, key)
    if value is None:
        mapping.pop(entry, None)
    else:
        mapping[entry] = value
    return whole


def value_of(given: Mapping[str, Json], key: str) -> Json:
    """Of an option or of an entry. None where it is not set."""
    name, _, path = key.partition(".")
    if not path:
        return given.get(name)
    try:
        mapping, entry = _place(_whole_value(given, name), path, key)
    except UserError:
        return None
    return mapping.get(entry)


def _whole_value(given: Mapping[str, Json], name: str) -> Json:
    """A copy, as a mapping or a list also where the user gave text or a file."""
    value = given.get(name)
    if name == "config_overrides":
        value = overrides.parse(value)
    elif name in LISTS_OF_MAPPINGS:
        items = [value] if isinstance(value, str) else value or []
        value = [{"path": item} if isinstance(item, str) else item for item in items]
    elif name == "validation_file" and not isinstance(value, dict):
        value = {}  # Named sets take the place of the one without a name.
    else:
        value = files.mapping_of(given, name)
    return copy.deepcopy(value)


def _place(whole: Json, path: str, key: str) -> tuple[JsonObject, str]:
    """The mapping that holds the entry, and the entry's name in it. Mappings on the way are made as needed."""
    holder = whole
    if isinstance(whole, list):
        holder, path = _listed_mapping(whole, path, key)
    *outer_names, entry = path.split(".")
    for name in outer_names:
        if isinstance(holder, dict):
            holder = holder.setdefault(name, {})
    if not isinstance(holder, dict) or not all([*outer_names, entry]):
        raise UserError(f"{key} names no entry of a mapping. Give the whole value instead.")
    return holder, entry


def _listed_mapping(items: list[Json], path: str, key: str) -> tuple[Json, str]:
    """The item that the path starts with, and the rest of the path. An item's name may have dots in it."""
    by_name = {}
    for item in items:
        if isinstance(item, dict):
            by_name[str(item.get("name", item.get("path")))] = item
    by_place = {str(place): item for place, item in enumerate(items)}
    by_label = by_place | by_name
    for label in sorted(by_label, key=len, reverse=True):
        if path.startswith(f"{label}."):
            return by_label[label], path.removeprefix(f"{label}.")
    option = key.partition(".")[0]
    known = f"It has {', '.join(by_name)}." if by_name else "It is not set."
    advice = suggestion(path.rpartition(".")[0], by_name) or f" Write {option}.NAME.KEY."
    raise UserError(f"{key} names no entry of {option}. {known}{advice}")
