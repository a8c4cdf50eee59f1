"""The first rules for turning messages into ids and labels. A stored run that began under them goes on under them.

So this code must keep its results, faults included. New runs use chat_encoder.py.
"""

import json
from array import array
from typing import cast

import numpy as np
from transformers import BatchEncoding
from transformers.utils.chat_template_utils import render_jinja_template

from hf_clm.data.reading.rows import IGNORED, check_unicode
from hf_clm.data.store.documents import Tokens
from hf_clm.data.store.long_text import SHORTEST_LONG_TEXT, Window
from hf_clm.data.store.text_encoder import TextEncoder
from hf_clm.errors import UserError, first_line
from hf_clm.model.chat_template.rendering import has_generation_tags
from hf_clm.system.types import Json, JsonObject


class FormerChatEncoder:
    def __init__(self, encoder: TextEncoder) -> None:
        self.tokenizer = encoder.tokenizer
        self.end_of_text = encoder.end_of_text
        self._windows_of = encoder.windows_of

    def checked_template(self, assistant_only: bool) -> str:
        """The chat template, once it is known to be fit for the job."""
        template = self.tokenizer.get_chat_template() if self.tokenizer.chat_template else None
        if template is None or (assistant_only and not has_generation_tags(template)):
            raise UserError("no run can have begun with this chat template under the first rules.")
        return template

    def encode(self, messages: list[JsonObject], tools: Json, assistant_only: bool) -> Tokens:
        """Raises ValueError for a conversation that the template rejects."""
        if not messages:
            return Tokens(ids=np.empty(0, int), labels=None)
        try:
            if isinstance(tools, str):
                tools = json.loads(tools)
            tools = tools or None
            text = cast(str, self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False))
        except MemoryError:
            raise
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"the chat template rejects these messages: {first_line(error)}.") from error
        check_unicode(text)

        ids = array("I")
        is_assistants = bytearray()  # One flag for each token, filled in only with assistant_only.
        if not assistant_only:
            for window in self._windows_of(text):
                ids.fromlist(window.ids[window.kept])
        elif len(text) < SHORTEST_LONG_TEXT:
            marked = self._tokenized_with_marks(messages, tools)
            ids.extend(marked["input_ids"])
            is_assistants.extend(marked["assistant_masks"])
        else:
            turns = self._assistant_turns(messages, tools)
            for window in self._windows_of(text):
                ids.fromlist(window.ids[window.kept])
                is_assistants += self._tokens_in_turns(text, window, turns).tobytes()
        if not self._ends_with_end_of_text(text):
            ids.append(self.end_of_text)
            is_assistants.append(messages[-1]["role"] == "assistant")

        id_array = np.frombuffer(ids, np.int32)
        if not assistant_only:
            return Tokens(id_array, labels=None)
        return Tokens(id_array, labels=np.where(np.frombuffer(is_assistants, bool), id_array, IGNORED))

    def _ends_with_end_of_text(self, text: str) -> bool:
        """Many templates put a line break after the end-of-text token, so we ignore white space."""
        token = cast(str, self.tokenizer.convert_ids_to_tokens(self.end_of_text))
        return text.rstrip().endswith(token)

    def _tokenized_with_marks(self, messages: list[JsonObject], tools: Json) -> BatchEncoding:
        marked = self.tokenizer.apply_chat_template(
            messages, tools=tools, return_dict=True, return_assistant_tokens_mask=True
        )
        return cast(BatchEncoding, marked)

    def _assistant_turns(self, messages: list[JsonObject], tools: Json) -> np.ndarray:
        """Each turn's start and end, in characters. apply_chat_template would tokenize the whole text to mark them."""
        conversation = [_without_nulls(message) for message in messages]
        special_tokens: JsonObject = self.tokenizer.special_tokens_map
        # The function is annotated as returning a string, but it returns the texts and their turns.
        _, turns_by_conversation = render_jinja_template(  # type: ignore[str-unpack]
            conversations=[conversation],
            tools=tools,
            chat_template=self.tokenizer.get_chat_template(tools=tools),
            return_assistant_tokens_mask=True,
            **special_tokens,
        )
        return np.array(turns_by_conversation[0], int).reshape(-1, 2)

    def _tokens_in_turns(self, text: str, window: Window, turns: np.ndarray) -> np.ndarray:
        """For each token that the window gives to the text, whether it overlaps one of the turns."""
        tokenized = self.tokenizer(text[window.start : window.end], add_special_tokens=False, verbose=False)
        offsets = np.array(tokenized.encodings[0].offsets[window.kept], int).reshape(-1, 2)
        token_starts, token_ends = (window.start + offsets).T
        turn_starts, turn_ends = turns.T
        # Only the first turn that ends after a token's start can overlap it. Past the last turn, none does.
        next_turn = np.searchsorted(turn_ends, token_starts, "right")
        next_turn_start = np.append(turn_starts, len(text))[next_turn]
        return token_ends > next_turn_start


def _without_nulls(message: JsonObject) -> JsonObject:
    return {key: value for key, value in message.items() if value is not None}
