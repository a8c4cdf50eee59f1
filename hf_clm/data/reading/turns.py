"""Turns, from the forms in which people keep them to the one that `Conversation` describes."""

from typing import NamedTuple

from hf_clm.data.reading.content import Content, content_of, refuse_media, result_of
from hf_clm.data.reading.tools import calls_of, nested_calls_of
from hf_clm.data.reading.values import as_json_type, check_unicode, describe, is_blank
from hf_clm.system.types import Json, JsonObject

_CALL = "function_call"  # ShareGPT's role for a turn of the assistant whose text is its calls
_NAMES_OF_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"),
    _CALL: ("function_call", "function-call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "function-response", "tool_response"),
    "ipython": ("ipython",),
}
_ROLES = {name: role for role, names in _NAMES_OF_ROLES.items() for name in names}
_PLAIN_ROLES = ("user", "assistant", "system")
_RESULT_ROLES = ("tool", "ipython")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_LABEL_KEYS = {"name", "tool_call_id", "weight"}  # These hold nothing that a turn says.
_WEIGHTS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


class Turns(NamedTuple):
    turns: list[JsonObject]
    are_plain: bool  # whether they are what `raw_turns_of` gives, but for nulls, and have no weight


def turns_of(values: list[Json]) -> Turns:
    turns: list[JsonObject] = []
    are_plain = True
    for number, value in enumerate(values, 1):
        if not isinstance(value, dict):
            raise ValueError(f'each message must be {{"role": …, "content": …}}, not {describe(value)}.')
        # Tables fill absent keys with null, and templates test for the presence of a key.
        given = {key: item for key, item in value.items() if item is not None}
        if len(given) == 2 and given.get("role") in _PLAIN_ROLES and isinstance(given.get("content"), str):
            check_unicode(given["content"])
            turns.append(given)
            continue
        rest = dict(given)
        role = _take_role(rest)
        try:
            turn = _turn_of(role, rest)
        except ValueError as error:
            raise ValueError(f"in turn {number}, {error}") from None
        if turn.keys() == given.keys():
            turn = {key: turn[key] for key in given}  # A template may print the keys in their order.
        are_plain = are_plain and _is_plain(turn, given)
        if role == _CALL and turns and _can_join(turns[-1], turn):
            turns[-1]["tool_calls"] = turns[-1].get("tool_calls", []) + turn["tool_calls"]
        else:
            turns.append(turn)
    return Turns(turns, are_plain)


def raw_turns_of(value: Json) -> list[JsonObject]:
    """The turns unchanged, for a stored run that began so. The messages here enter the digest of a data set object."""
    if not isinstance(value, list):
        raise ValueError(f"messages must be a list, not {describe(value)}.")
    messages = []
    for message in value:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f'each message must be {{"role": …, "content": …}}, not {describe(message)}.')
        content = message.get("content")
        if not isinstance(content, str | list) and not message.get("tool_calls"):
            raise ValueError(f"a message's content must be a string, not {describe(content)}.")
        messages.append({key: item for key, item in message.items() if item is not None or key == "content"})
    return messages


def is_turn(value: Json) -> bool:
    if not isinstance(value, dict):
        return False
    return ("role" in value or "from" in value) and any(key in value for key in ("content", "value", "tool_calls"))


def _is_plain(turn: JsonObject, given: JsonObject) -> bool:
    is_valid_raw_turn = "content" in turn or "tool_calls" in turn
    is_unchanged = turn == {key: as_json_type(item) for key, item in given.items()}  # `==` cannot compare arrays.
    return is_valid_raw_turn and is_unchanged and "weight" not in turn


def _take_role(given: JsonObject) -> str:
    """Templates know roles that we do not, so any `role` passes. An unknown `from` is a speaker of unknown side."""
    key = "role" if "role" in given else "from"
    name = given.get(key)
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f'each message must be {{"role": …, "content": …}}, not {describe(given)}.')
    del given[key]
    role = _ROLES.get(name) or _ROLES.get(name.strip().lower())
    if role is None and key == "from":
        raise ValueError(
            f"a turn is from {describe(name)}, who may be the user or the assistant. "
            'Rename it to human or gpt, or put it under "role" to hand it to the template as it is.'
        )
    return role or name


def _turn_of(role: str, given: JsonObject) -> JsonObject:
    """The keys that we know are taken out of `given`, and those that are left go to the template unchanged."""
    value = given.pop("content", None)
    if value is None or (is_blank(value) and isinstance(given.get("value"), str)):
        value = given.pop("value", None)
    if not given and type(value) is str and role != _CALL:  # Most turns of ShareGPT need no more than this.
        check_unicode(value)
        return {"role": role, "content": value}

    refuse_media(given, "the message")
    value = as_json_type(value)
    if is_blank(value) and not is_blank(given.get("refusal")):
        value = given.pop("refusal")
    calls = calls_of(given.pop("tool_calls", None), "tool_calls")
    calls += nested_calls_of(given.pop("function_call", None), "function_call")
    if role == _CALL:
        calls += nested_calls_of(value, "the call")
        role, value = "assistant", None
    if calls and role != "assistant":
        raise ValueError(f"the role {describe(role)} calls a tool, which only the assistant can.")

    if value is None:
        content = Content("")
    else:
        content = result_of(value) if role in _RESULT_ROLES else content_of(value, "the content")
    reasoning = _take_reasoning(given, content)
    # Any other key of a turn without content may be its text, under a name that we do not know.
    may_be_empty = role in ("system", *_RESULT_ROLES) and given.keys() <= _LABEL_KEYS
    if value is None and not (calls or reasoning or may_be_empty):
        raise ValueError("a message's content must be a string, not null.")

    turn: JsonObject = {"role": role}
    if value is not None or may_be_empty:
        turn["content"] = content.text
    if reasoning:
        turn["reasoning_content"] = reasoning
    if calls:
        turn["tool_calls"] = calls
    if _weight_of(given.pop("weight", None)) == 0:
        turn["weight"] = 0
    return turn | given


def _take_reasoning(given: JsonObject, content: Content) -> str:
    texts = {content.reasoning}
    for key in _REASONING_KEYS:
        value = as_json_type(given.pop(key, None))
        if isinstance(value, int | float):
            raise ValueError(f"{key} must be a string, not {describe(value)}.")
        if value is not None:
            texts.add("".join(content_of(value, key)))
    texts.discard("")
    if len(texts) > 1:
        raise ValueError("there are two different texts of reasoning, so one would be lost. Keep one of them.")
    return texts.pop() if texts else ""


def _weight_of(value: Json) -> int:
    if is_blank(value):
        return 1
    weight = _WEIGHTS.get(str(value).strip().lower())
    if weight is None:
        raise ValueError(f"weight must be 0 or 1, not {describe(value)}. A turn is either trained on or not.")
    return weight


def _can_join(before: JsonObject, call: JsonObject) -> bool:
    """ShareGPT needs a turn for what the assistant says and one for each call. To a template they are one turn."""
    has_only_calls = call.keys() <= {"role", "content", "tool_calls", "weight"}
    return before["role"] == "assistant" and before.get("weight") == call.get("weight") and has_only_calls
