"""One chat template: a chat's text, what the template dropped of it, and where its answers are."""

from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from hf_clm.model.chat_template import locating, probes
from hf_clm.model.chat_template.answers import Answer, find_answers
from hf_clm.model.chat_template.boundaries import Boundaries
from hf_clm.model.chat_template.forms import Forms, with_call_ids
from hf_clm.model.chat_template.locating import Locations, Piece
from hf_clm.model.chat_template.outlines import Outlines
from hf_clm.model.chat_template.rendering import Chat, Renderer, Span, has_generation_tags
from hf_clm.system.types import JsonObject


@dataclass(frozen=True)
class Rendered:
    chat: Chat
    text: str
    locations: Locations


class ChatTemplate:
    """Its methods raise ValueError with what is wrong. `variables` are those that all chats share."""

    def __init__(self, source: str, tokenizer: PreTrainedTokenizerBase, variables: JsonObject) -> None:
        self.source = source
        self.has_generation_tags = has_generation_tags(source)
        self._variables = variables
        self._renderer = Renderer(source, tokenizer)
        self._forms = Forms(self._renderer, variables)
        self._boundaries = Boundaries(self._renderer, self._forms, tokenizer.get_added_vocab())
        self._outlines = Outlines()
        self._knows_reasoning = "think" in source or "reasoning" in source

    @property
    def end_words(self) -> list[str]:
        """The words with which the template ends an assistant's turn."""
        return self._boundaries.end_words

    def is_a_token(self, word: str | None) -> bool:
        return word is not None and self._boundaries.is_a_token(word)

    def render(self, chat: Chat, *, generation_prompt: bool = False) -> Rendered:
        """Refuses a chat of which the template would drop something."""

        def text_of(turns: list[JsonObject]) -> str:
            return self._renderer.text(self._adapted(chat._replace(turns=turns)), generation_prompt=generation_prompt)

        try:
            text = text_of(chat.turns)
        except ValueError:
            if not any(turn.get("tool_calls") for turn in chat.turns):
                raise
            chat = chat._replace(turns=with_call_ids(chat.turns))
            text = text_of(chat.turns)
        rendered = Rendered(chat, text, self._outlines.locate(chat.turns, text, text_of))
        self._check_nothing_dropped(rendered)
        return rendered

    def prompt(self, chat: Chat) -> str:
        """The text after which the model writes its answer."""
        return self.render(chat, generation_prompt=True).text

    def answers(self, rendered: Rendered) -> list[Answer]:
        return find_answers(rendered.chat, rendered.text, rendered.locations, self._boundaries)

    def generation_spans(self, chat: Chat) -> list[Span]:
        return self._renderer.generation_spans(self._adapted(chat))

    def check_answers_can_be_found(self) -> None:
        self.answers(self.render(Chat(probes.TWO_ROUNDS, tools=None, variables=self._variables)))

    def _adapted(self, chat: Chat) -> Chat:
        return chat._replace(turns=self._forms.adapted(chat.turns))

    def _check_nothing_dropped(self, rendered: Rendered) -> None:
        turns = rendered.chat.turns
        for piece in rendered.locations.dropped:
            is_earlier_reasoning = piece.kind == "reasoning" and piece.turn < len(turns) - 1
            if piece.start < piece.end and not (is_earlier_reasoning and self._knows_reasoning):
                raise _dropped(_named(piece, turns))
        if rendered.chat.tools and not self._forms.prints_tools:
            raise _dropped("the list of tools")
        for piece, start, end in rendered.locations.found:
            # A template may also cut reasoning out of the middle of a text, by tags of its own.
            is_last_answer = piece.turn == len(turns) - 1 and turns[piece.turn]["role"] == "assistant"
            if is_last_answer and end - start < piece.end - piece.start:
                written, given = rendered.text[start:end], locating.text_of(piece, turns)
                if _length_without_spaces(written) < _length_without_spaces(given):
                    raise _dropped(f"part of {_named(piece, turns)}")


def template_of(tokenizer: PreTrainedTokenizerBase, variables: JsonObject, *, with_tools: bool = False) -> ChatTemplate:
    """A tokenizer may have a second template, for chats with tools. Raises ValueError if it has none at all."""
    return ChatTemplate(tokenizer.get_chat_template(tools=[] if with_tools else None), tokenizer, variables)


def stop_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens at which an assistant's turn ends. A template that we cannot make sense of gives none."""
    sources = tokenizer.chat_template
    if not sources:
        return []
    added_tokens = tokenizer.get_added_vocab()
    ids = []
    for source in sources.values() if isinstance(sources, dict) else [sources]:
        try:
            words = ChatTemplate(source, tokenizer, variables={}).end_words
        except ValueError:
            continue
        ids += [added_tokens[word] for word in words if word in added_tokens]
    return list(dict.fromkeys(ids))


def _dropped(what: str) -> ValueError:
    return ValueError(
        f"the chat template drops {what}. Set chat_template to one that has a place for it, or take it out of the row."
    )


def _named(piece: Piece, turns: list[JsonObject]) -> str:
    what = {"content": "text", "reasoning": "reasoning", "call": "tool call"}[piece.kind]
    return f"the {what} of turn {piece.turn + 1} ({turns[piece.turn]['role']})"


def _length_without_spaces(text: str) -> int:
    return sum(map(len, text.split()))
