"""What the user should know of how a source's rows are read: columns that are left aside, and settings that idle."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hf_clm.config import row_shapes
from hf_clm.config.row_shapes import (
    CONVERSATIONS,
    FORMATTED_KINDS,
    HISTORY,
    IDS,
    INPUT,
    INSTRUCTION,
    LABELS,
    MESSAGES,
    PROMPT,
    SYSTEM,
)
from hf_clm.data.reading.chats import check_format
from hf_clm.data.reading.columns import Columns, find_column, present_columns
from hf_clm.data.reading.inputs import Input
from hf_clm.data.reading.rows import IGNORED, Reading
from hf_clm.data.reading.settling import Settled
from hf_clm.data.reading.values import decoded, list_of
from hf_clm.errors import UserError, suggestion

_MAX_SEARCHED_ROWS = 20_000  # for a column that the settings name, and that the first row lacks
# For each column of ours, the names under which data sets often have it.
_USUAL_NAMES = {SYSTEM: (SYSTEM, "system_prompt", "system_message"), INPUT: ("context",)}
_MASKS = ("completion_mask", "assistant_masks")


class Use(NamedTuple):
    """What a setting, or a part of one, does for one source."""

    setting: str
    problem: str | None  # why it does nothing there
    is_certain: bool = True


class ShapeReview:
    def __init__(self, settled: Settled) -> None:
        self.inputs = settled.inputs
        self.reading = settled.reading
        self.finder = settled.first_rows.reading.finder  # It has yet to know the kind, and so finds every shape.
        self.row = settled.first_rows.first_row or {}
        self.names = settled.first_rows.table_columns or list(self.row)
        # The row decides the shape, but a table's first row lacks the columns that are null in it.
        of_row = self.finder.find(self.row)
        fitting = [columns for columns in self.finder.find_all(self.names) if of_row and columns.shape == of_row.shape]
        self.columns = fitting[0] if fitting else None  # None for plain text

    def check(self, label: str) -> None:
        """Raise for a prompt_format that fits none of the rows, which skip_bad_rows should not hide."""
        if self.columns and self.reading.prompt_format and self.reading.kind in FORMATTED_KINDS:
            try:
                check_format(dict.fromkeys(self.names) | self.row, self.columns)
            except ValueError as error:
                raise UserError(f"{label}: {error}") from None

    def reading_as_it_applies(self) -> Reading:
        """Without the settings that say nothing of these rows, so that the source keeps its token store."""
        reading = self.reading
        if reading.kind not in FORMATTED_KINDS:
            reading = dataclasses.replace(reading, prompt_format=None)
        own_columns = self.columns.shape.columns if self.columns else ()
        entries = tuple((column, name) for column, name in reading.columns if column in own_columns)
        return dataclasses.replace(reading, columns=entries)

    def is_new_shape(self) -> bool:
        """Whether the first row is a chat, and not `messages` with roles."""
        if self.columns is None or self.reading.kind != MESSAGES:
            return self.reading.kind in FORMATTED_KINDS
        if self.finder.is_shape_given and not self.reading.text_column:
            return True
        if CONVERSATIONS in self.columns.names:
            return True
        try:
            turns = list_of(self.row[self.columns.names[MESSAGES]], MESSAGES)
            first_turn = decoded(turns[0], MESSAGES)  # A table may hold each turn as JSON text.
        except (ValueError, IndexError):
            return False
        return isinstance(first_turn, dict) and first_turn.get("role") is None and first_turn.get("from") is not None

    def notes(self) -> list[str]:
        if self.columns is None:
            return []
        return [*self._other_shapes(self.columns), *self._unread_columns(self.columns)]

    def uses_of_settings(self) -> list[Use]:
        reading = self.reading
        uses = []
        if reading.prompt_format:
            problem = f"prompt_format needs rows with an instruction or a prompt, and these have {reading.kind}."
            uses.append(Use("prompt_format", problem=None if reading.kind in FORMATTED_KINDS else problem))
        if reading.columns:
            uses.append(Use("columns", problem=None if self.columns else "columns is set, and plain text has none."))
        return uses + (self._uses_of_named_columns(self.columns) if self.columns else [])

    def _uses_of_named_columns(self, columns: Columns) -> list[Use]:
        """A row may lack an optional column, so a mistyped name would otherwise go unnoticed."""
        settings_by_name = {name: "columns" for _, name in self.reading.columns if name}
        if self.finder.prompt_format and columns.shape.kind in FORMATTED_KINDS:
            fields = self.finder.prompt_format.fields
            settings_by_name |= {field: "prompt_format" for field in fields if field not in columns.shape.columns}
        absent = {name for name in settings_by_name if not find_column(self.names, name)}
        is_certain = _discard_those_in_later_rows(absent, self.inputs, self.reading)

        rows = "no row" if is_certain else f"none of the first {_MAX_SEARCHED_ROWS:,} rows"
        uses = []
        for name, setting in settings_by_name.items():
            similar = suggestion(name, map(str, self.names))
            problem = f"{setting} names the column {name!r}, which {rows} has.{similar}" if name in absent else None
            uses.append(Use(f"the column {name}", problem=problem, is_certain=is_certain))
        return uses

    def _other_shapes(self, columns: Columns) -> Iterator[str]:
        for other in self.finder.find_all(self.names):
            if other.shape != columns.shape:
                yield (
                    f"the rows are read as {_name(columns)}, and also have {_name(other)}. "
                    f"To choose, set columns to {row_shapes.naming(other.shape)} or {row_shapes.naming(columns.shape)}."
                )

    def _unread_columns(self, columns: Columns) -> Iterator[str]:
        """Other columns are left aside without a word, but these often belong to what the model should see."""
        shape = columns.shape
        unread = [name for name in self.names if name not in columns.all_names]
        required = ", ".join(f"{column}: {columns.names[column]}" for column in shape.required)
        for column, usual_names in _USUAL_NAMES.items():
            if column in shape.columns and column not in columns.names and column not in self.finder.renamed:
                for name in present_columns(unread, usual_names):
                    yield f"the column {name} is not read. To read it, set columns to {{{required}, {column}: {name}}}."
        if shape.kind == PROMPT:
            for name in present_columns(unread, (INPUT, HISTORY)):
                yield f"the column {name} is not read. It would be in rows of {INSTRUCTION}, which columns can choose."
            for name in present_columns(unread, ("label",)):
                yield f"the column {name} is not read, so every completion is trained on, good or bad."
        if shape.kind == IDS and LABELS not in columns.names:
            for name in present_columns(unread, _MASKS):
                yield f"the column {name} is not read. To leave tokens out of the loss, give labels with {IGNORED}."


def idle_settings(uses_by_label: Sequence[tuple[str, Use]]) -> list[str]:
    """A problem for each setting that does nothing for any source. One that serves only some is as it should be."""
    in_use = {use.setting for _, use in uses_by_label if use.problem is None or not use.is_certain}
    problems: dict[str, str] = {}
    for label, use in uses_by_label:
        if use.setting not in in_use:
            problems.setdefault(use.setting, f"{label}: {use.problem} Correct the setting, or remove it.")
    return list(problems.values())


def _name(columns: Columns) -> str:
    return " with ".join(columns.shape.required)


def _discard_those_in_later_rows(absent: set[str], inputs: Sequence[Input], reading: Reading) -> bool:
    """Returns whether the search came to an end, and was not given up."""
    # Without a kind, ids too are read row by row, which shows their columns.
    reading = dataclasses.replace(reading, kind=None, looks_ahead=True)
    rows_seen = 0
    for data_input in inputs:
        if not absent:
            break
        for chunk in data_input.chunks(reading, cursor=None):
            rows = chunk.parse()
            for names in [rows.table_columns] if rows.table_columns else rows.found:
                absent -= {name for name in absent if find_column(names, name)}
            if rows.table_columns or not absent:
                break
            rows_seen += len(rows.numbers) + len(rows.bad)
            if rows_seen >= _MAX_SEARCHED_ROWS:
                return False
    return True
