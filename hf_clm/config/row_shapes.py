"""The shapes that a row may have: the one list of their columns, which the checks and every reader go by."""

from collections.abc import Collection
from typing import NamedTuple

# The kinds of row. Each is also the name of a column.
TEXT = "text"
IDS = "input_ids"
MESSAGES = "messages"
PROMPT = "prompt"
INSTRUCTION = "instruction"
# The other columns.
LABELS = "labels"
MASK = "attention_mask"
CONVERSATIONS = "conversations"
COMPLETION = "completion"
OUTPUT = "output"
INPUT = "input"
SYSTEM = "system"
HISTORY = "history"
TOOLS = "tools"
FUNCTIONS = "functions"
TEMPLATE_VARIABLES = "chat_template_kwargs"
MEDIA = ("image", "images", "audio", "audios", "video", "videos")  # These are read only to refuse a row that has any.

ID_COLUMNS = (IDS, LABELS, MASK)
TURN_COLUMNS = (MESSAGES, CONVERSATIONS, PROMPT, COMPLETION)  # Each may hold a list of turns.
NESTED_COLUMNS = (*TURN_COLUMNS, HISTORY, TOOLS, FUNCTIONS, TEMPLATE_VARIABLES)  # Each may hold lists and objects.
_BESIDE_ANY_CHAT = (TOOLS, FUNCTIONS, TEMPLATE_VARIABLES, *MEDIA)


class Shape(NamedTuple):
    kind: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    on_request: tuple[str, ...] = ()  # read only where the option `columns` names them

    @property
    def columns(self) -> tuple[str, ...]:
        return self.required + self.optional + self.on_request


# A row that fits several has the first. A new shape goes last, so that no row changes its meaning.
SHAPES = (
    Shape(IDS, required=(IDS,), optional=(LABELS, MASK)),
    Shape(MESSAGES, required=(MESSAGES,), optional=_BESIDE_ANY_CHAT, on_request=(SYSTEM,)),
    Shape(TEXT, required=(TEXT,)),
    Shape(MESSAGES, required=(CONVERSATIONS,), optional=(SYSTEM, *_BESIDE_ANY_CHAT)),
    Shape(PROMPT, required=(PROMPT, COMPLETION), optional=(SYSTEM, *_BESIDE_ANY_CHAT)),
    Shape(INSTRUCTION, required=(INSTRUCTION, OUTPUT), optional=(INPUT, SYSTEM, HISTORY, *_BESIDE_ANY_CHAT)),
)
# All that a stored run knows, if it began with its turns handed on unchanged.
RAW_SHAPES = (SHAPES[0], Shape(MESSAGES, required=(MESSAGES,), optional=(TOOLS,)), SHAPES[2])
FORMATTED_KINDS = (PROMPT, INSTRUCTION)  # those that prompt_format serves


def shapes_named_by(columns: Collection[str]) -> list[Shape]:
    """The shapes that require any of these columns."""
    return [shape for shape in SHAPES if any(column in columns for column in shape.required)]


def naming(shape: Shape) -> str:
    """The value of the option `columns` that chooses this shape, for a message."""
    return "{" + ", ".join(f"{column}: {column}" for column in shape.required) + "}"
