"""A chat to text, with the same result on every day."""

import re
from datetime import datetime
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from hf_clm.errors import first_line
from hf_clm.system.types import Json, JsonObject

DATE_VARIABLE = "strftime_now"
FIXED_DATE = "2026-01-01"
_DATE_DIRECTIVES = (*"aAbBcdDeFHIjmMpSTxXyY", "-d", "-m", "-H", "-I")
# These steer the rendering itself, so neither a config nor a row may set them.
_RESERVED_VARIABLES = (
    "messages",
    "tools",
    "conversations",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
)
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")


class Chat(NamedTuple):
    """All that a template is given."""

    turns: list[JsonObject]
    tools: list[JsonObject] | None
    variables: JsonObject


class Span(NamedTuple):
    """A stretch of a text, in characters."""

    start: int
    end: int


def check_variables(variables: JsonObject) -> None:
    """Raises ValueError."""
    for name in _RESERVED_VARIABLES:
        if name in variables:
            raise ValueError(f"chat_template_kwargs cannot set {name}. Remove it.")
    _date_in(variables)


def has_generation_tags(source: str) -> bool:
    return bool(_GENERATION_TAG.search(source))


class Renderer:
    """Its methods raise ValueError for a chat that the template rejects."""

    def __init__(self, source: str, tokenizer: PreTrainedTokenizerBase) -> None:
        self.source = source
        self._special_tokens: JsonObject = tokenizer.special_tokens_map
        self._sources_by_date: dict[datetime, str] = {}

    def text(self, chat: Chat, *, generation_prompt: bool = False) -> str:
        texts, _ = self._render(chat, add_generation_prompt=generation_prompt)
        return texts[0]

    def generation_spans(self, chat: Chat) -> list[Span]:
        """What the template's own {% generation %} tags enclose."""
        _, spans = self._render(chat, return_assistant_tokens_mask=True)
        return [Span(start, end) for start, end in spans[0] if start < end]

    def _render(self, chat: Chat, **options: bool) -> tuple[list[str], list[list[tuple[int, int]]]]:
        source = self._source_for(chat.variables)
        variables: JsonObject = self._special_tokens | chat.variables | options
        variables.pop(DATE_VARIABLE, None)
        tools: Json = chat.tools  # transformers also takes functions here, and a list's type must match exactly.
        try:
            # It is annotated as returning a string, but it returns the texts and their generation spans.
            return render_jinja_template(  # type: ignore[return-value]
                conversations=[chat.turns], tools=tools, chat_template=source, **variables
            )
        except MemoryError:
            raise
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"the chat template rejects these messages: {first_line(error)}.") from error

    def _source_for(self, variables: JsonObject) -> str:
        if DATE_VARIABLE not in self.source:
            return self.source
        date = _date_in(variables)
        if date not in self._sources_by_date:
            self._sources_by_date[date] = _stopped_clock(date) + self.source
        return self._sources_by_date[date]


def _date_in(variables: JsonObject) -> datetime:
    given = variables.get(DATE_VARIABLE, FIXED_DATE)
    try:
        return datetime.fromisoformat(str(given))
    except ValueError:
        raise ValueError(
            f"chat_template_kwargs: {DATE_VARIABLE} must be a date such as {FIXED_DATE}, not {given!r}."
        ) from None


def _stopped_clock(date: datetime) -> str:
    """A macro that hides transformers' strftime_now, since a template cannot be passed a function.

    Jinja drops the line break after the macro, so the template that follows renders as it would alone.
    """
    filters = "".join(f" | replace('%{letters}', '{date.strftime('%' + letters)}')" for letters in _DATE_DIRECTIVES)
    return "{% macro " + DATE_VARIABLE + "(format) %}{{ format" + filters + " }}{% endmacro %}\n"
