"""Giving a value from a file or a flag the type that its option declares."""

import json
import math
import os
import re
import types
import typing
from decimal import Decimal, InvalidOperation
from enum import Enum
from typing import Any, Literal

from hf_clm.config.option import Option
from hf_clm.errors import suggestion

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "t": True, "y": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False, "f": False, "n": False}
_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
}
_LABELS = ("run_name", "project", "model_revision", "hub_revision")  # text that YAML may read as a number
_NO_FIT = object()


def alternatives(hint: Any) -> list[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return list(typing.get_args(hint)) if is_union else [hint]


def base_types(option: Option) -> list[Any]:
    return [bool if hint == Literal[False] else typing.get_origin(hint) or hint for hint in alternatives(option.type)]


def choices(option: Option) -> list[str]:
    found = list(option.metadata.get("choices", ()))
    for hint in alternatives(option.type):
        if typing.get_origin(hint) is Literal:
            found += [value for value in typing.get_args(hint) if isinstance(value, str)]
        elif isinstance(hint, type) and issubclass(hint, Enum):
            found += [member.value for member in hint]
    return list(dict.fromkeys(found))


def describe(option: Option) -> str:
    named = choices(option)
    kinds = [_NAMES[kind] for kind in base_types(option) if kind in _NAMES and not (named and kind is str)]
    return " or ".join(([f"one of {', '.join(named)}"] if named else []) + kinds) or "a mapping"


def convert(option: Option, value: Any) -> Any:
    """`value` in the option's type. Raises ValueError with the end of a sentence that starts with the key."""
    kinds, named = base_types(option), choices(option)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, Enum):
        value = value.value
    elif type(value).__name__ == "dtype":
        value = str(value).removeprefix("torch.")
    elif isinstance(value, tuple):
        value = list(value)
    if isinstance(value, bool) and bool not in kinds:
        # YAML reads `no` and `off` as false.
        value = next((word for word in named if word in ("no", "off") and not value), value)
    if isinstance(value, str):
        if "\0" in value:
            raise ValueError("must not hold a null character.")
        if value in named or value.lower() in named:
            return value if value in named else value.lower()
        if value in ("None", "null") and type(None) in kinds:
            return None
        if value.lstrip()[:1] in ("{", "[") and (list in kinds or dict in kinds):
            value = _json_or_text(value, may_be_text=str in kinds or list in kinds)
    if value is None and type(None) in kinds:
        return None
    for kind in (bool, int, float, dict, str, list):
        if kind in kinds and not (kind is str and named) and (result := _as(kind, value, option)) is not _NO_FIT:
            return _within_limits(option, result)
    hint = suggestion(value, named) if isinstance(value, str) else ""
    raise ValueError(f"must be {describe(option)}, not {_shown(value)}.{hint}")


def _as(kind: type, value: Any, option: Option) -> Any:
    if kind is bool:
        return _TRUTH.get(str(value).strip().lower(), _NO_FIT) if isinstance(value, str | int) else _NO_FIT
    if kind in (int, float):
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            return _NO_FIT
        try:
            number = Decimal(str(value).strip())
        except InvalidOperation:
            return _NO_FIT
        if not number.is_finite() or not math.isfinite(float(number)):
            return _NO_FIT
        whole = number == number.to_integral_value()
        return float(number) if kind is float else int(number) if whole else _NO_FIT
    if kind is str:
        is_label = isinstance(value, int | float) and option.name in _LABELS
        return str(value) if isinstance(value, str) or (is_label and not isinstance(value, bool)) else _NO_FIT
    if kind is dict:
        return (
            _typed_leaves(value, whole_numbers=option.name.endswith("_kwargs")) if isinstance(value, dict) else _NO_FIT
        )
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list):
        return _NO_FIT
    if list[str] in alternatives(option.type) and not all(isinstance(item, str) for item in items):
        return _NO_FIT
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]


def _typed_leaves(mapping: dict, whole_numbers: bool) -> dict:
    """Within a mapping no type is declared, so "true" and "1e-4" are read by their looks. "2024" may be a name."""

    def typed(value: Any) -> Any:
        if isinstance(value, dict):
            return _typed_leaves(value, whole_numbers)
        if whole_numbers and isinstance(value, str) and re.fullmatch(r"-?\d+", value):
            return int(value)
        if isinstance(value, str) and re.fullmatch(r"true|false|-?\d+\.\d+([eE][-+]?\d+)?|-?\d+[eE][-+]?\d+", value):
            return json.loads(value) if value in ("true", "false") else float(value)
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return {key: typed(value) for key, value in mapping.items()}


def _json_or_text(text: str, may_be_text: bool) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if may_be_text and not text.lstrip().startswith(('{"', '["', "[{")):
            return text
        raise ValueError(f"is malformed JSON ({error.msg}, at character {error.pos + 1}).") from None


def _within_limits(option: Option, value: Any) -> Any:
    limits = option.metadata
    if isinstance(value, int | float) and not isinstance(value, bool) and value != limits.get("off"):
        or_off = f", or {limits['off']} to turn it off" if "off" in limits else ""
        for name, broken in (
            ("at_least", value < limits.get("at_least", -math.inf)),
            ("above", value <= limits.get("above", -math.inf)),
            ("below", value >= limits.get("below", math.inf)),
        ):
            if broken:
                raise ValueError(f"must be {name.replace('_', ' ')} {limits[name]}{or_off}, not {value:g}.")
    return value


def _shown(value: Any) -> str:
    text = json.dumps(value, default=repr, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."
