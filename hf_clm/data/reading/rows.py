"""What every format hands on: chunks of rows, each row with its number, reduced to the column that we train on."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

TEXT, IDS, MESSAGES = "text", "input_ids", "messages"
IGNORED = -100
MAX_NESTING = 200
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels."
NOT_UTF8 = "this is not valid UTF-8. Save the file as UTF-8."
_PIECE = 1 << 16
Cursor = Any  # a place in an input that JSON can hold; None is the start


@dataclass(frozen=True)
class Reading:
    """How to read a source. `kind` is None until the first rows have shown it."""

    kind: str | None = None
    text_column: str | None = None
    text_split: str = "file"
    # These two stay out of the repr, which names a trained tokenizer in the cache.
    restores_json: bool = field(default=False, repr=False)  # undo what a columnar format did to nested values
    looks_ahead: bool = field(default=False, repr=False)  # the rows will be read again
    chunk_bytes: int = 2 << 20
    # Without it, a reader need not find the end of a row past the limit. The repr names a cached tokenizer.
    skip_bad_rows: bool = field(default=False, repr=False)

    def choose(self, columns: Iterable[Any]) -> tuple[str, str] | None:
        """The kind of row, and the column that holds it."""
        names = [name for name in columns if isinstance(name, str)]
        if self.text_column:
            wanted = [(self.text_column if self.text_column in (IDS, MESSAGES) else TEXT, self.text_column)]
        else:
            wanted = [(kind, kind) for kind in (IDS, MESSAGES, TEXT) if self.kind in (None, kind)]
        return next(((kind, found) for kind, name in wanted if (found := find_column(names, name))), None)

    def no_column(self, columns: Iterable[Any]) -> str:
        found = ", ".join(repr(name)[:60] for name in list(columns)[:20]) or "none"
        if self.text_column:
            return f"there is no column {self.text_column!r}. Columns found: {found}. Correct text_column."
        if self.kind:
            return f"there is no column {self.kind!r}, which the rows before have. Columns found: {found}."
        return f"no column is named text, input_ids or messages. Columns found: {found}. Set text_column."


def find_column(names: Iterable[Any], wanted: str) -> str | None:
    names = list(names)
    if wanted in names:
        return wanted
    matches = [name for name in names if isinstance(name, str) and name.strip().lower() == wanted.lower()]
    return matches[0] if len(matches) == 1 else None


@dataclass
class Fragment:
    """Part of a document that is too long to hold. `before` is the text just ahead of it, if it is not the first."""

    text: str
    before: str = ""
    continues: bool = False


@dataclass
class IdTable:
    """Rows of ids as flat arrays. Labels and mask, where present, are as long as the ids."""

    ids: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray | None = None
    mask: np.ndarray | None = None

    @classmethod
    def of(cls, rows: Sequence[tuple[np.ndarray, Any, Any]]) -> "IdTable":
        table = cls(
            np.concatenate([np.empty(0, np.int32), *(row[0] for row in rows)]), np.array([len(r[0]) for r in rows], int)
        )
        if any(labels is not None for _, labels, _ in rows):
            table.labels = np.concatenate([ids if labels is None else labels for ids, labels, _ in rows])
        if any(mask is not None for _, _, mask in rows):
            table.mask = np.concatenate([np.ones_like(ids, bool) if mask is None else mask for ids, _, mask in rows])
        return table


@dataclass
class Rows:
    reading: Reading
    unit: str = "line"
    kind: str | None = None
    numbers: Any = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    table: IdTable | None = None  # in place of `values`, where a format can give whole columns
    bad: list[tuple[int, str]] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # rows that the reader only counted, by reason

    def add_text(self, number: int, text: str | Fragment) -> None:
        if self.reading.kind not in (None, TEXT):
            self.bad.append((number, f"this is text, but the rows before hold {self.reading.kind}. Keep them apart."))
            return
        self.kind = TEXT
        self.numbers.append(number)
        self.values.append(text)

    def add(self, number: int, record: Any) -> None:
        try:
            kind, value = self._pick({self.reading.text_column or TEXT: record} if type(record) is str else record)
        except ValueError as error:
            self.bad.append((number, str(error)))
            return
        self.kind = self.kind or kind
        self.numbers.append(number)
        self.values.append(value)

    def _pick(self, record: Any) -> tuple[str, Any]:
        if not isinstance(record, dict):
            raise ValueError(f'a row must be an object such as {{"text": …}}, not {_describe(record)}.')
        reading = self.reading
        if reading.kind == TEXT and (reading.text_column or TEXT) in record:
            kind, column = TEXT, reading.text_column or TEXT
        elif chosen := reading.choose(record):
            kind, column = chosen
        else:
            raise ValueError(reading.no_column(record))
        self.kind = self.kind or kind
        value = record[column]
        if kind == IDS:
            return kind, _id_row(record, value)
        if kind == MESSAGES:
            return kind, (_messages(value), record.get("tools"))
        if not isinstance(value, str):
            raise ValueError(f"{column} must be a string, not {_describe(value)}.")
        check_unicode(value)
        return kind, value


@dataclass
class Chunk:
    """Reading is serial and cheap. `parse` does the slow part, on any thread."""

    parse: Callable[[], Rows]
    end: Cursor
    size: int = 0  # the bytes that it holds, where known


def ready(rows: Rows, end: Cursor, size: int = 0) -> Chunk:
    return Chunk(lambda: rows, end, size)


def check_unicode(text: str) -> None:
    if not text.isascii():
        try:
            for at in range(0, len(text), _PIECE):  # encoding takes up to 4 bytes a character
                text[at : at + _PIECE].encode()
        except UnicodeEncodeError:
            raise ValueError(NOT_UTF8) from None


def _id_row(record: dict, value: Any) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    ids = _integers(IDS, value)
    others = []
    for name in ("labels", "attention_mask"):
        other = record.get(find_column(record, name))
        if other is not None and len(other := _integers(name, other)) != len(ids):
            raise ValueError(f"{name} has {len(other)} entries and input_ids has {len(ids)}. They must be as long.")
        others.append(other)
    return ids, others[0], others[1]


def _integers(name: str, value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype in (np.int8, np.int32, np.int64):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list):
        raise ValueError(f"{name} must be a list of whole numbers, not {_describe(value)}.")
    allowed = {int, bool} if name == "attention_mask" else {int}
    if not set(map(type, value)) <= allowed:
        for item in value:
            if type(item) not in allowed and not (type(item) is float and item.is_integer()):
                raise ValueError(f"{name} must hold whole numbers, not {_describe(item)}.")
    try:
        return np.array(value, np.int64)
    except OverflowError:
        raise ValueError(f"{name} holds a number too large to be a token id.") from None


def _messages(value: Any) -> list[dict]:
    if not isinstance(value, list):
        raise ValueError(f"messages must be a list, not {_describe(value)}.")
    for message in value:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f'each message must be {{"role": …, "content": …}}, not {_describe(message)}.')
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise ValueError(f"a message's content must be a string, not {_describe(message.get('content'))}.")
    # Columnar files fill absent keys with null, and templates test for a key's presence.
    return [{key: item for key, item in message.items() if item is not None or key == "content"} for message in value]


def _describe(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 40 else text[:40] + "…"
