"""Finding a shape's columns among those that a row or a table has."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from hf_clm.config import row_shapes
from hf_clm.config.prompt_format import PromptFormat
from hf_clm.config.row_shapes import CONVERSATIONS, FORMATTED_KINDS, IDS, MESSAGES, TEXT, Shape
from hf_clm.errors import suggestion

MAX_LISTED_COLUMNS = 20  # in the message about a missing column
_MAX_SHOWN_NAME_CHARACTERS = 60
_PREFERENCE_COLUMNS = ("chosen", "rejected")
# These only make the example in an error one that the user can copy.
_USUAL_REQUESTS = ("instruction", "prompt", "question", "query", "problem", "input")
_USUAL_ANSWERS = ("output", "completion", "response", "answer", "solution", "target")


class Columns(NamedTuple):
    """A shape, and where a row has its columns."""

    shape: Shape
    names: dict[str, str]  # the row's name for each of the shape's columns that it has, with the required ones first
    fields: dict[str, str]  # the row's name for each field of prompt_format that it has

    @property
    def all_names(self) -> list[str]:
        return list(dict.fromkeys([*self.names.values(), *self.fields.values()]))


class ColumnFinder:
    """The shapes that a source's rows may have, and the names of their columns, as far as the settings say."""

    def __init__(
        self,
        kind: str | None,
        text_column: str | None,
        columns: Mapping[str, str | None],
        prompt_format: PromptFormat | None,
        raw_turns: bool,
    ) -> None:
        self.kind = kind
        self.text_column = text_column
        self.prompt_format = prompt_format
        self.renamed = dict(columns)  # None stands for a column that is not read.
        if text_column:
            self.renamed[text_column if text_column in (IDS, MESSAGES) else TEXT] = text_column

        named_shapes = row_shapes.shapes_named_by(self.renamed)
        self.is_shape_given = bool(named_shapes)
        self.shapes = list(row_shapes.RAW_SHAPES if raw_turns else row_shapes.SHAPES)
        if named_shapes:
            self.shapes = [shape for shape in self.shapes if shape.required == named_shapes[0].required]
        elif kind:
            self.shapes = [shape for shape in self.shapes if shape.kind == kind]
        elif prompt_format:
            self.shapes.sort(key=lambda shape: shape.kind not in FORMATTED_KINDS)

    def name_of(self, column: str) -> str:
        """The name that we look for."""
        return self.renamed.get(column) or column

    def required_names(self) -> list[str]:
        return [self.name_of(column) for shape in self.shapes for column in shape.required]

    def columns_by_name(self) -> dict[str, str]:
        """The column that each name stands for, by the name in lower case. A field of prompt_format counts as text."""
        fields = self.prompt_format.fields if self.prompt_format else ()
        columns = {field.lower(): TEXT for field in fields}
        for shape in self.shapes:
            columns |= {name.strip().lower(): column for column, name in self.wanted_names(shape).items()}
        return columns

    def find(self, names: Collection[object]) -> Columns | None:
        fitting = self.find_all(names)
        return fitting[0] if fitting else None

    def find_all(self, names: Collection[object]) -> list[Columns]:
        """Every shape that fits, with the one that wins first."""
        fitting = []
        for shape in self.shapes:
            if not all(find_column(names, self.name_of(column)) for column in shape.required):
                continue
            # Such conversations end before the answer, which is in the other two columns.
            if CONVERSATIONS in shape.required and not self.is_shape_given and _holds_preferences(names):
                continue
            found = {column: find_column(names, name) for column, name in self.wanted_names(shape).items()}
            present = {column: name for column, name in found.items() if name}
            fitting.append(Columns(shape, names=present, fields=self._find_fields(shape, present, names)))
        return fitting

    def missing_message(self, names: Iterable[object]) -> str:
        names = list(names)
        shown = [repr(name)[:_MAX_SHOWN_NAME_CHARACTERS] for name in names[:MAX_LISTED_COLUMNS]]
        found = f"Columns found: {', '.join(shown) or 'none'}."
        if self.text_column:
            return f"there is no column {self.text_column!r}. {found} Correct text_column."
        if self.is_shape_given:
            missing = self._first_missing(self.shapes[0], names)
            similar = suggestion(missing, [name for name in names if isinstance(name, str)])
            return f"there is no column {missing!r}. {found}{similar or ' Correct columns.'}"
        if self.kind not in (TEXT, IDS) and len(self.shapes) > 1 and _holds_preferences(names):
            return _preference_message(found)
        if self.kind:
            missing = " or ".join(repr(self._first_missing(shape, names)) for shape in self.shapes)
            return f"there is no column {missing}, which the rows before have. {found}"
        shapes = ", ".join(" with ".join(shape.required) for shape in self.shapes)
        return (
            f"the columns fit none of the row shapes: {shapes}. {found} "
            f"Set text_column for a text, or columns for other rows, as in {_likely_columns(names)}."
        )

    def wanted_names(self, shape: Shape) -> dict[str, str]:
        """A column keeps its own name, unless the user has given that name to another."""
        taken = {name.strip().lower() for name in self.renamed.values() if name}
        wanted = {}
        for column in shape.columns:
            if name := self.renamed.get(column):
                wanted[column] = name
            elif column not in self.renamed and column not in taken and column not in shape.on_request:
                wanted[column] = column
        return wanted

    def _find_fields(self, shape: Shape, present: dict[str, str], names: Collection[object]) -> dict[str, str]:
        if self.prompt_format is None or shape.kind not in FORMATTED_KINDS:
            return {}
        found = {field: present.get(field) or find_column(names, field) for field in self.prompt_format.fields}
        return {field: name for field, name in found.items() if name}

    def _first_missing(self, shape: Shape, names: Collection[object]) -> str:
        required = [self.name_of(column) for column in shape.required]
        return next((name for name in required if not find_column(names, name)), required[0])


def find_column(names: Collection[object], wanted: str) -> str | None:
    """`wanted` itself, or else the one name that differs from it only in case or in spaces around it."""
    if wanted in names:
        return wanted
    matches = [name for name in names if isinstance(name, str) and name.strip().lower() == wanted.lower()]
    return matches[0] if len(matches) == 1 else None


def present_columns(names: Collection[object], wanted: Iterable[str]) -> list[str]:
    found = [find_column(names, name) for name in wanted]
    return [name for name in found if name]


def _likely_columns(names: Collection[object]) -> str:
    requests = present_columns(names, _USUAL_REQUESTS) or ["question"]
    answers = present_columns(names, _USUAL_ANSWERS) or ["answer"]
    return f"{{instruction: {requests[0]}, output: {answers[0]}}}"


def _holds_preferences(names: Collection[object]) -> bool:
    return all(find_column(names, column) for column in _PREFERENCE_COLUMNS)


def _preference_message(found: str) -> str:
    return (
        f"chosen and rejected are for preference training, which hf-clm does not do. {found} To train on the chosen "
        "answers, set columns to {prompt: prompt, completion: chosen} with your name for the prompt, "
        "or to {messages: chosen} if that holds the whole chat."
    )
