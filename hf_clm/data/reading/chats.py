"""Rows of messages, prompts and instructions, to what the tokenizer gets. A bad row raises ValueError."""

import json
import re

from hf_clm.config.prompt_format import PromptFormat
from hf_clm.config.row_shapes import (
    COMPLETION,
    FUNCTIONS,
    HISTORY,
    INPUT,
    INSTRUCTION,
    MEDIA,
    MESSAGES,
    OUTPUT,
    PROMPT,
    SYSTEM,
    TEMPLATE_VARIABLES,
    TOOLS,
)
from hf_clm.data.reading.columns import Columns
from hf_clm.data.reading.conversation import Completion, Conversation
from hf_clm.data.reading.tools import tools_of
from hf_clm.data.reading.turns import is_turn, turns_of
from hf_clm.data.reading.values import as_json_type, decoded, describe, is_blank, list_of, text_of
from hf_clm.errors import suggestion
from hf_clm.system.types import Json, JsonObject, Row

_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_TURNS_AS_PYTHON_PRINTS_THEM = re.compile(r"\[\{'(role|from)': '\w+', '(content|value)': |\[\{'content': .*?'role': ")
_EMPTY_AS_JSON_TEXT = ("[]", "{}", "null")


def chat_of(row: Row, columns: Columns, prompt_format: PromptFormat | None) -> Conversation | Completion:
    cells = _Cells(row, columns)
    for column in cells.filled:
        if column in MEDIA:
            raise ValueError(f"the row has {cells.name(column)}, and only text can be trained on. {_to_ignore(column)}")
    kind = columns.shape.kind
    if kind == MESSAGES:
        return _of_messages(cells)
    if prompt_format:
        return _formatted(cells, prompt_format)
    return _of_prompt(cells) if kind == PROMPT else _of_instruction(cells)


class _Cells:
    """A row's values, by our names for its columns."""

    def __init__(self, row: Row, columns: Columns) -> None:
        self.row = row
        self.columns = columns
        required = columns.shape.required
        # The optional columns that hold something.
        self.filled = [
            column for column, name in columns.names.items() if column not in required and _holds(column, row[name])
        ]

    def name(self, column: str) -> str:
        return self.columns.names[column]

    def value(self, column: str) -> Json:
        return self.row[self.name(column)]

    def text(self, column: str) -> str:
        return text_of(self.value(column), self.name(column))

    def items(self, column: str) -> list[Json]:
        return list_of(self.value(column), self.name(column)) if column in self.filled else []


def _holds(column: str, value: Json) -> bool:
    is_empty_json = column not in (INPUT, SYSTEM) and isinstance(value, str) and value in _EMPTY_AS_JSON_TEXT
    return not is_blank(value) and not is_empty_json


def _of_messages(cells: _Cells) -> Conversation:
    (column,) = cells.columns.shape.required
    stored = cells.value(column)
    values = decoded(stored, cells.name(column))
    if not isinstance(values, list):
        raise ValueError(f"{cells.name(column)} must be a list, not {describe(values)}.")
    turns, are_plain = turns_of(values)
    conversation = _conversation(cells, turns)
    is_messages = column == MESSAGES and cells.name(column).strip().lower() == MESSAGES
    if are_plain and is_messages and values is stored and _adds_only_unchanged_tools(cells, conversation):
        return Conversation(turns, conversation.tools, is_plain=True)
    return conversation


def _adds_only_unchanged_tools(cells: _Cells, conversation: Conversation) -> bool:
    raw_tools = cells.row.get(TOOLS)
    if raw_tools is None:
        return not cells.filled
    if cells.filled not in ([], [TOOLS]) or not isinstance(raw_tools, list | str):
        return False
    try:
        parsed_tools = json.loads(raw_tools) if isinstance(raw_tools, str) else raw_tools
    except (ValueError, RecursionError):
        return False
    return (parsed_tools or None) == conversation.tools


def _of_prompt(cells: _Cells) -> Conversation | Completion:
    """If only one of the two is turns, the other is the user's turn or the assistant's."""
    prompt = _turns_in(cells, PROMPT, may_be_json_text=True)
    # After a prompt of text, JSON is what the model should write.
    completion = _turns_in(cells, COMPLETION, may_be_json_text=prompt is not None)
    if prompt is None and completion is None:
        if cells.filled:
            column = cells.filled[0]
            raise ValueError(
                f"a prompt and a completion as text are joined as they are, so {cells.name(column)} would be lost. "
                f"To make a chat of them, set columns to {{instruction: {cells.name(PROMPT)}, "
                f"output: {cells.name(COMPLETION)}}}. {_to_ignore(column)}"
            )
        return Completion(cells.text(PROMPT), cells.text(COMPLETION))
    if prompt is None:
        prompt = [_turn("user", cells.text(PROMPT))]
    if completion is None:
        completion = [_turn("assistant", cells.text(COMPLETION))]
    if prompt and not completion:
        raise ValueError(f"{cells.name(COMPLETION)} has no turns.")
    conversation = _conversation(cells, prompt + completion)
    return conversation._replace(prompt_turns=len(conversation.turns) - len(completion))


def _turns_in(cells: _Cells, column: str, may_be_json_text: bool) -> list[JsonObject] | None:
    """None if the column holds text."""
    value = as_json_type(cells.value(column))
    if isinstance(value, str) and may_be_json_text and _is_turns_as_text(value):
        value = decoded(value, cells.name(column))
    if not isinstance(value, list | dict):
        return None
    try:
        return turns_of(list_of(value, cells.name(column))).turns
    except ValueError as error:
        raise ValueError(f"{cells.name(column)}: {error}") from None


def _is_turns_as_text(text: str) -> bool:
    if not _LIST_OF_OBJECTS.match(text):
        return False
    try:
        return all(map(is_turn, json.loads(text)))
    except (ValueError, RecursionError):
        return bool(_TURNS_AS_PYTHON_PRINTS_THEM.match(text))


def _of_instruction(cells: _Cells) -> Conversation:
    request = _instruction_with_input(cells)
    answer = cells.text(OUTPUT)
    if not (request or answer or cells.filled):
        return Conversation([])
    return _conversation(cells, [*_history(cells), _turn("user", request), _turn("assistant", answer)])


def _instruction_with_input(cells: _Cells) -> str:
    if INPUT not in cells.filled:
        return cells.text(INSTRUCTION)
    if is_blank(cells.value(INSTRUCTION)):
        return cells.text(INPUT)
    return f"{cells.text(INSTRUCTION)}\n{cells.text(INPUT)}"


def _history(cells: _Cells) -> list[JsonObject]:
    entries = [as_json_type(entry) for entry in cells.items(HISTORY)]
    if all(map(is_turn, entries)):
        return turns_of(entries).turns
    name = f"each entry of {cells.name(HISTORY)}"
    turns = []
    for entry in entries:
        if not isinstance(entry, list) or len(entry) != 2:
            raise ValueError(f"{name} must be a pair [instruction, output], not {describe(entry)}.")
        request, answer = (text_of(text, f"each text of {cells.name(HISTORY)}") for text in entry)
        turns += [_turn("user", request), _turn("assistant", answer)]
    return turns


def _conversation(cells: _Cells, turns: list[JsonObject]) -> Conversation:
    """The turns, with what the row's other columns add."""
    if not cells.filled:
        return Conversation(turns)
    if SYSTEM in cells.filled:
        turns = _with_system(turns, cells.text(SYSTEM), cells.name(SYSTEM))
    tools = []
    for column in (TOOLS, FUNCTIONS):
        if column in cells.filled:
            tools += tools_of(cells.value(column), cells.name(column))
    return Conversation(turns, tools=tools or None, template_variables=_template_variables(cells))


def _with_system(turns: list[JsonObject], system: str, name: str) -> list[JsonObject]:
    if not turns or turns[0]["role"] != "system":
        return [_turn("system", system), *turns]
    own_system = turns[0].get("content", "").strip()
    if not own_system:
        return [turns[0] | {"content": system}, *turns[1:]]
    if own_system != system.strip():
        raise ValueError(f"the column {name} and the first turn give different system prompts. {_to_ignore(SYSTEM)}")
    return turns


def _template_variables(cells: _Cells) -> JsonObject | None:
    if TEMPLATE_VARIABLES not in cells.filled:
        return None
    name = cells.name(TEMPLATE_VARIABLES)
    variables = decoded(cells.value(TEMPLATE_VARIABLES), name)
    if not isinstance(variables, dict) or not all(isinstance(key, str) for key in variables):
        raise ValueError(f'{name} must be an object such as {{"enable_thinking": false}}, not {describe(variables)}.')
    return {key: value for key, value in variables.items() if value is not None} or None


def check_format(row: Row, columns: Columns) -> None:
    """Whether prompt_format fits the row's required columns."""
    request, answer = columns.shape.required
    names = columns.names
    if request == PROMPT and _turns_in(_Cells(row, columns), PROMPT, may_be_json_text=True) is not None:
        raise ValueError(f"prompt_format needs text, and {names[PROMPT]} holds turns. Remove prompt_format.")
    if names[request] not in columns.fields.values():
        raise ValueError(f"prompt_format leaves out the column {names[request]}. Add the field {{{request}}}.")
    if names[answer] in columns.fields.values():
        raise ValueError(f"prompt_format has the column {names[answer]}, which follows it anyway. End it before that.")


def _formatted(cells: _Cells, prompt_format: PromptFormat) -> Completion:
    check_format(cells.row, cells.columns)
    request, answer = cells.columns.shape.required
    unused = [column for column in cells.filled if cells.name(column) not in cells.columns.fields.values()]
    for column in unused:
        if column != INPUT:  # That one follows its instruction, as it does in a chat.
            to_add = f"Add the field {{{SYSTEM}}}" if column == SYSTEM else "Use a chat template in its place"
            raise ValueError(f"prompt_format leaves out {cells.name(column)}. {to_add}. {_to_ignore(column)}")

    values = {}
    for field in prompt_format.fields:
        is_request = cells.columns.fields.get(field) == cells.name(request)
        if is_request:
            values[field] = _instruction_with_input(cells) if INPUT in unused else cells.text(request)
        else:
            values[field] = _field_text(cells, field)
    completion = cells.text(answer)
    if not completion and not any(values.values()):
        return Completion("", "")
    return Completion(prompt_format.filled(values), completion)


def _field_text(cells: _Cells, field: str) -> str:
    name = cells.columns.fields.get(field)
    if name is not None:
        return "" if is_blank(cells.row[name]) else text_of(cells.row[name], name)
    if field in cells.columns.shape.optional:
        return ""
    similar = suggestion(field, [name for name in cells.row if isinstance(name, str)])
    raise ValueError(f"prompt_format has the field {{{field}}}, and the row has no such column.{similar}")


def _turn(role: str, content: str) -> JsonObject:
    return {"role": role, "content": content}


def _to_ignore(column: str) -> str:
    return f"To train without it, put {{{column}: null}} in columns."
