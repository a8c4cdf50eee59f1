"""Learning from a source's first rows how all of them are to be read."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hf_clm.data.reading.inputs import FileInput, Input
from hf_clm.data.reading.rows import CHAT_KINDS, TEXT, Reading, Rows
from hf_clm.errors import UserError
from hf_clm.system.urls import DataPath

FIRST_ROWS_BYTES = 1 << 16  # the chunk size while we look for a source's kind
_MAX_BAD_FIRST_ROWS = 10  # With more bad rows in one chunk, we look for the kind in the next input.


class Settled(NamedTuple):
    inputs: list[Input]
    reading: Reading
    left_out: dict[str, str]  # the reason, by path
    first_rows: Rows  # those that showed the kind


@dataclass(frozen=True)
class Candidates:
    """The inputs that the user's paths or objects stand for. Some files of a folder may only lie beside the data."""

    inputs: Sequence[Input]
    found_in_folders: frozenset[DataPath] = frozenset()

    def settle(self, reading: Reading) -> Settled:
        first_rows = self.first_rows(reading)
        reading = dataclasses.replace(reading, kind=first_rows.kind)
        inputs = []
        left_out = {}
        for data_input in self.inputs:
            if self._may_be_stray(data_input) and _is_stray(data_input, reading):
                left_out[data_input.label] = f"has no {reading.kind}"
            else:
                inputs.append(data_input)
        return Settled(inputs, with_restoring_settled(inputs, reading), left_out=left_out, first_rows=first_rows)

    def first_rows(self, reading: Reading) -> Rows:
        """The first chunk that shows which kind of row the source holds."""
        reading = dataclasses.replace(reading, chunk_bytes=FIRST_ROWS_BYTES, looks_ahead=True)
        problems: list[str] = []
        unrelated_table: UserError | None = None
        # Plain text is asked last, since it may only be lying beside the data.
        for data_input in sorted(self.inputs, key=_is_plain_text):
            if _is_plain_text(data_input) and problems and reading.shape_rules():
                break  # The settings are meant for the other files, so their problem is the one to show.
            try:
                rows = _first_rows_with_kind(data_input, reading, problems)
            except UserError as error:
                if not self._may_be_stray(data_input) or _is_plain_text(data_input):
                    raise
                unrelated_table = unrelated_table or error
                continue
            if rows and rows.kind == TEXT and unrelated_table:
                break  # Among text, no file counts as stray.
            if rows:
                return rows
        if problems:
            raise UserError(problems[0])
        if unrelated_table:
            raise unrelated_table
        others = f" and {len(self.inputs) - 1} more" if len(self.inputs) > 1 else ""
        raise UserError(f"{self.inputs[0].label}{others}: the data set is empty: it has no rows. Check the files.")

    def _may_be_stray(self, data_input: Input) -> bool:
        if not isinstance(data_input, FileInput):
            return False
        return data_input.format in ("text", "csv") and data_input.path in self.found_in_folders


def settle_kind(inputs: Sequence[Input], reading: Reading) -> Reading:
    return dataclasses.replace(reading, kind=Candidates(inputs).first_rows(reading).kind)


def with_restoring_settled(inputs: Sequence[Input], reading: Reading) -> Reading:
    """Turn `restores_json` on only where it may change tokens, since it gives the source another token store."""
    # Only chats have nested values, so for other rows the first input speaks for all.
    inputs_to_ask = inputs if reading.kind in CHAT_KINDS else inputs[:1]
    restores_json = any(data_input.needs_restoring(reading) for data_input in inputs_to_ask)
    return dataclasses.replace(reading, restores_json=restores_json)


def _first_rows_with_kind(data_input: Input, reading: Reading, problems: list[str]) -> Rows | None:
    """What is wrong with the rows that show no kind is added to `problems`."""
    for chunk in data_input.chunks(reading, cursor=None):
        rows = chunk.parse()
        if rows.kind:
            return rows
        if rows.bad:
            number, reason = rows.bad[0]
            problems.append(f"{data_input.label}, {rows.unit} {number}: {reason}")
        if len(rows.bad) > _MAX_BAD_FIRST_ROWS:
            break
    return None


def _is_stray(file: Input, reading: Reading) -> bool:
    """Whether the file is plain text or an unrelated CSV table, in a source of ids or of chats."""
    if reading.kind == TEXT:
        return False
    if _is_plain_text(file):
        return True
    try:
        return settle_kind([file], reading).kind != reading.kind
    except UserError:
        return True


def _is_plain_text(data_input: Input) -> bool:
    return isinstance(data_input, FileInput) and data_input.format == "text"
