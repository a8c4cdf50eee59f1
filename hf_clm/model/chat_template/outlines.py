"""Sparing most chats their second rendering, which is a third of the time that they take to prepare.

A chat's outline is what the template wrote around its pieces. If another chat's text is that outline with its own
pieces filled in, character for character, then that is where they stand.
"""

from collections.abc import Hashable
from typing import NamedTuple

from hf_clm.model.chat_template.locating import Located, Locations, Piece, Render, locate, pieces_of, text_of
from hf_clm.system.types import JsonObject

_MOST_OUTLINES = 256
_LONGEST_KEPT_TEXT = 1 << 16  # In characters.


class _Outline(NamedTuple):
    steps: list[tuple[str, int]]  # What the template wrote, and the number of the piece that follows it.
    ending: str


class Outlines:
    def __init__(self) -> None:
        self._by_build: dict[Hashable, _Outline] = {}

    def locate(self, turns: list[JsonObject], text: str, render: Render) -> Locations:
        pieces = pieces_of(turns)
        build = tuple((turns[piece.turn]["role"], piece.turn, piece.kind, piece.start) for piece in pieces)
        outline = self._by_build.get(build)
        if outline and (locations := _filled_in(outline, pieces, turns, text)):
            return locations

        locations = locate(pieces, turns, text, render)
        numbers = {piece: number for number, piece in enumerate(pieces)}
        has_each_piece = numbers.keys() == {located.piece for located in locations.found}
        if has_each_piece and len(text) <= _LONGEST_KEPT_TEXT:
            if len(self._by_build) >= _MOST_OUTLINES:
                self._by_build.clear()
            self._by_build[build] = _outline_of(text, locations.found, numbers)
        return locations


def _outline_of(text: str, found: list[Located], numbers: dict[Piece, int]) -> _Outline:
    steps = []
    place = 0
    for piece, start, end in found:
        steps.append((text[place:start], numbers[piece]))
        place = end
    return _Outline(steps, ending=text[place:])


def _filled_in(outline: _Outline, pieces: list[Piece], turns: list[JsonObject], text: str) -> Locations | None:
    """None if the text has another outline."""
    found = []
    place = 0
    for written, number in outline.steps:
        own_text = text_of(pieces[number], turns)
        start = place + len(written)
        if not text.startswith(written, place) or not text.startswith(own_text, start):
            return None
        place = start + len(own_text)
        found.append(Located(pieces[number], start, place))
    return Locations(found, dropped=[], unknown=[]) if text[place:] == outline.ending else None
