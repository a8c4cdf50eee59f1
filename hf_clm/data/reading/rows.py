"""What every format hands on: chunks of rows, each row with its number, reduced to the column that we train on."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from hf_clm.config.prompt_format import PromptFormat
from hf_clm.config.row_shapes import IDS, INSTRUCTION, LABELS, MASK, MESSAGES, PROMPT, TEXT, TOOLS
from hf_clm.data.reading.chats import chat_of
from hf_clm.data.reading.columns import ColumnFinder, Columns
from hf_clm.data.reading.conversation import Completion, Conversation
from hf_clm.data.reading.row_size import out_of_memory_named
from hf_clm.data.reading.turns import raw_turns_of
from hf_clm.data.reading.values import check_unicode, describe, is_blank
from hf_clm.system.types import Json, JsonObject, Row

CHAT_KINDS = (MESSAGES, PROMPT, INSTRUCTION)  # Their rows become a Conversation or a Completion.
IGNORED = -100  # the label of a token that is not predicted
MAX_NESTING = 200
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels."

# A place in an input; None is the start. Token stores and checkpoints hold cursors, so their forms are fixed.
Cursor: TypeAlias = Json
# A row's ids, labels and mask. This must stay a plain tuple, since its pickle enters the digest of a data set object.
IdRow: TypeAlias = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]


@dataclass(frozen=True)
class Reading:
    """How to read a source. `kind` is None until the first rows have shown it.

    Its str names a trained tokenizer in the cache, so the repr's fields keep their names, and new ones stay out of it.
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
    # The option's entries, in order. A mapping would keep a Reading from being hashed.
    columns: tuple[tuple[str, str | None], ...] = field(default=(), repr=False)
    prompt_format: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self!r}{self.shape_rules() or ''}"

    @cached_property
    def finder(self) -> ColumnFinder:
        return ColumnFinder(
            kind=self.kind,
            text_column=self.text_column,
            columns=dict(self.columns),
            prompt_format=PromptFormat.parse(self.prompt_format) if self.prompt_format else None,
            raw_turns=self.raw_turns,
        )

    @property
    def makes_chats(self) -> bool:
        """Whether the rows become a Conversation or a Completion."""
        return self.kind in CHAT_KINDS and not self.raw_turns

    def shape_rules(self) -> JsonObject:
        """The settings beside `text_column` that decide what a row becomes, as far as they are given."""
        rules: JsonObject = {}
        if self.columns:
            rules["columns"] = dict(self.columns)
        if self.prompt_format:
            rules["prompt_format"] = self.prompt_format
        return rules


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
    shared_line: int | None = None  # the line that holds them all, where a text file's rows are counted
    kind: str | None = None
    numbers: list[int] = field(default_factory=list)
    # By the kind of row: a str or a Fragment, an IdRow, a Conversation or a Completion. See also `raw_turns`.
    values: list[Any] = field(default_factory=list)
    table: IdTable | None = None  # in place of `values`, where a format can give whole columns
    bad: list[tuple[int, str]] = field(default_factory=list)  # each bad row's number, and what is wrong with it
    skipped: Counter[str] = field(default_factory=Counter)  # rows that the reader only counted, by reason
    table_columns: list[str] | None = None  # all of a table's, of which its rows may have only those that are read
    first_row: Row | None = None  # the one that set `kind`, while the reading has none
    # What was found among each set of column names. Most rows have the same names, and so need no search.
    found: dict[tuple[str, ...], list[Columns]] = field(default_factory=dict)

    def add(self, number: int, row: Json, may_be_plain: bool = True) -> None:
        """Keep the value that we train on, or note the row as bad. A bare string counts as a row of text."""
        if type(row) is str:
            row = {self.reading.finder.name_of(TEXT): row}
        try:
            value = self._value_of(row)
        except ValueError as error:
            self.add_bad(number, str(error))
            return
        except RecursionError:  # JSON text within a row has not had its depth checked.
            self.add_bad(number, TOO_DEEP)
            return
        if not may_be_plain and isinstance(value, Conversation):
            value = value._replace(is_plain=False)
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

    def _value_of(self, row: Json) -> str | IdRow | Conversation | Completion | tuple[list[JsonObject], Json]:
        """Raises ValueError with what is wrong. The first row that has a usable column sets `kind`, even if bad."""
        if not isinstance(row, dict):
            raise ValueError(f'a row must be an object such as {{"text": …}}, not {describe(row)}.')
        columns = self._columns_of(row)
        kind = columns.shape.kind
        if self.kind is None:
            self.kind = kind
            self.first_row = None if self.reading.kind else row

        if kind == TEXT:
            name = columns.names[TEXT]
            text = row[name]
            if not isinstance(text, str):
                raise ValueError(f"{name} must be a string, not {describe(text)}.")
            check_unicode(text)
            return text
        if kind == IDS:
            return _id_row(row, columns)
        if self.reading.raw_turns:
            return raw_turns_of(row[columns.names[MESSAGES]]), row.get(TOOLS)
        return chat_of(row, columns, self.reading.finder.prompt_format)

    def _columns_of(self, row: Row) -> Columns:
        names = tuple(row)
        fitting = self.found.get(names)
        if fitting is None:
            fitting = self.found[names] = self.reading.finder.find_all(row)
        if not fitting:
            raise ValueError(self.reading.finder.missing_message(row))
        if len(fitting) > 1 and self.reading.kind:
            # A table of rows with messages and rows with conversations has both columns, and one is null.
            for columns in fitting:
                if not is_blank(row[columns.names[columns.shape.required[0]]]):
                    return columns
        return fitting[0]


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
    """A chunk of rows that are parsed already. It pickles, so that another rank can tokenize it."""
    return Chunk(partial(_as_they_are, rows), end, size)


def _as_they_are(rows: Rows) -> Rows:
    return rows


def _id_row(row: Row, columns: Columns) -> IdRow:
    ids = _integer_array(IDS, row[columns.names[IDS]])
    labels = _per_token_array(row, columns, LABELS, length=len(ids))
    mask = _per_token_array(row, columns, MASK, length=len(ids))
    return ids, labels, mask


def _per_token_array(row: Row, columns: Columns, column: str, length: int) -> np.ndarray | None:
    name = columns.names.get(column)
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
        raise ValueError(f"{column} must be a list of whole numbers, not {describe(value)}.")
    allowed_types = {int, bool} if column == MASK else {int}
    # Collecting the types is fast, so the loop runs only over a list that holds something else.
    if not set(map(type, value)) <= allowed_types:
        for item in value:
            is_whole_float = type(item) is float and item.is_integer()
            if type(item) not in allowed_types and not is_whole_float:
                raise ValueError(f"{column} must hold whole numbers, not {describe(item)}.")
    try:
        return np.array(value, np.int64)
    except OverflowError:
        raise ValueError(f"{column} holds a number too large to be a token id.") from None
