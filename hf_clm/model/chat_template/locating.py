"""Where each turn's own text stands in a rendered chat.

Searching for it would be fooled by a turn that quotes another. So the chat is rendered a second time, with numbered
marks around every piece of text. If that gives the same text apart from the marks, they show where the pieces are,
and a piece without its marks is one that the template dropped.
"""

import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from hf_clm.model.chat_template.forms import function_of
from hf_clm.system.types import JsonObject

Kind = Literal["content", "reasoning", "call"]
Render = Callable[[list[JsonObject]], str]
REASONING = "reasoning_content"
_THINK_TAG = re.compile("</?think>")
_NON_SPACE = re.compile(r"\S")
_FIRST_WORD = re.compile(r"(<[^<>]*>|\S+)\s*")
_LAST_WORD_REVERSED = re.compile(r"(>[^<>]*<|\S+)\s*")
_FIRST_SALT = 7_391_046_582


class Piece(NamedTuple):
    """Some of a turn's text. A call is represented by its function's name."""

    turn: int
    kind: Kind
    key: str | int  # The turn's key that holds the text, or the call's number.
    start: int  # Within that text.
    end: int


class Located(NamedTuple):
    piece: Piece
    start: int  # Within the rendered chat.
    end: int


class Locations(NamedTuple):
    found: list[Located]  # In the order of the text.
    dropped: list[Piece]
    unknown: list[Piece]  # The template reads these, and acts otherwise when they have marks.


def pieces_of(turns: list[JsonObject]) -> list[Piece]:
    return [piece for number, turn in enumerate(turns) for piece in _pieces_of_turn(number, turn)]


def locate(pieces: list[Piece], turns: list[JsonObject], text: str, render: Render) -> Locations:
    """`text` is what `render` makes of the turns."""
    locator = _Locator(turns, text, render)
    if locations := locator.with_marks_on(pieces):
        return locations

    # Some templates look at how a text begins or ends. Marks further inside it leave them undisturbed.
    harmless: list[Piece] = []
    unknown = []
    for piece in pieces:
        for candidate in (piece, _without_outer_words(piece, turns)):
            if candidate and locator.with_marks_on([candidate]):
                harmless.append(candidate)
                break
        else:
            unknown.append(piece)
    if locations := locator.with_marks_on(harmless):
        return locations._replace(unknown=unknown)
    return Locations(found=[], dropped=[], unknown=pieces)


def text_of(piece: Piece, turns: list[JsonObject]) -> str:
    return _whole_text(turns[piece.turn], piece.key)[piece.start : piece.end]


class _Locator:
    def __init__(self, turns: list[JsonObject], text: str, render: Render) -> None:
        self.turns = turns
        self.text = text
        self.render = render
        salt = _FIRST_SALT
        while str(salt) in text:
            salt += 1
        # Neither escaping for JSON nor a change of case alters these characters.
        self.prefix = f"~{salt}~"

    def with_marks_on(self, pieces: list[Piece]) -> Locations | None:
        """None if the marks change what the template writes. Piece n stands between the marks 2n and 2n + 1."""
        try:
            marked_text = self.render(self._marked(pieces))
        except ValueError:
            return None
        places = self._places_of_marks(marked_text)
        if places is None:
            return None
        found = []
        dropped = []
        for number, piece in enumerate(pieces):
            starts, ends = places.get(2 * number, []), places.get(2 * number + 1, [])
            if not starts or not ends:
                dropped.append(piece)
            elif piece.kind == "call":  # Its name may come again, above its result.
                found.append(Located(piece, starts[0], ends[0]))
            else:
                found += [Located(piece, start, end) for start, end in zip(starts, ends, strict=False)]
        found.sort(key=lambda located: (located.start, located.end))
        return Locations(found, dropped, unknown=[])

    def _marked(self, pieces: list[Piece]) -> list[JsonObject]:
        turns = list(self.turns)
        # From the last to the first, so that no mark moves a piece that has yet to get its own.
        for number, piece in reversed(list(enumerate(pieces))):
            whole = _whole_text(turns[piece.turn], piece.key)
            opening, closing = f"{self.prefix}{2 * number}~", f"{self.prefix}{2 * number + 1}~"
            marked = f"{whole[: piece.start]}{opening}{whole[piece.start : piece.end]}{closing}{whole[piece.end :]}"
            turns[piece.turn] = _with_text(turns[piece.turn], piece.key, marked)
        return turns

    def _places_of_marks(self, marked_text: str) -> dict[int, list[int]] | None:
        """By the mark's number. None unless the text without the marks is the chat's."""
        places: dict[int, list[int]] = {}
        place = 0
        end_of_mark = 0
        for mark in re.finditer(rf"{self.prefix}(\d+)~", marked_text):
            if not self.text.startswith(marked_text[end_of_mark : mark.start()], place):
                return None
            place += mark.start() - end_of_mark
            end_of_mark = mark.end()
            places.setdefault(int(mark[1]), []).append(place)
        return places if marked_text[end_of_mark:] == self.text[place:] else None


def _pieces_of_turn(number: int, turn: JsonObject) -> Iterator[Piece]:
    reasoning = turn.get(REASONING) or ""
    yield from _stripped(Piece(number, "reasoning", REASONING, start=0, end=len(reasoning)), reasoning)

    content = turn.get("content") or ""
    calls = turn.get("tool_calls") or []
    answer_start = 0
    if turn["role"] == "assistant" and "</think>" in content:
        # Templates cut the content at these tags, and may keep only the answer.
        last_tag = content.rindex("</think>")
        for tag in _THINK_TAG.finditer(content, 0, last_tag + len("</think>")):
            kind: Kind = "content" if answer_start == 0 and tag[0] == "<think>" else "reasoning"
            yield from _stripped(Piece(number, kind, "content", start=answer_start, end=tag.start()), content)
            answer_start = tag.end()
    if _NON_SPACE.search(content, answer_start):
        yield from _stripped(Piece(number, "content", "content", start=answer_start, end=len(content)), content)
    elif not calls:  # An empty turn has a place too.
        yield Piece(number, "content", "content", start=len(content), end=len(content))

    for call_number, call in enumerate(calls):
        yield Piece(number, "call", call_number, start=0, end=len(function_of(call)["name"]))


def _stripped(piece: Piece, text: str) -> Iterator[Piece]:
    """The piece without the white space around it, which a template may trim, or nothing if that is all of it."""
    first = _NON_SPACE.search(text, piece.start, piece.end)
    if first:
        end = piece.end
        while text[end - 1].isspace():
            end -= 1
        yield piece._replace(start=first.start(), end=end)


def _without_outer_words(piece: Piece, turns: list[JsonObject]) -> Piece | None:
    text = text_of(piece, turns)
    first_word = _FIRST_WORD.match(text)
    last_word = _LAST_WORD_REVERSED.match(text[::-1])
    if first_word is None or last_word is None or first_word.end() + last_word.end() >= len(text):
        return None
    return piece._replace(start=piece.start + first_word.end(), end=piece.end - last_word.end())


def _whole_text(turn: JsonObject, key: str | int) -> str:
    if isinstance(key, int):
        return function_of(turn["tool_calls"][key])["name"]
    return turn.get(key) or ""


def _with_text(turn: JsonObject, key: str | int, text: str) -> JsonObject:
    if isinstance(key, str):
        return turn | {key: text}
    calls = list(turn["tool_calls"])
    renamed = function_of(calls[key]) | {"name": text}
    calls[key] = calls[key] | {"function": renamed} if "function" in calls[key] else renamed
    return turn | {"tool_calls": calls}
