"""A JSON row of megabytes, parsed a piece at a time.

As Python objects, JSON takes up to 30 times its size. Here lists of ids become arrays as they are parsed, and the
columns that we do not read are checked and dropped.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from hf_clm.data.reading.formats.json_checks import check_depth, is_read, unique_keys
from hf_clm.data.reading.rows import IDS, MAX_NESTING, MESSAGES, Reading

_PIECE = 1 << 16
_SPACE = re.compile(rb"[ \t\r\n]*")
_KEY = re.compile(rb'[ \t\r\n]*("(?:[^"\\]++|\\.)*+")[ \t\r\n]*:', re.DOTALL)
# A stretch of a string that ends between two characters.
_STRING_PIECE = re.compile(
    rb"""(?:
        [^"\\]{1,256} [\x80-\xbf]{0,3}    # plain bytes, and the rest of the last one's character
        | \\u[dD][89abAB].. \\u[dD]...    # a surrogate pair
        | \\u.... | \\.                   # any other escape
    ){1,256}+""",
    re.VERBOSE | re.DOTALL,
)
_ID_COLUMNS = (IDS, "labels", "attention_mask")
_NESTED_COLUMNS = (MESSAGES, "tools")
_QUOTE, _COMMA = ord('"'), ord(",")
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


class InvalidJson(ValueError):
    def __init__(self, problem: str, position: int, cut_off: bool = False) -> None:
        super().__init__(problem)
        self.position, self.cut_off = position, cut_off


class Scanner:
    """Follows the quotes and brackets of one string, list or object through consecutive blocks, without parsing it."""

    def __init__(self) -> None:
        self.scanned, self.depth, self.in_string, self.escaped = 0, 0, False, False
        self.deepest = 0

    def find_end(self, data: bytearray) -> int | None:
        """The value's size, if it ends within `data`, which starts with it and may have grown since the last call."""
        for at in range(self.scanned, len(data), _PIECE):
            if size := self.scan(data[at : at + _PIECE])[1]:
                return size
        return None

    def scan(self, block: bytes | bytearray) -> tuple[np.ndarray, int | None]:
        """Where commas separate the value's own members in this block, and its size if it ends here."""
        start, self.scanned = self.scanned, self.scanned + len(block)
        if self.escaped:
            block = b"_" + block[1:]
        if b"\\" in block:
            block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self.escaped = block.endswith(b"\\")
        if not block or (self.in_string and b'"' not in block):
            return np.empty(0, int), None
        data = np.frombuffer(block, np.uint8)
        if not self.in_string and self.depth and not any(mark in block for mark in b'"[]{}'):  # only numbers
            return start + np.flatnonzero(data == _COMMA) if self.depth == 1 else np.empty(0, int), None
        in_string = np.logical_xor.accumulate(data == _QUOTE) ^ self.in_string
        depth = self.depth + np.cumsum(_DEPTH_CHANGE[data] * ~in_string, dtype=np.int32)
        self.depth, self.in_string = int(depth[-1]), bool(in_string[-1])
        closed = (depth == 0) & ~in_string
        size = int(closed.argmax()) + 1 if closed.any() else None
        self.deepest = max(self.deepest, int(depth[:size].max()))
        commas = np.flatnonzero(((data == _COMMA) & (depth == 1) & ~in_string)[:size])
        return start + commas, None if size is None else start + size


def parse(data: memoryview, reading: Reading, errors: str = "strict") -> Any:
    """The row. Raises InvalidJson, RepeatedKey, RecursionError or, as `errors` says, UnicodeDecodeError."""
    return _Parser(data, reading, errors).value(0, len(data), depth=1)


def parse_column(data: memoryview, column: str) -> Any:
    """One column's value on its own, as in a cell of a CSV file."""
    return _Parser(data, Reading(), "surrogateescape").value(0, len(data), depth=2, column=column)


class _Parser:
    def __init__(self, data: memoryview, reading: Reading, errors: str) -> None:
        self.data, self.reading, self.errors = data, reading, errors

    def value(self, start: int, end: int, depth: int, column: str = "") -> Any:
        """The value between `start` and `end`, which lies within `column`.

        Where the column takes no list or object, only the start of one is kept, which is enough to describe it.
        """
        start = self._skip_space(start, end)
        opener = bytes(self.data[start : min(start + 1, end)])
        if opener not in (b"[", b"{", b'"') or end - start <= 2 * _PIECE:
            value = self._loads(start, end)
            check_depth(value, depth)
            return value
        if opener == b'"':
            return self._string(start, end)
        if opener == b"{":
            return self._object(start, end, depth, column)
        return self._list(start, end, depth, column)

    def _string(self, start: int, end: int) -> str:
        """Put together as UTF-8 and decoded once, since a str with one emoji takes 4 bytes for every character."""
        encoded, at = bytearray(), start + 1
        while piece := _STRING_PIECE.match(self.data, at, end):
            encoded += self._loads(at, piece.end(), '""').encode("utf-8", "surrogatepass")
            at = piece.end()
        if at == end or self.data[at] != _QUOTE:
            raise InvalidJson("Unterminated string starting at", start, cut_off=end == len(self.data))
        if (rest := self._skip_space(at + 1, end)) < end:
            raise InvalidJson("Extra data", rest)
        return encoded.decode("utf-8", "surrogatepass")

    def _list(self, start: int, end: int, depth: int, column: str) -> list | np.ndarray:
        kept: list[Any] = []
        arrays: list[np.ndarray] = []
        for first, last in self._members(start, end, depth, b"]"):
            if last - first <= 2 * _PIECE:
                items = self._loads(first, last, "[]")
            else:
                items = [self.value(first, last, depth + 1, column if column in _NESTED_COLUMNS else "")]
            if column in _ID_COLUMNS and (array := _as_array(items, column)) is not None:
                arrays.append(array)
            elif column in _NESTED_COLUMNS or not kept:
                kept += items
        # Among ids, what is kept holds the first wrong item, so the row is refused with its name.
        return kept if kept or not arrays else np.concatenate(arrays)

    def _object(self, start: int, end: int, depth: int, column: str) -> dict[str, Any]:
        is_row = depth == 1
        kept: list[tuple[str, Any]] = []
        for first, last in self._members(start, end, depth, b"}"):
            if last - first <= 2 * _PIECE:
                pairs = self._pairs(first, last)
            elif named := _KEY.match(self.data, first, last):
                key = self._loads(*named.span(1))
                within = key.strip().lower() if is_row else column
                pairs = [(key, self.value(named.end(), last, depth + 1, within))]
            else:
                raise InvalidJson("Expecting a name in double quotes and a colon", first)
            if is_row:
                # Some other names stay, for the message that lists the columns found.
                kept += [(key, value) for key, value in pairs if is_read(key, self.reading)]
                kept += [(key, None) for key, _ in pairs[:20] if not is_read(key, self.reading)]
            elif column in _NESTED_COLUMNS or not kept:
                kept += pairs
        if is_row:
            unique_keys([pair for pair in kept if is_read(pair[0], self.reading)])
        return dict(kept)

    def _members(self, start: int, end: int, depth: int, closer: bytes) -> Iterator[tuple[int, int]]:
        """Stretches of the list or object at `start`: a few members that make a piece or two, or one longer member."""
        scanner, first = Scanner(), start + 1
        for at in range(start, end, _PIECE):
            commas, size = scanner.scan(bytes(self.data[at : min(at + _PIECE, end)]))
            if depth - 1 + scanner.deepest > MAX_NESTING:
                raise RecursionError
            cuts = sorted({int(commas[0]), int(commas[-1])}) if len(commas) else []
            for cut in [start + cut for cut in cuts] + ([] if size is None else [start + size - 1]):
                is_empty = self._skip_space(first, cut) == cut
                if is_empty and (first > start + 1 or self.data[cut] == _COMMA):
                    raise InvalidJson("Expecting value", cut)
                if not is_empty:
                    yield first, cut
                first = cut + 1
            if size is not None:
                if self.data[first - 1 : first] != closer:
                    raise InvalidJson("Expecting ',' delimiter", first - 1)
                if (rest := self._skip_space(first, end)) < end:
                    raise InvalidJson("Extra data", rest)
                return
        self._check_unfinished(first, end, depth, closer)
        raise InvalidJson("Unterminated row", end, cut_off=True)

    def _check_unfinished(self, start: int, end: int, depth: int, closer: bytes) -> None:
        """A quote or bracket that is missing in the middle also leaves the row open. That must not pass for a cut."""
        if closer == b"]":
            self.value(start, end, depth + 1)
        elif named := _KEY.match(self.data, start, end):
            self.value(named.end(), end, depth + 1)
        else:
            self._loads(start, end, "{")

    def _pairs(self, start: int, end: int) -> list[tuple[str, Any]]:
        """Some members of an object, with any key that is repeated."""
        outermost: list[tuple[str, Any]] = []

        def remember(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            outermost[:] = pairs  # the outermost object is the last to be complete
            return dict(pairs)

        self._loads(start, end, "{}", object_pairs_hook=remember)
        return outermost

    def _loads(self, start: int, end: int, brackets: str = "", **hooks: Any) -> Any:
        text = str(self.data[start:end], "utf-8", self.errors)
        try:
            return json.loads(brackets[:1] + text + brackets[1:], **hooks)
        except json.JSONDecodeError as error:
            at = min(max(0, error.pos - len(brackets[:1])), len(text))
            near_the_end = at >= len(text) - 16 or error.msg.startswith("Unterminated")
            position = start + len(text[:at].encode("utf-8", self.errors))
            raise InvalidJson(error.msg, position, cut_off=near_the_end and end == len(self.data)) from None

    def _skip_space(self, start: int, end: int) -> int:
        return _SPACE.match(self.data, start, end).end()  # type: ignore[union-attr]


def _as_array(items: list, column: str) -> np.ndarray | None:
    """The items in the narrowest array that holds them. None if one is not a whole number."""
    kinds = set(map(type, items))
    if not kinds <= ({int, float, bool} if column == "attention_mask" else {int, float}):
        return None
    if float in kinds and any(item % 1 != 0 for item in items):
        return None
    try:
        array = np.array(items, np.int64)
    except OverflowError:
        return None
    low, high = array.min(), array.max()
    narrowest = next(t for t in (np.int8, np.int32, np.int64) if np.iinfo(t).min <= low and high <= np.iinfo(t).max)
    return array.astype(narrowest)
