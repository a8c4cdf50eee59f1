"""Text and conversations to token ids, with each special token added once."""

import itertools
import json
import re
from array import array
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from .. import disk
from ..errors import UserError, first_line
from .cutting import CONTEXT, seam
from .rows import IGNORED, Fragment, check_unicode

_PIECE = 16_384  # characters; tokenizers slow down on longer strings, and give each to a single thread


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
        bare, framed = self._encode(["a b"])[0], list(tokenizer("a b")["input_ids"])
        start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), None)
        self.prefix, self.suffix = ([], []) if start is None else (framed[:start], framed[start + len(bare) :])
        if self.suffix[-1:] != [end_of_text]:
            self.suffix.append(end_of_text)

    @cached_property
    def fingerprint(self) -> str:
        rules = self.backend.to_str() if self.backend else [type(self.tokenizer).__name__, self.tokenizer.get_vocab()]
        splits_special = getattr(self.tokenizer, "split_special_tokens", False)
        return disk.digest_of([rules, splits_special, self.prefix, self.suffix])

    def _each(self, texts: list[str]) -> Iterable[list[int]]:
        """Lazily, since a million Python integers at once cost a tenth of the tokenizer's own time."""
        if self.backend is not None:
            return (encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False))
        return self.tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return list(self._each(texts))

    def texts(self, values: list[str | Fragment]) -> tuple[np.ndarray, np.ndarray]:
        """All the documents' ids, and how many each has. An empty document has none."""
        encoded: Iterable[list[int]]
        if all(type(value) is str and len(value) < 2 * _PIECE for value in values):
            encoded = self._each(values)  # type: ignore[arg-type]
        else:
            encoded = self._long([value if isinstance(value, Fragment) else Fragment(value) for value in values])
        prefix, suffix, flat, lengths = self.prefix, self.suffix, array("I"), []
        for value, ids in zip(values, encoded, strict=True):
            first, last = (not value.before, not value.continues) if isinstance(value, Fragment) else (True, True)
            if first and last and (not ids or (type(value) is str and value.isspace())):
                lengths.append(0)
                continue
            if first and prefix and ids[: len(prefix)] != prefix:
                ids[:0] = prefix
            if last and ids[-len(suffix) :] != suffix:
                ids += suffix
            flat.fromlist(ids)
            lengths.append(len(ids))
        return np.frombuffer(flat, np.int32), np.array(lengths, int)

    def _long(self, fragments: list[Fragment]) -> list[list[int]]:
        """Encode in pieces. Each is preceded by a little context, whose own tokens are then taken off."""
        plans = [_pieces(fragment) for fragment in fragments]
        encoded = iter(
            self._encode([text for plan in plans for before, piece in plan for text in (before, before + piece)])
        )
        results = []
        for fragment, plan in zip(fragments, plans, strict=True):
            pairs = [(next(encoded), next(encoded)) for _ in plan]
            if any(ids[: len(context)] != context for context, ids in pairs):  # a token spans a cut
                context, ids = self._encode([fragment.before, fragment.before + fragment.text])
                pairs = [(context, ids) if ids[: len(context)] == context else ([], self._encode([fragment.text])[0])]
            results.append(list(itertools.chain.from_iterable(ids[len(context) :] for context, ids in pairs)))
        return results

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
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template rejects these messages: {first_line(error)}.") from error
        check_unicode(text)
        ids, marks = self._encode([text])[0], None
        if assistant_only:
            marked = self.tokenizer.apply_chat_template(
                messages, tools=tools, return_dict=True, return_assistant_tokens_mask=True
            )
            ids, marks = list(marked["input_ids"]), list(marked["assistant_masks"])
        # Many templates put a line break after the end-of-text token.
        if not text.rstrip().endswith(self.tokenizer.convert_ids_to_tokens(self.end_of_text)):
            ids, marks = [*ids, self.end_of_text], marks and [*marks, messages[-1]["role"] == "assistant"]
        return np.array(ids), None if marks is None else np.where(marks, ids, IGNORED), None


def _pieces(fragment: Fragment) -> list[tuple[str, str]]:
    text, before, pieces, start = fragment.text, fragment.before, [], 0
    target = _PIECE
    while target < len(text) - _PIECE:
        if cut := seam(text, target):
            pieces.append((before, text[start:cut]))
            before, start = text[cut - CONTEXT : cut], cut
        target = (cut or target) + _PIECE
    return [*pieces, (before, text[start:])]
