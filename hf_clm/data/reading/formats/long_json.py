"""A JSON row of megabytes, parsed a piece at a time.

As Python objects, JSON takes up to 30 times its size. Here lists of ids become arrays as they are parsed, and the
columns that we do not read are checked and dropped.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from hf_clm.config.row_shapes import ID_COLUMNS, MASK, NESTED_COLUMNS
from hf_clm.data.reading.columns import MAX_LISTED_COLUMNS
from hf_clm.data.reading.formats.json_checks import Pairs, check_depth, dict_of_unique_keys, may_be_cut_off, problem_of
from hf_clm.data.reading.formats.json_scanner import Scanner
from hf_clm.data.reading.rows import MAX_NESTING, Reading
from hf_clm.system.types import Json, JsonObject

_PIECE_BYTES = 1 << 16
_SPACE = re.compile(rb"[ \t\r\n]*")
_KEY_AND_COLON = re.compile(rb'[ \t\r\n]*(?P<key>"(?:[^"\\]++|\\.)*+")[ \t\r\n]*:', re.DOTALL)
# A stretch of a string that ends between two characters.
_STRING_PIECE = re.compile(
    rb"""(?:
        [^"\\]{1,256} [\x80-\xbf]{0,3}    # plain bytes, and the rest of the last one's character
        | \\u[dD][89abAB].. \\u[dD]...    # a surrogate pair
        | \\u.... | \\.                   # any other escape
    ){1,256}+""",
    re.VERBOSE | re.DOTALL,
)
_ROW_DEPTH = 1
_QUOTE = ord('"')
_COMMA = ord(",")


class InvalidJson(ValueError):
    def __init__(self, problem: str, position: int, cut_off: bool = False) -> None:
        super().__init__(problem)
        self.position = position  # in bytes
        self.cut_off = cut_off  # whether more data might have made it valid


class _Span(NamedTuple):
    """A range of the row's bytes."""

    start: int
    end: int

    @property
    def is_short(self) -> bool:
        """Whether the json module may parse it at once."""
        return self.end - self.start <= 2 * _PIECE_BYTES


def parse(data: memoryview, reading: Reading, errors: str = "strict") -> Json:
    """The row. Raises InvalidJson, RepeatedKey, RecursionError or, as `errors` says, UnicodeDecodeError."""
    return _Parser(data, reading, errors).parse_value(_Span(0, len(data)), depth=_ROW_DEPTH)


def parse_column(data: memoryview, column: str) -> Json:
    """One column's value on its own, as in a cell of a CSV file."""
    parser = _Parser(data, Reading(), errors="surrogateescape")
    return parser.parse_value(_Span(0, len(data)), depth=_ROW_DEPTH + 1, column=column)


class _Parser:
    def __init__(self, data: memoryview, reading: Reading, errors: str) -> None:
        self.data = data
        self.errors = errors
        self.columns_by_name = reading.finder.columns_by_name()

    def parse_value(self, span: _Span, depth: int, column: str = "") -> Json:
        """The value that fills `span`, and that lies within the row's `column`.

        Where the column takes no list or object, only the start of one is kept, which is enough to describe it.
        """
        span = _Span(self._skip_space(span.start, span.end), span.end)
        if not span.is_short:
            first_character = chr(self.data[span.start])
            if first_character == '"':
                return self._parse_string(span)
            if first_character == "[":
                return self._parse_list(span, depth, column)
            if first_character == "{" and depth == _ROW_DEPTH:
                return self._parse_row(span)
            if first_character == "{":
                return self._parse_object(span, depth, column)
        value = self._loads(span)
        check_depth(value, depth)
        return value

    def _parse_string(self, span: _Span) -> str:
        """It is joined as UTF-8 and decoded once, since a str with one emoji takes 4 bytes for every character."""
        encoded = bytearray()
        position = span.start + 1
        while piece := _STRING_PIECE.match(self.data, position, span.end):
            text = self._loads(_Span(position, piece.end()), prefix='"', suffix='"')
            encoded += text.encode("utf-8", "surrogatepass")
            position = piece.end()
        if position == span.end or self.data[position] != _QUOTE:
            raise InvalidJson("Unterminated string starting at", span.start, cut_off=span.end == len(self.data))
        self._check_only_space(position + 1, span.end)
        return encoded.decode("utf-8", "surrogatepass")

    def _parse_list(self, span: _Span, depth: int, column: str) -> list[Json] | np.ndarray:
        keeps_all = column in NESTED_COLUMNS
        kept_items: list[Json] = []
        id_arrays: list[np.ndarray] = []
        for members in self._member_spans(span, depth, closing_bracket="]"):
            if members.is_short:
                items = self._loads(members, prefix="[", suffix="]")
            else:
                items = [self.parse_value(members, depth + 1, column=column if keeps_all else "")]
            id_array = _as_id_array(items, column) if column in ID_COLUMNS else None
            if id_array is not None:
                id_arrays.append(id_array)
            elif keeps_all or not kept_items:
                kept_items += items
        # Among ids, the kept items hold the first wrong one, so the row is refused with its name.
        if kept_items or not id_arrays:
            return kept_items
        return np.concatenate(id_arrays)

    def _parse_row(self, span: _Span) -> JsonObject:
        kept_pairs: Pairs = []
        for pairs in self._pairs_in_pieces(span, _ROW_DEPTH, column=""):
            kept_pairs += [(key, value) for key, value in pairs if self._is_needed(key)]
            # Some other names stay, for the message that lists the columns found.
            kept_pairs += [(key, None) for key, _ in pairs[:MAX_LISTED_COLUMNS] if not self._is_needed(key)]
        dict_of_unique_keys([(key, value) for key, value in kept_pairs if self._is_needed(key)])
        return dict(kept_pairs)

    def _parse_object(self, span: _Span, depth: int, column: str) -> JsonObject:
        kept_pairs: Pairs = []
        for pairs in self._pairs_in_pieces(span, depth, column):
            if column in NESTED_COLUMNS or not kept_pairs:
                kept_pairs += pairs
        return dict(kept_pairs)

    def _is_needed(self, key: str) -> bool:
        """Whether a row's tokens can depend on this key's value."""
        return key.strip().lower() in self.columns_by_name

    def _pairs_in_pieces(self, span: _Span, depth: int, column: str) -> Iterator[Pairs]:
        for members in self._member_spans(span, depth, closing_bracket="}"):
            if members.is_short:
                yield self._parse_short_pairs(members)
                continue
            match = _KEY_AND_COLON.match(self.data, members.start, members.end)
            if not match:
                raise InvalidJson("Expecting a name in double quotes and a colon", members.start)
            key = self._loads(_Span(match.start("key"), match.end("key")))
            column_of_value = self.columns_by_name.get(key.strip().lower(), "") if depth == _ROW_DEPTH else column
            value = self.parse_value(_Span(match.end(), members.end), depth + 1, column_of_value)
            yield [(key, value)]

    def _parse_short_pairs(self, members: _Span) -> Pairs:
        last_pairs: Pairs = []

        def remember_pairs(pairs: Pairs) -> JsonObject:
            last_pairs[:] = pairs
            return dict(pairs)

        # The outermost object is the last that the json module completes.
        self._loads(members, prefix="{", suffix="}", object_pairs_hook=remember_pairs)
        return last_pairs

    def _member_spans(self, span: _Span, depth: int, closing_bracket: str) -> Iterator[_Span]:
        """Cut the inside of a list or object at commas, into spans of a few short members or of one long one."""
        scanner = Scanner()
        inside_start = span.start + 1
        member_start = inside_start
        for piece_start in range(span.start, span.end, _PIECE_BYTES):
            piece_end = min(piece_start + _PIECE_BYTES, span.end)
            scan = scanner.scan(bytes(self.data[piece_start:piece_end]))
            if depth - 1 + scanner.max_depth > MAX_NESTING:
                raise RecursionError

            # A piece's first comma may end a long member and its last may begin one. All between them are short.
            cuts = []
            if len(scan.commas):
                cuts = sorted({span.start + int(scan.commas[0]), span.start + int(scan.commas[-1])})
            if scan.size is not None:
                cuts.append(span.start + scan.size - 1)
            for cut in cuts:
                if self._skip_space(member_start, cut) < cut:
                    yield _Span(member_start, cut)
                elif member_start > inside_start or self.data[cut] == _COMMA:  # Only [] and {} may be empty.
                    raise InvalidJson("Expecting value", cut)
                member_start = cut + 1

            if scan.size is not None:
                bracket_position = cuts[-1]
                if self.data[bracket_position] != ord(closing_bracket):
                    raise InvalidJson("Expecting ',' delimiter", bracket_position)
                self._check_only_space(bracket_position + 1, span.end)
                return
        self._check_unfinished_member(_Span(member_start, span.end), depth, closing_bracket)
        raise InvalidJson("Unterminated row", span.end, cut_off=True)

    def _check_unfinished_member(self, member: _Span, depth: int, closing_bracket: str) -> None:
        """A quote or bracket that is missing in the middle also leaves the row open. We tell that from a cut."""
        if closing_bracket == "]":
            self.parse_value(member, depth + 1)
        elif match := _KEY_AND_COLON.match(self.data, member.start, member.end):
            self.parse_value(_Span(match.end(), member.end), depth + 1)
        else:
            self._loads(member, prefix="{")

    def _loads(
        self,
        span: _Span,
        prefix: str = "",
        suffix: str = "",
        object_pairs_hook: Callable[[Pairs], JsonObject] | None = None,
    ) -> Json:
        """Parse a span with the json module. `prefix` and `suffix` make it a whole value."""
        text = str(self.data[span.start : span.end], "utf-8", self.errors)
        try:
            return json.loads(prefix + text + suffix, object_pairs_hook=object_pairs_hook)
        except json.JSONDecodeError as error:
            index = min(max(0, error.pos - len(prefix)), len(text))
            position = span.start + len(text[:index].encode("utf-8", self.errors))
            cut_off = span.end == len(self.data) and may_be_cut_off(error, index, len(text))
            raise InvalidJson(problem_of(error), position, cut_off=cut_off) from None

    def _check_only_space(self, start: int, end: int) -> None:
        position = self._skip_space(start, end)
        if position < end:
            raise InvalidJson("Extra data", position)

    def _skip_space(self, start: int, end: int) -> int:
        space = _SPACE.match(self.data, start, end)
        return space.end() if space else start


def _as_id_array(items: list[Json], column: str) -> np.ndarray | None:
    """The items in the narrowest array that holds them. None if one is not a whole number."""
    allowed_types = {int, float, bool} if column == MASK else {int, float}
    types = set(map(type, items))
    if not types <= allowed_types:
        return None
    if float in types and any(item % 1 != 0 for item in items):
        return None
    try:
        array = np.array(items, np.int64)
    except OverflowError:
        return None
    for narrow_type in (np.int8, np.int32):
        limits = np.iinfo(narrow_type)
        if limits.min <= array.min() and array.max() <= limits.max:
            return array.astype(narrow_type)
    return array
