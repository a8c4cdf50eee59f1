"""Small chats with texts that are easy to find, from which we learn how a template writes any chat."""

from hf_clm.system.types import JsonObject

QUESTION = "Zqquestion"
ANSWER = "Zqanswer"
NEXT_QUESTION = "Zqnext"
LAST_ANSWER = "Zqlast"
FUNCTION = "zqfunction"
ARGUMENT = "Zqargument"
NEXT_ARGUMENT = "Zqsecond"
RESULT = "Zqresult"
_CALL_ID = "zqcall001"  # Mistral's templates insist on nine letters or digits.

TOOLS: list[JsonObject] = [
    {
        "type": "function",
        "function": {
            "name": FUNCTION,
            "description": "Looks it up.",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "What to look up."}},
                "required": ["key"],
            },
        },
    }
]
TWO_ROUNDS: list[JsonObject] = [
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": ANSWER},
    {"role": "user", "content": NEXT_QUESTION},
    {"role": "assistant", "content": LAST_ANSWER},
]


def _call(argument: str) -> JsonObject:
    return {"id": _CALL_ID, "type": "function", "function": {"name": FUNCTION, "arguments": {"key": argument}}}


TWO_CALLS: list[JsonObject] = [
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": "", "tool_calls": [_call(ARGUMENT), _call(NEXT_ARGUMENT)]},
]
CALL_AND_RESULT: list[JsonObject] = [
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": "", "tool_calls": [_call(ARGUMENT)]},
    {"role": "tool", "content": RESULT, "tool_call_id": _CALL_ID, "name": FUNCTION},
    {"role": "assistant", "content": ANSWER},
    {"role": "user", "content": NEXT_QUESTION},
    {"role": "assistant", "content": LAST_ANSWER},
]


def between(text: str, first: str, second: str | None = None) -> str:
    """The text from the end of `first` to `second`, or to the end. Raises ValueError if either is missing."""
    _, found, rest = text.rpartition(first)
    if not found or (second is not None and second not in rest):
        raise ValueError("the chat template leaves turns out, or changes their order or their text.")
    return rest if second is None else rest.partition(second)[0]
