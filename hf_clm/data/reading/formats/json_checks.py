"""What is wrong with a JSON row: a repeated key, too deep a nesting, or an end that comes too soon."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

from hf_clm.data.reading.rows import MAX_NESTING
from hf_clm.system.types import Json, JsonObject

# An object's keys and values in their order, with any key that is repeated.
Pairs: TypeAlias = list[tuple[str, Json]]

# The json module reports a cut-off escape or word, such as -Infinit, at its start and so this far from the end.
_LONGEST_TOKEN_CHARACTERS = 16


class RepeatedKey(ValueError):
    pass


def dict_of_unique_keys(pairs: Pairs) -> JsonObject:
    """Raises RepeatedKey, where the json module would keep the last value in silence."""
    result = dict(pairs)
    if len(result) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        repeated_key, _ = counts.most_common(1)[0]
        raise RepeatedKey(f"the key {repeated_key!r} occurs twice, so one value would be lost.")
    return result


def check_depth(value: Json, depth: int = 1) -> None:
    """Raises RecursionError, as the json module does where the nesting is deeper still."""
    if depth > MAX_NESTING:
        raise RecursionError
    items: Iterable[Json]
    if isinstance(value, dict):
        items = value.values()
    elif isinstance(value, list) and value and type(value[0]) is not int:  # Lists of ids are long, and are passed by.
        items = value
    else:
        return
    for item in items:
        if isinstance(item, dict | list):
            check_depth(item, depth + 1)


def problem_of(error: json.JSONDecodeError) -> str:
    """Some of the json module's messages lead up to a position, which ours give in another place."""
    return error.msg.removesuffix(" at").removesuffix(" starting")


def is_unterminated_string(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated")


def may_be_cut_off(error: json.JSONDecodeError, position: int, text_length: int) -> bool:
    """Whether more text might have made the JSON valid. `position` is that of the error within the text."""
    return position >= text_length - _LONGEST_TOKEN_CHARACTERS or is_unterminated_string(error)
