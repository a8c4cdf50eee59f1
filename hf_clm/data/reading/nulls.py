"""Undoing what a columnar format does to nested values, so that a row reads as it does from JSON.

A table gives every object of a column the same keys and fills the absent ones with null, or it holds objects as
JSON text. A chat template would print both.
"""

import json
import math

import pyarrow as pa

from hf_clm.config.row_shapes import TURN_COLUMNS
from hf_clm.system.types import Json, Row


def restore_row(row: Row, types: dict[str, pa.DataType], json_is_parsed: bool) -> Row:
    """`types` has the columns' types, as far as they are known. `datasets` parses JSON text itself; Arrow does not."""
    return {name: _restore(value, types.get(name), json_is_parsed) for name, value in row.items()}


def needs_restoring(column: str, stored_type: pa.DataType) -> bool:
    if column not in TURN_COLUMNS:
        return _object_depth(stored_type) > 0
    # Every format drops a message's own null keys, except a null content, which only a call of a tool may have.
    return _object_depth(stored_type) > 1 or "tool_calls" in str(stored_type)


def without_null_columns(row: Row) -> Row:
    """A row of nothing but nulls keeps them, so that its error can name its columns."""
    filled = {name: value for name, value in row.items() if value is not None}
    return filled or row


def _restore(value: Json, stored_type: pa.DataType | None, json_is_parsed: bool) -> Json:
    if value is None:
        return None
    if isinstance(stored_type, pa.JsonType):
        return value if json_is_parsed else json.loads(value)
    if isinstance(stored_type, pa.MapType):
        return {key: _restore(item, stored_type.item_type, json_is_parsed) for key, item in dict(value).items()}
    if isinstance(value, dict):
        types = _field_types(stored_type)
        return {key: _restore(item, types.get(key), json_is_parsed) for key, item in value.items() if item is not None}
    # Lists of token ids are passed by, since they are long and hold nothing to restore.
    if isinstance(value, list) and value and not isinstance(value[0], int):
        item_type = getattr(stored_type, "value_type", None)
        return [_restore(item, item_type, json_is_parsed) for item in value]
    return value


def _field_types(stored_type: pa.DataType | None) -> dict[str, pa.DataType]:
    if not isinstance(stored_type, pa.StructType):
        return {}
    return {field.name: field.type for field in stored_type}


def _object_depth(stored_type: pa.DataType) -> float:
    """How many objects may lie within each other."""
    if isinstance(stored_type, pa.JsonType | pa.MapType):
        return math.inf
    if isinstance(stored_type, pa.StructType):
        return 1 + max((_object_depth(field.type) for field in stored_type), default=0)
    if hasattr(stored_type, "value_type"):  # any of Arrow's kinds of list
        return _object_depth(stored_type.value_type)
    return 0
