"""Templates disagree on how a turn is spelled. A turn goes to the template as it is, unless that would go wrong."""

import itertools
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

from hf_clm.model.chat_template import probes
from hf_clm.model.chat_template.rendering import Chat, Renderer
from hf_clm.system.types import Json, JsonObject

# What a turn has for its content beside calls, if it has no text.
_NoText = Literal["empty", "absent", "null"]


class _CallForm(NamedTuple):
    nested: bool  # {"function": {"name": …}}, and not {"name": …}
    no_text: _NoText
    arguments_as_text: bool


# The most common come first.
_CALL_FORMS = [
    _CallForm(nested=nested, no_text=no_text, arguments_as_text=as_text)
    for nested, as_text, no_text in itertools.product((True, False), (False, True), get_args(_NoText))
]
# Python's spelling of a mapping, and JSON that was encoded twice.
_MISPRINTED_ARGUMENTS = (str({"key": probes.ARGUMENT}), f'\\"{probes.ARGUMENT}\\"')


def function_of(call: JsonObject) -> JsonObject:
    """The mapping that has the call's name and arguments."""
    return call.get("function", call)


def with_call_ids(turns: list[JsonObject]) -> list[JsonObject]:
    """For templates that insist on them: each call has an id, and each result its call's id and name.

    Results that do not say which call they answer are taken to come in the order of the calls.
    """
    completed = []
    numbers = itertools.count(1)
    unanswered: list[JsonObject] = []
    for turn in turns:
        if turn.get("tool_calls"):
            unanswered = [{"id": f"call{next(numbers):05d}"} | call for call in turn["tool_calls"]]
            turn = turn | {"tool_calls": list(unanswered)}
        elif turn["role"] == "tool" and unanswered:
            call = next((call for call in unanswered if call["id"] == turn.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            turn = {"tool_call_id": call["id"], "name": function_of(call)["name"]} | turn
        completed.append(turn)
    return completed


@dataclass
class Forms:
    renderer: Renderer
    variables: JsonObject

    def adapted(self, turns: list[JsonObject]) -> list[JsonObject]:
        return [self._adapted_turn(turn) for turn in turns]

    @cached_property
    def prints_tools(self) -> bool:
        return probes.FUNCTION in self._text_or_nothing(self.adapted(probes.TWO_ROUNDS[:2]), probes.TOOLS)

    @cached_property
    def _needs_parts(self) -> bool:
        """Templates for models that also see images may read only a list of parts."""
        turns = probes.TWO_ROUNDS[:2]
        if probes.ANSWER in self._text_or_nothing(turns):
            return False
        return probes.ANSWER in self._text_or_nothing([_with_parts(turn) for turn in turns])

    @cached_property
    def _readable_call_forms(self) -> list[_CallForm]:
        return [form for form in _CALL_FORMS if self._prints_a_call(form)]

    def _prints_a_call(self, form: _CallForm) -> bool:
        question, call = probes.CALL_AND_RESULT[:2]
        turns = [question, _in_form(call, form)]
        if self._needs_parts:
            turns = [_with_parts(turn) for turn in turns]
        text = self._text_or_nothing(turns).partition(probes.QUESTION)[2]
        is_misprinted = "None" in text or any(misprint in text for misprint in _MISPRINTED_ARGUMENTS)
        return probes.FUNCTION in text and probes.ARGUMENT in text and not is_misprinted

    def _adapted_turn(self, turn: JsonObject) -> JsonObject:
        if turn.get("tool_calls"):
            readable = self._readable_call_forms
            if _form_of(turn) not in readable:
                turn = _in_form(turn, (readable or _CALL_FORMS)[0])
        elif "content" not in turn:
            turn = turn | {"content": ""}
        return _with_parts(turn) if self._needs_parts else turn

    def _text_or_nothing(self, turns: list[JsonObject], tools: list[JsonObject] | None = None) -> str:
        try:
            return self.renderer.text(Chat(turns, tools, self.variables))
        except ValueError:
            return ""


def _with_parts(turn: JsonObject) -> JsonObject:
    return turn | {"content": [{"type": "text", "text": turn.get("content") or ""}]}


def _form_of(turn: JsonObject) -> _CallForm | None:
    """None if the turn's calls differ in their form."""
    nestings = {"function" in call for call in turn["tool_calls"]}
    if len(nestings) > 1:
        return None
    return _CallForm(nested=nestings.pop(), no_text="empty" if "content" in turn else "absent", arguments_as_text=False)


def _in_form(turn: JsonObject, form: _CallForm) -> JsonObject:
    turn = turn | {"tool_calls": [_call_in_form(call, form) for call in turn["tool_calls"]]}
    if not turn.get("content"):
        turn["content"] = None if form.no_text == "null" else ""
        if form.no_text == "absent":
            del turn["content"]
    return turn


def _call_in_form(call: JsonObject, form: _CallForm) -> JsonObject:
    function = function_of(call)
    arguments: Json = function.get("arguments", {})
    if form.arguments_as_text:
        arguments = json.dumps(arguments, ensure_ascii=False)
    named = {"name": function["name"], "arguments": arguments}
    others = {key: value for key, value in call.items() if key not in ("function", "name", "arguments")}
    if form.nested:
        return others | {"type": "function", "function": named}
    return others | named
