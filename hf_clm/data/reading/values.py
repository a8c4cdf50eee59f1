"""Checks of the single values in a row. Each raises ValueError with what is wrong."""

import json
import math
from decimal import Decimal

import numpy as np

from hf_clm.system.types import Json

NOT_UTF8 = "this is not valid UTF-8. Save the file as UTF-8."

_MAX_SHOWN_VALUE_CHARACTERS = 40
_PIECE_CHARACTERS = 1 << 16


def check_unicode(text: str) -> None:
    """Raise ValueError for a lone surrogate, which is also what an invalid byte is decoded to."""
    if text.isascii():
        return
    try:
        # The text is encoded in pieces, since encoding takes up to 4 bytes a character.
        for start in range(0, len(text), _PIECE_CHARACTERS):
            text[start : start + _PIECE_CHARACTERS].encode()
    except UnicodeEncodeError:
        raise ValueError(NOT_UTF8) from None


def describe(value: Json) -> str:
    text = json.dumps(value, default=str, skipkeys=True)
    if len(text) > _MAX_SHOWN_VALUE_CHARACTERS:
        return text[:_MAX_SHOWN_VALUE_CHARACTERS] + "…"
    return text


def as_json_type(value: Json) -> Json:
    """Rows from pandas hold arrays for lists and NaN for null, and those from Python may hold tuples."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, float) and math.isnan(value):
        return None
    return value


def is_blank(value: Json) -> bool:
    """Whether the value is one of the ways in which the formats say "none"."""
    value = as_json_type(value)
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, list | dict) and not value)


def text_of(value: Json, name: str) -> str:
    """A number or a truth value counts as the text that JSON has for it."""
    if type(value) is not str:
        value = as_json_type(value)
    if isinstance(value, str):
        check_unicode(value)
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, Decimal):
        return str(value)
    raise ValueError(f"{name} must be a string, not {describe(value)}.")


def decoded(value: Json, name: str) -> Json:
    """A list or an object, which a cell of a table may hold as JSON text. None for a blank one."""
    if not isinstance(value, str):
        return as_json_type(value)
    if is_blank(value):
        return None
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        is_pythons = value.lstrip("[ ").startswith(("{'", "('", "'"))
        advice = " It is as Python prints it. Write it with json.dumps." if is_pythons else ""
        raise ValueError(f"{name} is text, and not valid JSON: {describe(value)}.{advice}") from None


def list_of(value: Json, name: str) -> list[Json]:
    """A list, also from JSON text. A lone object counts as a list of one, and a blank value as an empty one."""
    value = decoded(value, name)
    if isinstance(value, list):
        return value
    if is_blank(value):
        return []
    if isinstance(value, dict):
        return [value]
    raise ValueError(f"{name} must be a list, not {describe(value)}.")
