"""Naming the rows that tokens came from, as the user would look for them."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypedDict

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_clm.data.store.row_places import RowPlaces
from hf_clm.system import console, urls

_PROBE = "a\nb \n\n c"
_MOST_FILES_NAMED = 3


class FoundRow(TypedDict):
    file: str  # Or a data set's name.
    unit: str | None  # What `row` counts: "line" or "row". Both are None where the token store lacks them.
    row: int | None  # Counted from 1.


def describe(row: FoundRow) -> str:
    return row["file"] if row["row"] is None else f"{row['file']}, {row['unit']} {row['row']}"


@dataclass
class RowFinder:
    tokenizer: PreTrainedTokenizerBase | None
    users_directory: Path  # The files' paths must lead to them from there.
    has_changed: Callable[[str], bool] = lambda _file: False
    _without_numbers: set[str] = field(default_factory=set)
    _changed: set[str] = field(default_factory=set)

    def find(self, places: RowPlaces, token: int) -> FoundRow:
        place = places.at(token, self._count_line_breaks)
        file = place.file
        if place.is_file and not urls.is_url(file) and not self.users_directory.samefile("."):
            file = os.path.abspath(file)
        if place.number is None:
            self._without_numbers.add(file)
        elif place.is_file and self.has_changed(place.file):
            self._changed.add(file)
        return FoundRow(file=file, unit=place.unit, row=place.number)

    def warn(self) -> None:
        """About the rows that have been found so far."""
        if self._without_numbers:
            console.warn(
                f"the token store lacks row numbers for {_listed(self._without_numbers)}, since an earlier hf-clm made "
                "it. To get them, add --overwrite_cache true once. That tokenizes the data again, and changes no run."
            )
        if self._changed:
            console.warn(
                f"{_listed(self._changed)} may have been edited or moved since the run read it. "
                "The text and the numbers shown are those of then."
            )

    def _count_line_breaks(self, ids: np.ndarray) -> int:
        if self._line_breaks_by_id is None:
            return 0
        return int(self._line_breaks_by_id.take(ids, mode="clip").sum())

    @cached_property
    def _line_breaks_by_id(self) -> np.ndarray | None:
        """None for a tokenizer that loses line breaks."""
        if self.tokenizer is None:
            return None
        texts = self.tokenizer.batch_decode([[token_id] for token_id in range(len(self.tokenizer))])
        counts = np.array([text.count("\n") for text in texts], np.int16)
        probe_ids = self.tokenizer(_PROBE, add_special_tokens=False)["input_ids"]
        return counts if counts[probe_ids].sum() == _PROBE.count("\n") else None


def _listed(files: set[str]) -> str:
    listed = ", ".join(sorted(files)[:_MOST_FILES_NAMED])
    if len(files) > _MOST_FILES_NAMED:
        listed += f" and {len(files) - _MOST_FILES_NAMED:,} more"
    return listed
