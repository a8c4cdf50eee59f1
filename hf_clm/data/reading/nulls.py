"""Undoing what a columnar format does to nested values, so that a row reads as it does from JSON.

A table gives every object of a column the same keys and fills the absent ones with null, or it holds objects as
JSON text. A chat template would print both.
"""

import json
import math
from typing import Any

import pyarrow as pa

from hf_clm.data.reading.rows import MESSAGES


def restored(value: Any, stored_as: pa.DataType | None, is_decoded: bool = False) -> Any:
    """`stored_as` is None where the type is not known. `is_decoded` says that JSON text has been parsed already."""
    if value is None:
        return None
    if isinstance(stored_as, pa.JsonType):
        return value if is_decoded else json.loads(value)
    if isinstance(stored_as, pa.MapType):
        return {key: restored(item, stored_as.item_type, is_decoded) for key, item in dict(value).items()}
    if isinstance(value, dict):
        types = {field.name: field.type for field in stored_as} if isinstance(stored_as, pa.StructType) else {}
        return {key: restored(item, types.get(key), is_decoded) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):  # token ids are many, and need nothing
        return [restored(item, getattr(stored_as, "value_type", None), is_decoded) for item in value]
    return value


def needs_restoring(column: str, stored_as: pa.DataType) -> bool:
    """A message's own null keys are dropped in every format, except the content of one that calls a tool."""
    if column.strip().lower() == MESSAGES:
        return _depth(stored_as) > 1 or "tool_calls" in str(stored_as)
    return _depth(stored_as) > 0


def _depth(stored_as: pa.DataType) -> float:
    """How many objects may lie within each other."""
    if isinstance(stored_as, pa.JsonType | pa.MapType):
        return math.inf
    if isinstance(stored_as, pa.StructType):
        return 1 + max((_depth(field.type) for field in stored_as), default=0)
    return _depth(stored_as.value_type) if hasattr(stored_as, "value_type") else 0


def without_null_columns(record: dict[str, Any]) -> dict[str, Any]:
    """A row of nothing but nulls keeps them, so that its error can name its columns."""
    return {name: value for name, value in record.items() if value is not None} or record
