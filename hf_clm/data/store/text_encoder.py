"""Text and conversations to token ids, with each special token added once."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from transformers.utils.chat_template_utils import render_jinja_template

from hf_clm.data.reading.rows import IGNORED, Fragment, check_unicode
from hf_clm.data.store.long_text import WINDOW, LongText, Window
from hf_clm.errors import UserError, first_line
from hf_clm.system import disk

_BATCH_BYTES = 1 << 18  # what the tokenizer is given at once
_COST_OF_A_TEXT = 16  # in bytes, so that a batch of very short texts stays small too


class TextEncoder:
    def __init__(self, tokenizer: Any, end_of_text: int) -> None:
        self.tokenizer, self.end_of_text = tokenizer, end_of_text
        self.backend = None
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
            # A copy, so that truncation or padding saved with the tokenizer cannot apply.
            self.backend = type(backend).from_str(backend.to_str())
            self.backend.no_truncation()
            self.backend.no_padding()
            self.backend.encode_special_tokens = backend.encode_special_tokens
        bare, framed = self._encode("a b"), list(tokenizer("a b")["input_ids"])
        start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), None)
        self.prefix, self.suffix = ([], []) if start is None else (framed[:start], framed[start + len(bare) :])
        if self.suffix[-1:] != [end_of_text]:
            self.suffix.append(end_of_text)

    @cached_property
    def fingerprint(self) -> str:
        rules = self.backend.to_str() if self.backend else [type(self.tokenizer).__name__, self.tokenizer.get_vocab()]
        splits_special = getattr(self.tokenizer, "split_special_tokens", False)
        return disk.digest_of([rules, splits_special, self.prefix, self.suffix])

    def _each(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Lazily, since a million Python integers at once cost a tenth of the tokenizer's own time."""
        for batch in _batches(texts):
            if self.backend is None:
                yield from self.tokenizer(batch, add_special_tokens=False)["input_ids"]
            else:
                yield from (found.ids for found in self.backend.encode_batch_fast(batch, add_special_tokens=False))

    def _encode(self, text: str) -> list[int]:
        return next(self._each([text]))

    def _windows(self, text: str) -> Iterator[Window]:
        long = LongText(text)
        return long.windows(self._each(long.pieces()), self._encode)

    def texts(self, values: list[str | Fragment]) -> tuple[np.ndarray, np.ndarray]:
        """All the documents' ids, and how many each has. An empty document has none."""
        plans = [_plan(value) for value in values]
        # One run of batches for all the documents keeps the tokenizer's threads busy.
        encoded = self._each(piece for plan in plans for piece in ([plan] if isinstance(plan, str) else plan.pieces()))
        prefix, suffix, flat, lengths = array("I", self.prefix), array("I", self.suffix), array("I"), []
        for value, plan in zip(values, plans, strict=True):
            start = len(flat)
            if isinstance(plan, str):
                flat.fromlist(next(encoded))
            else:
                _extend(flat, plan.windows(encoded, self._encode))
            first, last = True, True
            if isinstance(value, Fragment):
                first, last = not value.before, not value.continues
                self._take_off_context(flat, start, value)
            if first and last and (len(flat) == start or (isinstance(value, str) and value.isspace())):
                del flat[start:]
            else:
                if first and prefix and flat[start : start + len(prefix)] != prefix:
                    flat[start:start] = prefix
                if last and (len(flat) - start < len(suffix) or flat[-len(suffix) :] != suffix):
                    flat += suffix
            lengths.append(len(flat) - start)
        return np.frombuffer(flat, np.int32), np.array(lengths, int)

    def _take_off_context(self, flat: array, start: int, fragment: Fragment) -> None:
        """A fragment is tokenized with the text just before it, whose own tokens are stored already."""
        context = array("I", self._encode(fragment.before))
        if flat[start : start + len(context)] == context:
            del flat[start : start + len(context)]
        else:  # a token spans the cut
            del flat[start:]
            _extend(flat, self._windows(fragment.text))

    def check_template(self, assistant_only: bool) -> str:
        """The chat template, once it is known to be fit for the job."""
        if not self.tokenizer.chat_template:
            raise UserError(
                "the rows hold messages, but the tokenizer has no chat template. "
                "Set chat_template to a Jinja file, or tokenizer_name to an instruct model."
            )
        template = self.tokenizer.get_chat_template()
        if assistant_only and not re.search(r"\{%-?\s*generation\s*-?%\}", template):
            raise UserError(
                "assistant_only_loss needs a chat template that marks the assistant's turns with {% generation %} … "
                "{% endgeneration %}, and this one does not. Set chat_template to one that does, or to chatml."
            )
        return template

    def conversation(self, messages: list[dict], tools: Any, assistant_only: bool) -> tuple[np.ndarray, Any, None]:
        """Ids and labels. Raises ValueError for a conversation that the template rejects."""
        if not messages:
            return np.empty(0, int), None, None
        try:
            tools = (json.loads(tools) if isinstance(tools, str) else tools) or None
            text = self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        except MemoryError:
            raise
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template rejects these messages: {first_line(error)}.") from error
        check_unicode(text)
        ids, marks = array("I"), bytearray()
        if not assistant_only:
            _extend(ids, self._windows(text))
        elif len(text) < 2 * WINDOW:
            marked = self.tokenizer.apply_chat_template(
                messages, tools=tools, return_dict=True, return_assistant_tokens_mask=True
            )
            ids.extend(marked["input_ids"])
            marks.extend(marked["assistant_masks"])
        else:
            turns = self._assistant_turns(messages, tools)
            for window in self._windows(text):
                _extend(ids, [window])
                marks += self._marks(text, window, turns).tobytes()
        # Many templates put a line break after the end-of-text token.
        if not text.rstrip().endswith(self.tokenizer.convert_ids_to_tokens(self.end_of_text)):
            ids.append(self.end_of_text)
            marks.append(messages[-1]["role"] == "assistant")
        tokens = np.frombuffer(ids, np.int32)
        return tokens, np.where(np.frombuffer(marks, bool), tokens, IGNORED) if assistant_only else None, None

    def _assistant_turns(self, messages: list[dict], tools: Any) -> np.ndarray:
        """The (start, end) of each, in characters. apply_chat_template only gives them by tokenizing all at once."""
        _, turns = render_jinja_template(
            conversations=[[{key: value for key, value in one.items() if value is not None} for one in messages]],
            tools=tools,
            chat_template=self.tokenizer.get_chat_template(tools=tools),
            return_assistant_tokens_mask=True,
            **self.tokenizer.special_tokens_map,
        )
        return np.array(turns[0], int).reshape(-1, 2)

    def _marks(self, text: str, window: Window, turns: np.ndarray) -> np.ndarray:
        """Which of the tokens that the window gives to the whole overlap a turn."""
        found = self.tokenizer(text[window.start : window.end], add_special_tokens=False, verbose=False)
        spans = window.start + np.array(found.encodings[0].offsets[window.first : window.last], int).reshape(-1, 2)
        next_turn = np.searchsorted(turns[:, 1], spans[:, 0], "right")
        return spans[:, 1] > np.append(turns[:, 0], len(text))[next_turn]


def _plan(value: str | Fragment) -> str | LongText:
    text = value.before + value.text if isinstance(value, Fragment) else value
    return text if len(text) < 2 * WINDOW else LongText(text)


def _extend(ids: array, windows: Iterable[Window]) -> None:
    for window in windows:
        ids.fromlist(window.ids[window.first : window.last])


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text if text.isascii() else text.encode()) + _COST_OF_A_TEXT
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
