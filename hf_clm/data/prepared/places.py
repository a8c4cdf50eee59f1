"""From a prepared source's token back to its file and row. Nothing is read until somebody asks."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hf_clm.data.prepared import layout
from hf_clm.data.prepared.layout import UnitShape
from hf_clm.data.prepared.pages import UnitPages
from hf_clm.data.prepared.readers import GivenTokens, UnitTokens
from hf_clm.data.prepared.stored_file import ListedFile
from hf_clm.data.reading.row_names import RowNames
from hf_clm.data.store.row_places import CountLineBreaks, RowPlace


@dataclass
class StoredPlaces:
    tokens: int
    pages: UnitPages
    shapes: Sequence[UnitShape]
    reader: UnitTokens
    stretches_file: ListedFile
    names_file: ListedFile

    def place_of(self, token: int, count_line_breaks: CountLineBreaks | None) -> RowPlace:
        stretch, within_stretch = _find(self._token_bounds, token)
        entries = self._entries_of(stretch)
        entry, within_entry = _find(_bounds(entries["length"]), within_stretch)
        names = RowNames(**self._names[self._stretches["input"][stretch]])
        if not entries["number"][entry]:
            return RowPlace(names.label, names.is_file)
        number = int(entries["number"][entry]) + int(self._stretches["number_offset"][stretch])
        if names.is_plain_text and count_line_breaks and within_entry:
            number += count_line_breaks(self.reader.read(token - within_entry, token).ids)
        file, number = names.locate(number)
        unit = "line" if entries["flags"][entry] & layout.IS_LINE else "row"
        return RowPlace(file, names.is_file, unit=unit, number=number)

    def _entries_of(self, stretch: int) -> np.ndarray:
        unit, first = _find(self._unit_entry_bounds, int(self._entry_bounds[stretch]))
        start = self.shapes[unit].entries_at + first * layout.ENTRY_TYPE.itemsize
        return self.pages.read(unit, start, int(self._stretches["entries"][stretch]), layout.ENTRY_TYPE)

    @cached_property
    def _stretches(self) -> np.ndarray:
        return np.frombuffer(self.stretches_file.read(), layout.STRETCH_TYPE)

    @cached_property
    def _names(self) -> list[dict]:
        return list(json.loads(self.names_file.read()))

    @cached_property
    def _token_bounds(self) -> np.ndarray:
        return _bounds(self._stretches["tokens"])

    @cached_property
    def _entry_bounds(self) -> np.ndarray:
        return _bounds(self._stretches["entries"])

    @cached_property
    def _unit_entry_bounds(self) -> np.ndarray:
        return np.array([0, *itertools.accumulate(shape.entries for shape in self.shapes)])


@dataclass
class GivenPlaces:
    tokens: int
    stored: StoredPlaces
    reader: GivenTokens

    def place_of(self, token: int, count_line_breaks: CountLineBreaks | None) -> RowPlace:
        return self.stored.place_of(self.reader.stored_position(token), count_line_breaks)


def _bounds(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _find(bounds: np.ndarray, position: int) -> tuple[int, int]:
    """The item that holds the position, and how far into the item that is."""
    item = int(bounds.searchsorted(position, "right")) - 1
    return item, position - int(bounds[item])
