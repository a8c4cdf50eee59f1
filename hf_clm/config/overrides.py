"""Reading config_overrides, which is a mapping or text such as "n_layer=2,n_embd=128"."""

import json
import re

from hf_clm.errors import UserError
from hf_clm.system.types import Json, JsonObject

# A comma starts the next pair only before a key, so that a value may be a JSON list or mapping.
_BETWEEN_PAIRS = re.compile(r",(?=\s*[\w.-]+\s*(?:=|$)|[\s,]*$)")
_CONSTANTS = {"none": None, "true": True, "false": False}


def parse(overrides: JsonObject | str | None) -> JsonObject:
    if not isinstance(overrides, str):
        return dict(overrides or {})
    parsed = {}
    for pair in _BETWEEN_PAIRS.split(overrides):
        pair = pair.strip(", ")
        if not pair:
            continue
        key, equals_sign, value = pair.partition("=")
        if not equals_sign:
            raise UserError(f'config_overrides must look like "n_layer=2,n_embd=128", not {overrides!r}.')
        parsed[key.strip()] = literal(value.strip())
    return parsed


def literal(text: str) -> Json:
    """The value that `text` spells, as JSON or as Python's None, True or False. Any other text stays text."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    try:
        return json.loads(text)
    except ValueError:
        return text
