"""Rows to documents: tokenize or validate them, and account for each one."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from hf_clm.data.reading.opening import SKIP_ADVICE, TOO_LONG
from hf_clm.data.reading.row_size import is_too_long, out_of_memory_named, too_many_ids
from hf_clm.data.reading.rows import IDS, IGNORED, MESSAGES, TEXT, Chunk, Fragment, IdTable, Reading, Rows
from hf_clm.data.store.documents import Documents, Tally
from hf_clm.data.store.text_encoder import TextEncoder
from hf_clm.errors import UserError

Tag = TypeVar("Tag")
_BYTES_IN_FLIGHT = 64 << 20  # so that long rows are encoded one at a time, however many threads there are


@dataclass
class Encoder:
    reading: Reading
    vocab_size: int
    text: TextEncoder | None = None  # None for input_ids rows
    end_ids_with: int | None = None  # the end-of-text token, where input_ids rows are packed
    assistant_only: bool = False
    skip_bad_rows: bool = False
    threads: int = 2

    @property
    def dtype(self) -> type:
        return np.uint16 if (len(self.text.tokenizer) if self.text else self.vocab_size) <= 2**16 else np.uint32

    def recipe(self) -> dict[str, Any]:
        """All that decides which tokens a file gives."""
        kind = self.reading.kind
        recipe: dict[str, Any] = {"kind": kind, "column": self.reading.text_column, "type": self.dtype.__name__}
        if self.text is None:
            return {**recipe, "end_of_text": self.end_ids_with}
        recipe["tokenizer"] = self.text.fingerprint
        if kind == TEXT:
            return {**recipe, "text_split": self.reading.text_split}
        return {**recipe, "template": self.text.check_template(self.assistant_only), "assistant": self.assistant_only}

    def check(self, tally: Tally, label: str) -> None:
        """Raise for what the settings do not allow. Tokens from the store pass through here too."""
        if tally.first_bad and not self.skip_bad_rows:
            raise UserError(f"{label}, {tally.first_bad[0]} {SKIP_ADVICE}")
        if tally.largest_id >= self.vocab_size:
            raise UserError(
                f"{label}, {tally.largest_id_at}: token id {tally.largest_id} is outside the model's vocabulary of "
                f"{self.vocab_size}. Was this file made with another tokenizer?"
            )

    def encode_all(self, chunks: Iterable[tuple[Tag, str, Chunk]]) -> Iterator[tuple[Tag, Documents, Tally]]:
        """Encode (tag, label, chunk) on several threads, in order, with only a few chunks in memory."""
        waiting: deque[tuple[Tag, int, Future[tuple[Documents, Tally]]]] = deque()
        pool = ThreadPoolExecutor(self.threads, "hf-clm-encode")
        try:
            for tag, label, chunk in chunks:
                waiting.append((tag, chunk.size, pool.submit(self.encode, chunk, label)))
                while len(waiting) > self.threads or sum(size for _, size, _ in waiting) > _BYTES_IN_FLIGHT:
                    tag, _, result = waiting.popleft()
                    yield tag, *result.result()
            for tag, _, result in waiting:
                yield tag, *result.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def encode(self, chunk: Chunk, label: str) -> tuple[Documents, Tally]:
        with out_of_memory_named(label):
            return self._encode(chunk.parse(), label)

    def _encode(self, rows: Rows, label: str) -> tuple[Documents, Tally]:
        _drop_too_long(rows)
        if rows.bad and not self.skip_bad_rows and self.reading.kind == TEXT:  # before the slow part
            self.check(Tally(first_bad=_first_bad(rows)), label)
        table = self._table(rows)
        numbers, lengths = np.asarray(rows.numbers, int), table.lengths
        ids, labels = table.ids, table.labels
        if table.mask is not None and not table.mask.all():
            real = table.mask != 0
            ids, labels, lengths = ids[real], None if labels is None else labels[real], _per_row(real, lengths)
        bad = self._bad_numbers(rows, numbers, ids, labels, lengths)
        labels = None if labels is None or np.array_equal(labels, ids) else labels

        empty = lengths == 0
        if self.end_ids_with is not None and len(ids):
            ids, labels, lengths = _end_rows(ids, labels, lengths, self.end_ids_with)
        fragments = [value if isinstance(value, Fragment) else None for value in rows.values[:1]]
        fragment = fragments[0] if fragments else None
        idle = (_targets(labels, lengths) == 0) & ~empty & ~bad
        if fragment:
            empty, idle = np.zeros(1, bool), np.zeros(1, bool)
        keep = ~(bad | empty | idle)
        if not keep.all():
            kept = np.repeat(keep, lengths)
            ids, labels, lengths, numbers = (
                ids[kept],
                None if labels is None else labels[kept],
                lengths[keep],
                numbers[keep],
            )

        continues = np.full(len(lengths), bool(fragment and fragment.continues))
        skipped = Counter({"bad_row": len(rows.bad), "empty": int(empty.sum()), "nothing_to_predict": int(idle.sum())})
        tally = Tally(int((~continues).sum()), len(ids), skipped + rows.skipped, _first_bad(rows))
        for values in (ids, labels):
            if (
                values is not None
                and len(values)
                and (largest := int(values[at := values.argmax()])) > tally.largest_id
            ):
                row = np.searchsorted(np.cumsum(lengths), at, "right")
                tally.largest_id, tally.largest_id_at = largest, f"{rows.unit} {numbers[row]}"
        self.check(tally, label)
        labels = None if labels is None else labels.astype(np.int32, copy=False)
        return Documents(ids.astype(self.dtype), lengths, continues, labels).with_checksums(), tally

    def _table(self, rows: Rows) -> IdTable:
        if self.text is None:
            return rows.table or _table_of(rows.values)
        if self.reading.kind == MESSAGES:
            numbers, encoded = [], []
            for number, (messages, tools) in zip(rows.numbers, rows.values, strict=True):
                try:
                    encoded.append(self.text.conversation(messages, tools, self.assistant_only))
                    numbers.append(number)
                except ValueError as error:
                    rows.bad.append((number, str(error)))
            rows.numbers = numbers
            return _table_of(encoded)
        return IdTable(*self.text.texts(rows.values))

    @staticmethod
    def _bad_numbers(rows: Rows, numbers: np.ndarray, ids: np.ndarray, labels: Any, lengths: np.ndarray) -> np.ndarray:
        bad = too_many_ids(lengths) if rows.table else np.zeros(len(lengths), bool)
        rows.bad += [(int(number), TOO_LONG) for number in numbers[bad]]
        for values, allowed, reason in (
            (ids, 0, f"{IDS} holds a negative id. Mark padding with attention_mask."),
            (labels, IGNORED, f"labels holds a negative id other than {IGNORED}."),
        ):
            if values is not None and len(values) and values.min() < 0:
                found = (_per_row((values < 0) & (values != allowed), lengths) > 0) & ~bad
                rows.bad += [(int(number), reason) for number in numbers[found]]
                bad |= found
        return bad


def _table_of(rows: list[tuple[np.ndarray, Any, Any]]) -> IdTable:
    if len(rows) == 1:  # it may be huge, and needs no copy
        ids, labels, mask = rows[0]
        return IdTable(ids, np.array([len(ids)]), labels, mask)
    return IdTable.of(rows)


def _drop_too_long(rows: Rows) -> None:
    """The readers of text files have refused such rows by now. Those of tables and of Python objects have not."""
    too_long = [is_too_long(value) for value in rows.values]
    if any(too_long):
        rows.bad += [(number, TOO_LONG) for number, long in zip(rows.numbers, too_long, strict=True) if long]
        rows.numbers = [number for number, long in zip(rows.numbers, too_long, strict=True) if not long]
        rows.values = [value for value, long in zip(rows.values, too_long, strict=True) if not long]


def _first_bad(rows: Rows) -> list[str]:
    return [f"{rows.unit} {number}: {reason}" for number, reason in sorted(rows.bad)[:20]]


def _per_row(flags: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many of each row's flags are set. A running sum would take 8 bytes a token."""
    bounds = itertools.pairwise([0, *np.cumsum(lengths).tolist()])
    return np.array([np.count_nonzero(flags[start:end]) for start, end in bounds], int)


def _targets(labels: np.ndarray | None, lengths: np.ndarray) -> np.ndarray:
    """How many tokens each row predicts. Its first has nothing to be predicted from."""
    if labels is None:
        return np.maximum(lengths - 1, 0)
    counted = labels != IGNORED
    counted[(np.cumsum(lengths) - lengths)[lengths > 0]] = False
    return _per_row(counted, lengths)


def _end_rows(ids: np.ndarray, labels: Any, lengths: np.ndarray, token: int) -> tuple[np.ndarray, Any, np.ndarray]:
    ends = np.cumsum(lengths)
    missing = (lengths > 0) & (ids[ends - 1] != token)
    if labels is not None:  # the end is learned only where the token before it is
        labels = np.insert(
            _widened(labels), ends[missing], np.where(labels[ends[missing] - 1] == IGNORED, IGNORED, token)
        )
    return np.insert(_widened(ids), ends[missing], token), labels, lengths + missing


def _widened(values: np.ndarray) -> np.ndarray:
    """In a type that holds any token too."""
    return values.astype(np.int32 if np.can_cast(values.dtype, np.int32) else np.int64, copy=False)
