"""Tools and their calls, from the forms in which people keep them to the one that chat templates take."""

from hf_clm.data.reading.values import decoded, describe, list_of
from hf_clm.system.types import Json, JsonObject

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_OTHER_CALL_KEYS = ("name", "id", "call_id", "type", "index")


def tools_of(value: Json, name: str) -> list[JsonObject]:
    return [_tool_of(tool) for tool in list_of(value, name)]


def calls_of(value: Json, name: str) -> list[JsonObject]:
    """A template may print a call as it is, so each keeps its form and the order of its keys."""
    return [_call_of(call) for call in list_of(value, name)]


def nested_calls_of(value: Json, name: str) -> list[JsonObject]:
    """For the calls that no template reads as they are kept: ShareGPT's, and those of OpenAI's older format."""
    return [call if "function" in call else _nested(call) for call in calls_of(value, name)]


def _nested(call: JsonObject) -> JsonObject:
    nested = {"type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
    return {"id": call["id"], **nested} if "id" in call else nested


def _tool_of(value: Json) -> JsonObject:
    if callable(value):
        return _tool_of_python_function(value)
    tool = _without_null_function(decoded(value, "a tool"))
    if isinstance(tool, dict) and "function" not in tool:
        tool = {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
    function = _named_function(tool)
    if function is None:
        raise ValueError(f'each tool must be {{"name": …, "parameters": …}}, not {describe(value)}.')
    if isinstance(function.get("parameters"), str):
        function = {**function, "parameters": decoded(function["parameters"], "a tool's parameters") or {}}
    # A template prints a tool as it is, so the keys keep their order.
    return {**tool, "function": function} if "type" in tool else {"type": "function", **tool, "function": function}


def _tool_of_python_function(function: Json) -> JsonObject:
    from transformers.utils import chat_template_utils

    try:
        return chat_template_utils.get_json_schema(function)
    except (chat_template_utils.DocstringParsingException, chat_template_utils.TypeHintParsingException) as error:
        raise ValueError(f"{error}.") from None


def _call_of(value: Json) -> JsonObject:
    call = _without_null_function(decoded(value, "a tool call"))
    function = _named_function(call)
    if function is None:
        raise ValueError(f'each tool call must be {{"name": …, "arguments": …}}, not {describe(value)}.')
    key = _key_of_arguments(function)
    with_arguments = {name: item for name, item in function.items() if name != key or key == "arguments"}
    with_arguments["arguments"] = _arguments_of(function.get(key), function["name"])
    return with_arguments if function is call else {**call, "function": with_arguments}


def _without_null_function(holder: Json) -> Json:
    """A table of flat and nested ones gives the flat ones that key too."""
    if isinstance(holder, dict) and "function" in holder and holder["function"] is None:
        return {key: item for key, item in holder.items() if key != "function"}
    return holder


def _named_function(holder: Json) -> JsonObject | None:
    """The object under "function", or else the holder itself. None if that has no name."""
    if not isinstance(holder, dict):
        return None
    function = decoded(holder["function"], "a function") if "function" in holder else holder
    if isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]:
        return function
    return None


def _key_of_arguments(function: JsonObject) -> str:
    given = [key for key, item in function.items() if item is not None and key not in _OTHER_CALL_KEYS]
    for key in _ARGUMENT_KEYS:
        if key in given:
            return key
    if given:
        raise ValueError(f'a call must have its arguments under "arguments", not under {describe(given[0])}.')
    return "arguments"


def _arguments_of(value: Json, function_name: str) -> JsonObject:
    if type(value) is dict:
        return value
    name = f"arguments in the call of {describe(function_name)}"
    arguments = decoded(value, name)
    if isinstance(arguments, str):  # Text that a converter took for an object is encoded twice.
        arguments = decoded(arguments, name)
    if arguments is None or arguments == []:
        return {}
    if not isinstance(arguments, dict):
        raise ValueError(f"{name} must be an object, not {describe(arguments)}.")
    return arguments
