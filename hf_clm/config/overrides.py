"""Reading config_overrides, which is a mapping or text such as "n_layer=2,n_embd=128"."""

import json
import re
from typing import Any

from hf_clm.errors import UserError

# A comma starts the next pair only before a key, so that a value may be a JSON list or mapping.
_BETWEEN_PAIRS = re.compile(r",(?=\s*[\w.-]+\s*(?:=|$)|[\s,]*$)")


def parse(overrides: dict[str, Any] | str | None) -> dict[str, Any]:
    if not isinstance(overrides, str):
        return dict(overrides or {})
    pairs = [part.strip(", ").partition("=") for part in _BETWEEN_PAIRS.split(overrides) if part.strip(", ")]
    if not all(sign for _, sign, _ in pairs):
        raise UserError(f'config_overrides must look like "n_layer=2,n_embd=128", not {overrides!r}.')
    return {key.strip(): literal(value.strip()) for key, _, value in pairs}


def literal(text: str) -> Any:
    try:
        return json.loads({"none": "null", "true": "true", "false": "false"}.get(text.lower(), text))
    except ValueError:
        return text
