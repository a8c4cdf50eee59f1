"""A text of which only some stretches are trained on, and its way to ids and labels."""

import bisect
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from tokenizers import Encoding

from hf_clm.data.reading.rows import IGNORED, IdRow
from hf_clm.data.store.long_text import SHORTEST_LONG_TEXT
from hf_clm.data.store.text_encoder import TextEncoder
from hf_clm.model.chat_template.rendering import Span


class TargetText(NamedTuple):
    text: str
    targets: list[Span] | None  # None for all of it.
    is_document: bool = False  # It gets the tokenizer's start token and the end-of-text token, as a text row does.
    adds_end_of_text: bool = False
    end_is_target: bool = True  # Of the token that is added.


@dataclass
class TargetEncoder:
    """A token is a target if it holds any of a target's characters."""

    encoder: TextEncoder

    def encode(self, texts: Sequence[TargetText]) -> list[IdRow]:
        # The texts share one series of batches, which keeps the tokenizer's threads busy.
        encodings = self.encoder.encodings_of(each.text for each in texts if self._needs_offsets(each))
        plain_ids = self.encoder.tokenize_each(each.text for each in texts if self._needs_only_ids(each))
        rows = []
        for each in texts:
            is_target: bytearray | None
            if self._needs_offsets(each):
                encoding = next(encodings)
                ids = array("I", encoding.ids)
                is_target = _target_flags(encoding, each.text, each.targets or [])
            elif self._needs_only_ids(each):
                ids = array("I", next(plain_ids))
                is_target = self._flags_without_offsets(each, ids)
            else:
                ids, is_target = self._encode_long(each)
            rows.append(self._finished(each, ids, is_target))
        return rows

    def _needs_offsets(self, each: TargetText) -> bool:
        return each.targets is not None and self.encoder.gives_offsets and len(each.text) < SHORTEST_LONG_TEXT

    def _needs_only_ids(self, each: TargetText) -> bool:
        if each.targets is None:
            return len(each.text) < SHORTEST_LONG_TEXT
        return not self.encoder.gives_offsets

    def _encode_long(self, each: TargetText) -> tuple[array, bytearray | None]:
        ids = array("I")
        is_target = None if each.targets is None else bytearray()
        for window in self.encoder.windows_of(each.text):
            ids.fromlist(window.ids[window.kept])
            if is_target is not None:
                text = each.text[window.start : window.end]
                targets = [
                    Span(max(start - window.start, 0), min(end - window.start, len(text)))
                    for start, end in each.targets or []
                    if start < window.end and end > window.start
                ]
                is_target += _target_flags(next(self.encoder.encodings_of([text])), text, targets)[window.kept]
        return ids, is_target

    def _flags_without_offsets(self, each: TargetText, ids: array) -> bytearray | None:
        """A tokenizer that is written in Python tells no places, so we tokenize the text up to each of them."""
        if each.targets is None:
            return None
        is_target = bytearray(len(ids))
        for start, end in each.targets:
            before, through = self.encoder.tokenize_each([each.text[:start], each.text[:end]])
            first = shared_length(before, ids)
            stop = shared_length(through, ids)
            if stop < len(through):  # A token reaches across the target's end.
                stop = min(stop + 1, len(ids))
            is_target[first:stop] = b"\1" * (stop - first)
        return is_target

    def _finished(self, each: TargetText, ids: array, is_target: bytearray | None) -> IdRow:
        added_before = 0
        length = len(ids)
        if each.is_document:
            added_before = self.encoder.frame(ids)
        elif each.adds_end_of_text:
            ids.append(self.encoder.end_of_text)
        id_array = np.frombuffer(ids, np.int32)
        if is_target is None:
            return id_array, None, None
        added_after = len(ids) - length - added_before
        flags = bytes(added_before) + is_target + bytes([each.end_is_target]) * added_after
        return id_array, np.where(np.frombuffer(flags, bool), id_array, IGNORED), None


def _target_flags(encoding: Encoding, text: str, targets: list[Span]) -> bytearray:
    """We search the offsets, since listing them all would take longer than tokenizing did."""

    def span_of(token: int) -> Span:
        start, end = cast(tuple[int, int], encoding.token_to_chars(token))  # Only added special tokens have none.
        return Span(start, end)

    def only_swallows_space(token: int, target: Span) -> bool:
        """Some special tokens take in the white space beside them, which does not make a header a target."""
        start, end = span_of(token)
        return text[max(start, target.start) : min(end, target.end)].isspace() and not text[start:end].isspace()

    tokens = range(len(encoding))
    is_target = bytearray(len(tokens))
    for target in targets:
        if target.start >= target.end:
            continue
        first = bisect.bisect_right(tokens, target.start, key=lambda token: span_of(token).end)
        stop = bisect.bisect_left(tokens, target.end, lo=first, key=lambda token: span_of(token).start)
        if first < stop and only_swallows_space(first, target):
            first += 1
        if first < stop and only_swallows_space(stop - 1, target):
            stop -= 1
        is_target[first:stop] = b"\1" * (stop - first)
    return is_target


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """How many items the two begin with in common."""
    for place, (first, second) in enumerate(zip(one, other, strict=False)):
        if first != second:
            return place
    return min(len(one), len(other))
