"""Rows to documents: tokenize or validate them, and account for each one."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from hf_clm.data.reading.opening import SKIP_ADVICE, TOO_LONG
from hf_clm.data.reading.row_size import is_too_long, out_of_memory_named, too_many_ids
from hf_clm.data.reading.rows import IDS, IGNORED, TEXT, Chunk, Fragment, IdRow, IdTable, Reading, Rows
from hf_clm.data.store import id_tables
from hf_clm.data.store.chat_encoder import ChatEncoder
from hf_clm.data.store.documents import Documents, RowNumbers
from hf_clm.data.store.former_chat_encoder import FormerChatEncoder
from hf_clm.data.store.tally import BAD_ROWS_LISTED, Tally
from hf_clm.data.store.target_text import TargetEncoder
from hf_clm.data.store.text_encoder import TextEncoder
from hf_clm.errors import UserError
from hf_clm.system.types import JsonObject

Tag = TypeVar("Tag")
Converted = TypeVar("Converted")
MOST_DEFAULT_THREADS = 16
_BYTES_IN_FLIGHT = 64 << 20  # Rows longer than this are encoded one at a time, however many threads there are.
_UINT16_VALUES = 2**16


class TaggedChunk(NamedTuple, Generic[Tag]):
    tag: Tag  # The caller's own note, which comes back with the result.
    label: str  # The input's name in messages.
    chunk: Chunk


class EncodedChunk(NamedTuple, Generic[Tag]):
    tag: Tag
    documents: Documents
    tally: Tally


@dataclass
class _InFlight(Generic[Tag]):
    tag: Tag
    size: int
    future: Future[tuple[Documents, Tally]]

    def wait(self) -> EncodedChunk[Tag]:
        documents, tally = self.future.result()
        return EncodedChunk(self.tag, documents, tally)


@dataclass
class Encoder:
    reading: Reading
    vocab_size: int
    text: TextEncoder | None = None  # None for rows of input_ids.
    end_ids_with: int | None = None  # The end-of-text token, where rows of input_ids are packed.
    chats: ChatEncoder | None = None  # For the rows that are neither text nor ids.
    assistant_only: bool = False  # Under the first chat rules, which `reading.raw_turns` asks for.
    skip_bad_rows: bool = False
    threads: int = 2

    @property
    def dtype(self) -> type:
        """The type in which ids are stored."""
        possible_ids = len(self.text.tokenizer) if self.text else self.vocab_size
        return np.uint16 if possible_ids <= _UINT16_VALUES else np.uint32

    def token_rules(self, as_first_chat_rules: bool = False) -> JsonObject:
        """All that decides which tokens an input gives. Its digest names the token store, so its keys never change.

        `as_first_chat_rules` is for chats that are known to get the same tokens under those.
        """
        reading = self.reading
        rules: JsonObject = {"kind": reading.kind, "column": reading.text_column, "type": self.dtype.__name__}
        if self.text is None:
            rules["end_of_text"] = self.end_ids_with
        else:
            rules["tokenizer"] = self.text.fingerprint
            if reading.kind == TEXT:
                rules["text_split"] = reading.text_split
            elif self.chats is None or as_first_chat_rules:
                rules["template"] = FormerChatEncoder(self.text).checked_template(self.assistant_only)
                rules["assistant"] = self.assistant_only
            else:
                rules["chats"] = self.chats.token_rules()
        rules |= reading.shape_rules()
        if reading.restores_json:
            rules["nulls"] = "absent"
        return rules

    def check(self, tally: Tally, label: str) -> None:
        """Raise for what the settings do not allow. Tokens that come from the store are checked here too."""
        if tally.first_bad and not self.skip_bad_rows:
            raise UserError(f"{label}, {tally.first_bad[0]} {SKIP_ADVICE}")
        if tally.largest_id >= self.vocab_size:
            raise UserError(
                f"{label}, {tally.largest_id_at}: token id {tally.largest_id} is outside the model's vocabulary of "
                f"{self.vocab_size}. Was this file made with another tokenizer?"
            )

    def encode_all(self, chunks: Iterable[TaggedChunk[Tag]]) -> Iterator[EncodedChunk[Tag]]:
        """Encode on several threads, in order, with only a few chunks in memory."""
        in_flight: deque[_InFlight[Tag]] = deque()
        pool = ThreadPoolExecutor(max_workers=self.threads, thread_name_prefix="hf-clm-encode")
        try:
            for tag, label, chunk in chunks:
                in_flight.append(_InFlight(tag, chunk.size, pool.submit(self.encode, chunk, label)))
                while len(in_flight) > self.threads or sum(each.size for each in in_flight) > _BYTES_IN_FLIGHT:
                    yield in_flight.popleft().wait()
            while in_flight:
                yield in_flight.popleft().wait()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def encode(self, chunk: Chunk, label: str) -> tuple[Documents, Tally]:
        with out_of_memory_named(label):
            return self._encode_rows(chunk.parse(), label)

    def _encode_rows(self, rows: Rows, label: str) -> tuple[Documents, Tally]:
        _reject_too_long(rows)
        if self.reading.kind == TEXT:
            # Tokenizing is slow and finds no further bad rows in text, so a bad row is reported before it.
            self.check(Tally(first_bad=_first_bad(rows)), label)
        table = id_tables.without_padding(self._ids_of(rows))
        row_numbers = np.asarray(rows.numbers, int)
        is_bad = _reject_bad_ids(rows, row_numbers, table)
        table = id_tables.without_redundant_labels(table)
        if self.end_ids_with is not None:
            table = id_tables.ending_with(table, self.end_ids_with)

        fragment = _fragment_in(rows)
        if fragment is None:
            is_empty = table.lengths == 0
            has_no_target = (id_tables.targets_per_row(table) == 0) & ~is_empty & ~is_bad
        else:
            # A fragment is kept however short it is, since other chunks hold the rest of its document.
            is_empty = has_no_target = np.zeros(1, bool)
        is_kept = ~(is_bad | is_empty | has_no_target)
        table = id_tables.only_rows(table, is_kept)
        continues = np.full(len(table.lengths), fragment is not None and fragment.continues)

        skipped = Counter(bad_row=len(rows.bad), empty=int(is_empty.sum()), nothing_to_predict=int(has_no_target.sum()))
        tally = Tally(
            documents=int((~continues).sum()),
            tokens=len(table.ids),
            skipped=skipped + rows.skipped,  # Adding counters also drops the reasons that have no rows.
            first_bad=_first_bad(rows),
        )
        largest = id_tables.largest_id(table)
        if largest is not None:
            tally.largest_id = largest.value
            tally.largest_id_at = f"{rows.unit} {row_numbers[is_kept][largest.row]}"
            if rows.shared_line:  # A stream's checkpoint stores these words, so they stay as released.
                tally.largest_id_at = f"line {rows.shared_line}"
        # An id outside the vocabulary might not fit the stored type, so the check comes before the conversion.
        self.check(tally, label)
        documents = Documents(
            ids=table.ids.astype(self.dtype),
            lengths=table.lengths,
            continues=continues,
            labels=None if table.labels is None else table.labels.astype(np.int32, copy=False),
            numbers=RowNumbers(row_numbers[is_kept], are_lines=np.full(len(table.lengths), rows.unit == "line")),
        )
        return documents.with_checksums(), tally

    def _ids_of(self, rows: Rows) -> IdTable:
        if self.text is None:
            return rows.table or _table_of(rows.values)
        if self.reading.kind == TEXT:
            ids, lengths = self.text.texts(rows.values)
            return IdTable(ids, lengths)
        if self.chats is not None:
            return _table_of(TargetEncoder(self.text).encode(_converted(rows, self.chats.target_text)))

        former = FormerChatEncoder(self.text)
        chats = _converted(
            rows, lambda value: former.encode(messages=value[0], tools=value[1], assistant_only=self.assistant_only)
        )
        return _table_of([(ids, labels, None) for ids, labels in chats])


def _converted(rows: Rows, convert: Callable[[Any], Converted]) -> list[Converted]:
    """Each of the rows' values. A row for which `convert` raises ValueError moves to the bad rows."""
    accepted_numbers = []
    results = []
    for number, value in zip(rows.numbers, rows.values, strict=True):
        try:
            results.append(convert(value))
            accepted_numbers.append(number)
        except UserError:  # The settings are at fault, and not the row.
            raise
        except ValueError as error:
            rows.add_bad(number, str(error))
    rows.numbers = accepted_numbers
    return results


def _table_of(id_rows: Sequence[IdRow]) -> IdTable:
    if len(id_rows) == 1:  # A lone row may be huge, so we do not copy it.
        ids, labels, mask = id_rows[0]
        return IdTable(ids=ids, lengths=np.array([len(ids)]), labels=labels, mask=mask)
    return IdTable.from_rows(id_rows)


def _fragment_in(rows: Rows) -> Fragment | None:
    """A fragment is always the only row of its chunk."""
    if rows.values and isinstance(rows.values[0], Fragment):
        return rows.values[0]
    return None


def _reject_too_long(rows: Rows) -> None:
    """Move rows past the limit to the bad rows. The readers of text files do so themselves, but not those of tables."""
    if not any(map(is_too_long, rows.values)):
        return
    kept_numbers = []
    kept_values = []
    for number, value in zip(rows.numbers, rows.values, strict=True):
        if is_too_long(value):
            rows.add_bad(number, TOO_LONG)
        else:
            kept_numbers.append(number)
            kept_values.append(value)
    rows.numbers = kept_numbers
    rows.values = kept_values


def _reject_bad_ids(rows: Rows, row_numbers: np.ndarray, table: IdTable) -> np.ndarray:
    """List each faulty row of the table among the bad rows, with its first fault. Returns which rows those are."""
    is_bad = np.zeros(len(table.lengths), bool)

    def reject(is_faulty: np.ndarray, reason: str) -> None:
        for number in row_numbers[is_faulty & ~is_bad].tolist():
            rows.add_bad(number, reason)
        is_bad[is_faulty] = True

    if rows.table:
        reject(too_many_ids(table.lengths), TOO_LONG)
    has_negative_id = id_tables.rows_with_negatives(table.ids, table.lengths)
    reject(has_negative_id, f"{IDS} holds a negative id. Mark padding with attention_mask.")
    has_negative_label = id_tables.rows_with_negatives(table.labels, table.lengths, allowed=IGNORED)
    reject(has_negative_label, f"labels holds a negative id other than {IGNORED}.")
    return is_bad


def _first_bad(rows: Rows) -> list[str]:
    return [f"{rows.unit} {number}: {reason}" for number, reason in sorted(rows.bad)[:BAD_ROWS_LISTED]]
