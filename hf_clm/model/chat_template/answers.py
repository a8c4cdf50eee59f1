"""The assistant's turns in a rendered chat: each from the end of its header to the end of its end-of-turn token.

We look for both only in what the template wrote between two turns' texts, so no text of a row can mislead us.
"""

import itertools
import json
from dataclasses import dataclass
from typing import NamedTuple

from hf_clm.model.chat_template.boundaries import Boundaries
from hf_clm.model.chat_template.forms import function_of
from hf_clm.model.chat_template.locating import Located, Locations
from hf_clm.model.chat_template.rendering import Chat, Span

_END_OF_THINKING = "</think>"


class Answer(NamedTuple):
    """A template that puts a tool's result inside the assistant's turn gives that turn two of these."""

    turn: int
    header_end: int
    start: int  # Past what the generation prompt would have written for the model.
    text_end: int  # Of the last piece of the row's own text.
    end: int
    end_word: str | None  # None if the template does not end the turn.


class UnclearBoundary(ValueError):
    def __init__(self, turn: int, what: str) -> None:
        super().__init__(
            f"the chat template does not show where turn {turn + 1} {what}, so its targets are unknown. "
            "Set chat_template to one that marks the answers with {% generation %}."
        )


def find_answers(chat: Chat, text: str, locations: Locations, boundaries: Boundaries) -> list[Answer]:
    """Raises UnclearBoundary, and does not guess."""
    for piece in locations.unknown:
        is_empty = piece.start == piece.end
        if not is_empty and chat.turns[piece.turn]["role"] != "system":
            raise UnclearBoundary(piece.turn, "stands")

    finder = _Finder(chat, text, boundaries)
    runs = [list(run) for _, run in itertools.groupby(locations.found, key=lambda located: located.piece.turn)]
    answers: list[Answer] = []
    for number, run in enumerate(runs):
        turn = run[0].piece.turn
        if chat.turns[turn]["role"] != "assistant":
            continue
        previous = runs[number - 1][-1] if number else None
        following = runs[number + 1][0] if number + 1 < len(runs) else None
        if previous and finder.role_of(previous) == "assistant":
            header_end, start = finder.start_after_an_answer(run[0], answers[-1])
        else:
            header_end, start = finder.start_after(run[0], previous)
        end, end_word = finder.end(run[-1], following)
        answers.append(Answer(turn, header_end, start, text_end=run[-1].end, end=end, end_word=end_word))

    found_turns = {answer.turn for answer in answers}
    for number, turn_as_given in enumerate(chat.turns):
        if turn_as_given["role"] == "assistant" and number not in found_turns:
            raise UnclearBoundary(number, "stands")
    return answers


def within_generation_tags(answer: Answer, tagged: list[Span], text: str) -> list[Span]:
    """The template's author has chosen what to train on. We only keep headers out, and the end-of-turn token in."""
    latest_end = end_of_line_breaks(text, answer.end)
    clipped = [Span(max(span.start, answer.header_end), min(span.end, latest_end)) for span in tagged]
    spans = [span for span in clipped if span.start < span.end]
    if spans and answer.text_end <= spans[-1].end < answer.end:
        spans[-1] = Span(spans[-1].start, answer.end)
    return spans


def end_of_line_breaks(text: str, start: int) -> int:
    while text.startswith("\n", start):
        start += 1
    return start


@dataclass
class _Finder:
    chat: Chat
    text: str
    boundaries: Boundaries

    def role_of(self, located: Located) -> str:
        return self.chat.turns[located.piece.turn]["role"]

    def start_after(self, first: Located, previous: Located | None) -> tuple[int, int]:
        """The header's end and the answer's start. `first` is the answer's first piece."""
        gap = Span(previous.end if previous else 0, first.start)
        if found := self._header_in(gap, after_role=self.role_of(previous) if previous else "user"):
            return found
        if first.piece.kind == "call":  # What stands before its name may be part of the call.
            raise UnclearBoundary(first.piece.turn, "begins")
        return first.start, first.start

    def start_after_an_answer(self, first: Located, previous: Answer) -> tuple[int, int]:
        """Some templates join two such turns, with no header between them."""
        if found := self._header_in(Span(previous.end, first.start), after_role="user"):
            return found
        words = [word for word in self.boundaries.opening("user", self.chat).header if not word.isspace()]
        if words and words[-1] in self.text[previous.end : first.start]:
            raise UnclearBoundary(first.piece.turn, "begins")
        return previous.end, previous.end

    def end(self, last: Located, following: Located | None) -> tuple[int, str | None]:
        """The answer's end, and the word that ends it. `last` is the answer's last piece."""
        gap_end = following.start if following else len(self.text)
        is_a_call = last.piece.kind == "call"
        if end_word := self.boundaries.any_end_word:
            # A call's arguments follow its name, and may quote an end word.
            quoted = len(end_word.findall(self._arguments(last))) if is_a_call else 0
            for match in itertools.islice(end_word.finditer(self.text, last.end, gap_end), quoted, None):
                return match.end(), match[0]
        if following is None:
            return gap_end, None
        if not is_a_call:
            return last.end, None
        if self.role_of(following) == "assistant" and self.boundaries.end_words:
            return gap_end, None
        raise UnclearBoundary(last.piece.turn, "ends")

    def _header_in(self, gap: Span, after_role: str) -> tuple[int, int] | None:
        """The header need not begin as the probe's did, so its end alone will do, if that stands in only one place."""
        header, prefill = self.boundaries.opening(after_role, self.chat)
        for first_word in range(len(header)):
            rest = "".join(header[first_word:])
            if first_word and (not rest.strip() or self.text.count(rest, gap.start, gap.end) > 1):
                break
            place = self.text.find(rest, gap.start, gap.end)
            if place >= 0:
                header_end = place + len(rest)
                return header_end, self._past(prefill, Span(header_end, gap.end))
        return None if header else (gap.start, self._past(prefill, gap))

    def _past(self, prefill: str, gap: Span) -> int:
        if not prefill:
            return gap.start
        if not self.text.startswith(prefill, gap.start, gap.end):
            # A closing tag alone is what the generation prompt has where thinking is turned off.
            is_closed_at_once = self.text.startswith(_END_OF_THINKING, gap.start, gap.end)
            return gap.start + len(_END_OF_THINKING) if is_closed_at_once else gap.start
        end = gap.start + len(prefill)
        # Line breaks that follow each other are usually one token, which then belongs to the prefill.
        return end_of_line_breaks(self.text, end) if prefill.endswith("\n") else end

    def _arguments(self, call: Located) -> str:
        function = function_of(self.chat.turns[call.piece.turn]["tool_calls"][call.piece.key])
        return json.dumps(function.get("arguments"), ensure_ascii=False, default=str)
