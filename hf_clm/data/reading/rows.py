"""What every format hands on: chunks of rows, each row with its number, reduced to the column that we train on."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hf_clm.data.reading.row_size import out_of_memory_named
from hf_clm.system.types import Json, JsonObject, Row

# The kinds of row. Each is also the name of the column that holds it.
TEXT = "text"
IDS = "input_ids"
MESSAGES = "messages"
PROMPT = "prompt"  # with a completion, both as text or both as turns
INSTRUCTION = "instruction"  # with an output
# The columns that may accompany ids or messages.
LABELS = "labels"
MASK = "attention_mask"
TOOLS = "tools"

IGNORED = -100  # the label of a token that is not predicted
MAX_NESTING = 200
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels."
NOT_UTF8 = "this is not valid UTF-8. Save the file as UTF-8."
MAX_LISTED_COLUMNS = 20  # in the message about a missing column

_MAX_SHOWN_NAME_CHARACTERS = 60
_MAX_SHOWN_VALUE_CHARACTERS = 40
_PIECE_CHARACTERS = 1 << 16

# A place in an input; None is the start. Token stores and checkpoints hold cursors, so their forms are fixed.
Cursor: TypeAlias = Json
# A row's ids, labels and mask. This must stay a plain tuple, since its pickle enters the digest of a data set object.
IdRow: TypeAlias = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]


class Column(NamedTuple):
    """The column that we train on."""

    kind: str
    name: str


@dataclass(frozen=True)
class Reading:
    """How to read a source. `kind` is None until the first rows have shown it.

    The repr names a trained tokenizer in the cache, so the fields in it keep their names, and new ones stay out of it.
    """

    kind: str | None = None
    text_column: str | None = None
    text_split: str = "file"
    restores_json: bool = field(default=False, repr=False)  # whether to undo what a table did to nested values
    looks_ahead: bool = field(default=False, repr=False)  # whether the rows will be read again
    chunk_bytes: int = 2 << 20
    # Unless bad rows are skipped, a reader need not find the end of a row that is past the limit.
    skip_bad_rows: bool = field(default=False, repr=False)
    # Whether messages are handed on unchanged, as the tuple (messages, tools), for a stored run that began so.
    raw_turns: bool = field(default=False, repr=False)

    def choose_column(self, names: Collection[object]) -> Column | None:
        if self.text_column:
            kind = self.text_column if self.text_column in (IDS, MESSAGES) else TEXT
            name = find_column(names, self.text_column)
            return Column(kind, name) if name else None
        possible_kinds = (self.kind,) if self.kind else (IDS, MESSAGES, TEXT)
        for kind in possible_kinds:
            if name := find_column(names, kind):
                return Column(kind, name)
        return None

    def missing_column_message(self, names: Iterable[object]) -> str:
        shown = [repr(name)[:_MAX_SHOWN_NAME_CHARACTERS] for name in list(names)[:MAX_LISTED_COLUMNS]]
        listed = ", ".join(shown) or "none"
        if self.text_column:
            return f"there is no column {self.text_column!r}. Columns found: {listed}. Correct text_column."
        if self.kind:
            return f"there is no column {self.kind!r}, which the rows before have. Columns found: {listed}."
        return f"no column is named text, input_ids or messages. Columns found: {listed}. Set text_column."


def find_column(names: Collection[object], wanted: str) -> str | None:
    """`wanted` itself, or else the one name that differs from it only in case or in spaces around it."""
    if wanted in names:
        return wanted
    matches = [name for name in names if isinstance(name, str) and name.strip().lower() == wanted.lower()]
    return matches[0] if len(matches) == 1 else None


@dataclass
class Fragment:
    """A piece of a document that is too long to hold at once."""

    text: str
    before: str = ""  # the end of the fragment before it; empty for the document's first
    continues: bool = False  # whether another fragment follows


@dataclass
class IdTable:
    """Rows of ids as flat arrays. Labels and mask, where present, are as long as the ids."""

    ids: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray | None = None
    mask: np.ndarray | None = None

    @classmethod
    def from_rows(cls, rows: Sequence[IdRow]) -> "IdTable":
        """Join rows. Where only some have labels or a mask, the others get their own ids or a mask of ones."""
        row_ids = [ids for ids, _, _ in rows]
        no_ids = np.empty(0, np.int32)  # np.concatenate refuses an empty list.
        table = cls(ids=np.concatenate([no_ids, *row_ids]), lengths=np.array([len(ids) for ids in row_ids], int))
        if any(labels is not None for _, labels, _ in rows):
            table.labels = np.concatenate([ids if labels is None else labels for ids, labels, _ in rows])
        if any(mask is not None for _, _, mask in rows):
            table.mask = np.concatenate([np.ones_like(ids, bool) if mask is None else mask for ids, _, mask in rows])
        return table


@dataclass
class Rows:
    """The parsed rows of one chunk."""

    reading: Reading
    unit: str = "line"  # what the numbers count: "line" or "row"
    kind: str | None = None
    numbers: list[int] = field(default_factory=list)
    # By the kind of row: a str or a Fragment, an IdRow, or the tuple (messages, tools).
    values: list[Any] = field(default_factory=list)
    table: IdTable | None = None  # in place of `values`, where a format can give whole columns
    bad: list[tuple[int, str]] = field(default_factory=list)  # each bad row's number, and what is wrong with it
    skipped: Counter[str] = field(default_factory=Counter)  # rows that the reader only counted, by reason

    def add(self, number: int, row: Json) -> None:
        """Keep the value that we train on, or note the row as bad. A bare string counts as a row of text."""
        if type(row) is str:
            row = {self.reading.text_column or TEXT: row}
        try:
            value = self._value_of(row)
        except ValueError as error:
            self.add_bad(number, str(error))
            return
        self.numbers.append(number)
        self.values.append(value)

    def add_text(self, number: int, text: str | Fragment) -> None:
        if self.reading.kind not in (None, TEXT):
            self.add_bad(number, f"this is text, but the rows before hold {self.reading.kind}. Keep them apart.")
            return
        self.kind = TEXT
        self.numbers.append(number)
        self.values.append(text)

    def add_bad(self, number: int, reason: str) -> None:
        self.bad.append((number, reason))

    def set_id_table(self, numbers: Iterable[int], table: IdTable) -> None:
        self.kind = IDS
        self.numbers = list(numbers)
        self.table = table

    def _value_of(self, row: Json) -> str | IdRow | tuple[list[JsonObject], Json]:
        """Raises ValueError with what is wrong. The first row that has a usable column sets `kind`, even if bad."""
        if not isinstance(row, dict):
            raise ValueError(f'a row must be an object such as {{"text": …}}, not {_describe(row)}.')
        reading = self.reading
        name = reading.text_column or TEXT
        if reading.kind == TEXT and name in row:  # The most common row needs no search.
            kind = TEXT
        elif column := reading.choose_column(row):
            kind, name = column
        else:
            raise ValueError(reading.missing_column_message(row))
        if self.kind is None:
            self.kind = kind

        value = row[name]
        if kind == IDS:
            return _id_row(row, value)
        if kind == MESSAGES:
            return _checked_messages(value), row.get(TOOLS)
        if not isinstance(value, str):
            raise ValueError(f"{name} must be a string, not {_describe(value)}.")
        check_unicode(value)
        return value


@dataclass
class Chunk:
    """Rows that were read together. Reading is serial and cheap, and `parse` does the slow work on any thread."""

    make_rows: Callable[[], Rows]
    end: Cursor  # the place after its last row
    size: int = 0  # the bytes that it holds, where known
    label: str = "the data"  # its input's label, for an error while it is parsed

    def parse(self) -> Rows:
        with out_of_memory_named(self.label):
            return self.make_rows()


def parsed_chunk(rows: Rows, end: Cursor, size: int = 0) -> Chunk:
    """A chunk of rows that are parsed already."""
    return Chunk(lambda: rows, end, size)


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


def _id_row(row: Row, value: Json) -> IdRow:
    ids = _integer_array(IDS, value)
    labels = _per_token_array(row, LABELS, length=len(ids))
    mask = _per_token_array(row, MASK, length=len(ids))
    return ids, labels, mask


def _per_token_array(row: Row, column: str, length: int) -> np.ndarray | None:
    name = find_column(row, column)
    if name is None or row[name] is None:
        return None
    array = _integer_array(column, row[name])
    if len(array) != length:
        raise ValueError(f"{column} has {len(array)} entries and input_ids has {length}. They must be as long.")
    return array


def _integer_array(column: str, value: Json) -> np.ndarray:
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype in (np.int8, np.int32, np.int64):
        return value
    if hasattr(value, "tolist"):  # a tensor, or an array of another type
        value = value.tolist()
    if not isinstance(value, list):
        raise ValueError(f"{column} must be a list of whole numbers, not {_describe(value)}.")
    allowed_types = {int, bool} if column == MASK else {int}
    # Collecting the types is fast, so the loop runs only over a list that holds something else.
    if not set(map(type, value)) <= allowed_types:
        for item in value:
            is_whole_float = type(item) is float and item.is_integer()
            if type(item) not in allowed_types and not is_whole_float:
                raise ValueError(f"{column} must hold whole numbers, not {_describe(item)}.")
    try:
        return np.array(value, np.int64)
    except OverflowError:
        raise ValueError(f"{column} holds a number too large to be a token id.") from None


def _checked_messages(value: Json) -> list[JsonObject]:
    if not isinstance(value, list):
        raise ValueError(f"messages must be a list, not {_describe(value)}.")
    messages = []
    for message in value:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f'each message must be {{"role": …, "content": …}}, not {_describe(message)}.')
        content = message.get("content")
        if not isinstance(content, str | list) and not message.get("tool_calls"):
            raise ValueError(f"a message's content must be a string, not {_describe(content)}.")
        # We drop null keys, since tables fill absent keys with null and templates test for the presence of a key.
        messages.append({key: item for key, item in message.items() if item is not None or key == "content"})
    return messages


def _describe(value: Json) -> str:
    text = json.dumps(value, default=str)
    if len(text) > _MAX_SHOWN_VALUE_CHARACTERS:
        return text[:_MAX_SHOWN_VALUE_CHARACTERS] + "…"
    return text
