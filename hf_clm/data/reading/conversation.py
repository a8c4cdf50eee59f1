"""What a row of any shape but text and ids becomes, on its way to the tokenizer."""

from typing import NamedTuple

from hf_clm.system.types import JsonObject


class Conversation(NamedTuple):
    """A chat in one form, whatever form its row had.

    Each turn has a `role`, and a `content` that is a string. Beside calls or reasoning, a null content is left out.
    A turn may also have:
    - `tool_calls`, each flat or nested under "function" as it was, with a `name` and with `arguments` as an object;
    - `reasoning_content`, whichever key the row had for it;
    - `weight`, only where it is 0, for a turn that is read and not trained on;
    - any other key of the row's turn that is not null, such as `name` or `tool_call_id`.
    """

    turns: list[JsonObject]
    tools: list[JsonObject] | None = None  # Each as {"type": "function", "function": {…}}.
    template_variables: JsonObject | None = None  # The row's own chat_template_kwargs.
    prompt_turns: int = 0  # How many of the turns came from a prompt column.
    # Whether the row was `messages`, and `Reading.raw_turns` gives the same turns and tools, but for nulls.
    is_plain: bool = False


class Completion(NamedTuple):
    """Two texts that are joined as they are."""

    prompt: str
    completion: str
