"""Checks of the settings that say how rows are read."""

from collections.abc import Iterator, Set

from hf_clm.config.prompt_format import PromptFormat
from hf_clm.config.row_shapes import FORMATTED_KINDS, HISTORY, SHAPES, shapes_named_by
from hf_clm.errors import suggestion
from hf_clm.system.types import Json, JsonObject

_COLUMNS = list(dict.fromkeys(column for shape in SHAPES for column in shape.columns))
_REQUIRED_COLUMNS = {column for shape in SHAPES for column in shape.required}


def problems(given: JsonObject, covered: Set[str]) -> Iterator[str]:
    if given.get("columns") and given.get("text_column"):
        yield "columns and text_column both name the columns to read. Keep one of them."
    if given.get("columns"):
        yield from columns_problems(given["columns"], label="columns")
    if given.get("prompt_format") is not None:
        yield from _prompt_format_problems(given)


def columns_problems(columns: Json, label: str) -> list[str]:
    """`label` says where the user wrote the mapping."""
    if not isinstance(columns, dict):
        return [f"{label} must be a mapping such as {{instruction: question, output: answer}}, not {columns!r}."]
    found = list(_entry_problems(columns)) or list(_shape_problems(columns))
    return [f"{label}: {problem}" for problem in found]


def _entry_problems(columns: JsonObject) -> Iterator[str]:
    for column, name in columns.items():
        if column not in _COLUMNS and name in _COLUMNS:
            yield f"unknown key {column!r}. Our name comes first and yours second, as in {{{name}: {column}}}."
        elif column not in _COLUMNS:
            advice = suggestion(str(column), _COLUMNS) or f" The keys are {', '.join(_COLUMNS)}."
            yield f"unknown key {column!r}.{advice}"
        elif name is None and column in _REQUIRED_COLUMNS:
            yield f"{column} cannot be left out with null. Name the columns that are to be read."
        elif name is not None and not (isinstance(name, str) and name.strip()):
            yield f"{column} must be the name of one column, not {name!r}. Put a number in quotes."


def _shape_problems(columns: JsonObject) -> Iterator[str]:
    """Entries of null only leave columns out, so they need no shape."""
    named = {column: name for column, name in columns.items() if name is not None}
    if not named:
        return
    shapes = shapes_named_by(named)
    if not shapes:
        fitting = [shape for shape in SHAPES if named.keys() <= set(shape.columns)] or SHAPES
        choices = ", or ".join(" and ".join(shape.required) for shape in fitting)
        yield f"it must also name the shape's own columns, even where the names are ours: {choices}."
        return
    shape = shapes[0]
    own = " and ".join(shape.required)
    for column in shape.required:
        if column not in named:
            yield f"{own} go together, and {column} is missing. Add it, even if it is {{{column}: {column}}}."
    for column in named:
        if column not in shape.columns:
            yield f"{column} is no column of rows with {own}. Remove it."
    names = list(named.values())
    for name in dict.fromkeys(names):
        if names.count(name) > 1:
            yield f"the column {name!r} is named twice. Keep one of them."


def _prompt_format_problems(given: JsonObject) -> Iterator[str]:
    fields = PromptFormat.parse(given["prompt_format"]).fields
    if not fields:
        yield "prompt_format has no field, so every prompt would be the same. Add one, such as {instruction}."
    if HISTORY in fields:
        yield f"prompt_format cannot lay out {{{HISTORY}}}. Use a chat template for rows of several turns."
    shapes = shapes_named_by(given.get("columns") or {})
    if given.get("text_column") or (shapes and shapes[0].kind not in FORMATTED_KINDS):
        key = "text_column" if given.get("text_column") else "columns"
        yield f"prompt_format is for rows with an instruction or a prompt, and {key} chooses others. Keep one of them."
