"""From a token back to the row that it came from. Nothing is read until somebody asks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from hf_clm.data.reading.remembered import RememberedInput
from hf_clm.data.reading.row_names import RowNames
from hf_clm.data.store.documents import Documents

CountLineBreaks = Callable[[np.ndarray], int]  # In the text of some ids.


class RowPlace(NamedTuple):
    file: str  # Or a data set's name.
    is_file: bool
    unit: str | None = None  # "line" or "row". This and the number are None where the token store lacks them.
    number: int | None = None  # Counted from 1.

    def __str__(self) -> str:
        return self.file if self.number is None else f"{self.file}, {self.unit} {self.number}"


class PlacedTokens(Protocol):
    """Consecutive tokens that can tell where each of them came from."""

    @property
    def tokens(self) -> int: ...

    def place_of(self, token: int, count_line_breaks: CountLineBreaks | None) -> RowPlace:
        """`token` counts from the first of these."""


@dataclass
class InputTokens:
    """Consecutive documents of one input."""

    names: RowNames
    tokens: int
    read: Callable[[], list[Documents]]

    def place_of(self, token: int, count_line_breaks: CountLineBreaks | None) -> RowPlace:
        batch_number, token = _find(self._batch_bounds, token)
        return place_in(self._batches[batch_number], token, self.names, count_line_breaks)

    @cached_property
    def _batches(self) -> list[Documents]:
        return self.read()

    @cached_property
    def _batch_bounds(self) -> np.ndarray:
        return _bounds([len(batch.ids) for batch in self._batches])


class Choice(NamedTuple):
    """Some stretches of a corpus's tokens, laid end to end."""

    origins: np.ndarray  # Where each starts in the corpus.
    bounds: np.ndarray  # Where each starts among the chosen tokens, and then where the last one ends.


@dataclass(frozen=True)
class RowPlaces:
    """For the tokens of a corpus. Those are all of its inputs' tokens, unless `within` has chosen among them."""

    tokens: Sequence[PlacedTokens] = ()
    inputs: Sequence[RememberedInput] = ()  # By these, the token store finds the same tokens again.
    choices: Sequence[Choice] = ()  # The latest first.

    def within(self, choice: Choice) -> "RowPlaces":
        """For a corpus of only the chosen tokens."""
        return replace(self, choices=[choice, *self.choices])

    def at(self, token: int, count_line_breaks: CountLineBreaks | None = None) -> RowPlace:
        """In plain text it is the token's own line, if line breaks can be counted, and else the document's first."""
        for choice in self.choices:
            stretch, tokens_before = _find(choice.bounds, token)
            token = int(choice.origins[stretch]) + tokens_before
        number, token = _find(self._input_bounds, token)
        return self.tokens[number].place_of(token, count_line_breaks)

    @cached_property
    def _input_bounds(self) -> np.ndarray:
        return _bounds([each.tokens for each in self.tokens])


class RowsOfSample(NamedTuple):
    """The lists have an entry for each row, or part of a row, that a sample holds."""

    starts: list[int]  # In the sample.
    first_tokens: list[int]  # Among those of `places`.
    places: RowPlaces


def place_in(batch: Documents, token: int, names: RowNames, count_line_breaks: CountLineBreaks | None) -> RowPlace:
    """`token` counts from the batch's first."""
    entry, tokens_before = _find(_bounds(batch.lengths), token)
    if batch.numbers is None or not batch.numbers.values[entry]:
        return RowPlace(names.label, names.is_file)
    number = int(batch.numbers.values[entry])
    if names.is_plain_text and count_line_breaks:
        number += count_line_breaks(batch.ids[token - tokens_before : token])
    file, number = names.locate(number)
    unit = "line" if batch.numbers.are_lines[entry] else "row"
    return RowPlace(file, names.is_file, unit=unit, number=number)


def _bounds(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _find(bounds: np.ndarray, token: int) -> tuple[int, int]:
    """The item that holds the token, and how many of the item's tokens come before it."""
    item = int(bounds.searchsorted(token, "right")) - 1
    return item, token - int(bounds[item])
