"""What JSON allows, and a row may not have."""

from collections import Counter
from typing import Any

from hf_clm.data.reading.rows import IDS, MAX_NESTING, MESSAGES, TEXT, Reading


class RepeatedKey(ValueError):
    pass


def is_read(key: str, reading: Reading) -> bool:
    """Whether a row's tokens can depend on this key's value."""
    own = (reading.text_column or TEXT).strip().lower()
    return key.strip().lower() in (own, IDS, "labels", "attention_mask", MESSAGES, "tools")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise RepeatedKey(f"the key {key!r} occurs twice, so one value would be lost.")
    return record


def check_depth(value: Any, depth: int = 1) -> None:
    if depth > MAX_NESTING:
        raise RecursionError
    if isinstance(value, dict | list):
        if isinstance(value, list) and value and type(value[0]) is int:
            return
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, dict | list):
                check_depth(item, depth + 1)
