"""What a template writes before an answer and after it, learned from the probes."""

import itertools
import json
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import NamedTuple

from hf_clm.model.chat_template import probes
from hf_clm.model.chat_template.forms import Forms
from hf_clm.model.chat_template.rendering import Chat, Renderer
from hf_clm.system.types import JsonObject

# After the tokenizer's own added tokens: a tag, a white space character, a run of letters, or any other character.
_WORD = r"<[^<>\s]+>|\[/?[A-Z_]+\]|\s|\w+|."
_THINK_TAGS_AT_END = re.compile(r"(</?think>\s*)+$")
_OPENINGS_KEPT = 64


class Opening(NamedTuple):
    """From the end of a turn's text to where the next answer begins."""

    header: list[str]  # As words. It closes that turn, and opens the assistant's.
    prefill: str  # What the generation prompt adds to the header, such as "<think>\n". An earlier turn may lack it.


class Boundaries:
    def __init__(self, renderer: Renderer, forms: Forms, added_tokens: Iterable[str]) -> None:
        self._renderer = renderer
        self._forms = forms
        self._added_tokens = {token for token in added_tokens if token.strip()}
        self._opening = lru_cache(_OPENINGS_KEPT)(self._probed_opening)

    def is_a_token(self, word: str) -> bool:
        return word in self._added_tokens

    def opening(self, after_role: str, chat: Chat) -> Opening:
        """Raises ValueError for a template that cannot render the probe."""
        variables = json.dumps(chat.variables, default=str) if chat.variables else "{}"
        return self._opening(after_role == "tool", bool(chat.tools), variables)

    @cached_property
    def end_words(self) -> list[str]:
        """Those that end an assistant's turn. Raises ValueError for a template that cannot render the probe."""
        text = self._text(probes.TWO_ROUNDS)
        within = self._words(probes.between(text, probes.ANSWER, probes.NEXT_QUESTION))
        at_the_end = self._words(probes.between(text, probes.LAST_ANSWER))
        words = self._end_words_of_an_answer(within, at_the_end)
        closes_turns = bool(_without_spaces(at_the_end))
        return list(dict.fromkeys(words + self._end_words_of_a_call(words, closes_turns)))

    @cached_property
    def any_end_word(self) -> re.Pattern[str] | None:
        return re.compile("|".join(map(re.escape, self.end_words))) if self.end_words else None

    def _end_words_of_an_answer(self, within: list[str], at_the_end: list[str]) -> list[str]:
        """The arguments are what follows an answer within a chat, and at its end."""
        shared = _common_start(within, at_the_end)
        rest_at_the_end = _without_spaces(at_the_end[len(shared) :])
        if rest_at_the_end and rest_at_the_end[0].isalpha():
            # The template always ends with the assistant's header, and the two differ only from the role's name on.
            shared = _without_spaces(shared)[:-1]
        if _without_spaces(shared):
            return _without_spaces(shared)[-1:]
        # The last turn ends in a way of its own. If it has no end at all, the next role's token ends a turn.
        first_within = _without_spaces(within)[:1]
        last = _without_spaces(at_the_end)[:1]
        return [word for word in first_within + last if last or self.is_a_token(word)]

    def _end_words_of_a_call(self, of_an_answer: list[str], closes_turns: bool) -> list[str]:
        try:
            within = probes.between(self._text(probes.CALL_AND_RESULT, probes.TOOLS), probes.ARGUMENT, probes.RESULT)
            at_the_end = probes.between(self._text(probes.CALL_AND_RESULT[:2], probes.TOOLS), probes.ARGUMENT)
        except ValueError:  # The template knows no calls.
            return []
        if any(word in at_the_end for word in of_an_answer):
            return []
        words_within = self._words(within)
        shared = _common_start(words_within, self._words(at_the_end))
        if closes_turns:
            return [word for word in _without_spaces(shared)[-1:] if word not in self._between_two_calls()]
        return [word for word in _without_spaces(words_within[len(shared) :])[:1] if self.is_a_token(word)]

    def _between_two_calls(self) -> str:
        try:
            return probes.between(self._text(probes.TWO_CALLS, probes.TOOLS), probes.ARGUMENT, probes.NEXT_ARGUMENT)
        except ValueError:  # The template takes one call to a turn.
            return ""

    def _probed_opening(self, after_a_result: bool, with_tools: bool, variables_as_json: str) -> Opening:
        variables = json.loads(variables_as_json)
        tools = probes.TOOLS if with_tools else None
        if after_a_result:
            try:
                return self._opening_in(Chat(probes.CALL_AND_RESULT, tools, variables), previous=2)
            except ValueError:  # The template writes a result as it writes any other turn.
                pass
        return self._opening_in(Chat(probes.TWO_ROUNDS, tools, variables), previous=0)

    def _opening_in(self, probe: Chat, previous: int) -> Opening:
        """`previous` is the number of the turn before the probe's first answer."""
        turns = self._forms.adapted(probe.turns)
        previous_text = probe.turns[previous]["content"]
        whole_chat = self._renderer.text(probe._replace(turns=turns))
        before_the_answer = probes.between(whole_chat, previous_text, probes.ANSWER)
        asking = probe._replace(turns=turns[: previous + 1])
        prompt = probes.between(self._renderer.text(asking, generation_prompt=True), previous_text)
        without_prompt = probes.between(self._renderer.text(asking), previous_text)

        header = "".join(_common_start(self._words(prompt), self._words(before_the_answer)))
        unexplained = _THINK_TAGS_AT_END.sub("", before_the_answer[len(header) :]).strip()
        if unexplained and (prompt == without_prompt or prompt.rstrip() != header.rstrip()):
            # The template has no generation prompt, or one that is unlike its headers.
            return Opening(header=self._words(before_the_answer.rstrip(" ")), prefill="")
        header = _THINK_TAGS_AT_END.sub("", header)
        return Opening(header=self._words(header), prefill=prompt[len(header) :])

    def _text(self, turns: list[JsonObject], tools: list[JsonObject] | None = None) -> str:
        return self._renderer.text(Chat(self._forms.adapted(turns), tools, self._forms.variables))

    def _words(self, text: str) -> list[str]:
        tokens = sorted((token for token in self._added_tokens if token in text), key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, tokens), _WORD]), text, re.DOTALL)


def _common_start(one: list[str], other: list[str]) -> list[str]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [word for word, _ in pairs]


def _without_spaces(words: list[str]) -> list[str]:
    return [word for word in words if not word.isspace()]
