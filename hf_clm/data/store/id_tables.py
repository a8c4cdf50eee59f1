"""Arithmetic on a table of ids, for all its rows at once. No function changes the table that it is given."""

import itertools
from typing import NamedTuple

import numpy as np

from hf_clm.data.reading.rows import IGNORED, IdTable


class LargestId(NamedTuple):
    value: int
    row: int  # The first row that holds it, counted from 0 within the table.


def count_per_row(flags: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many of each row's flags are set. We loop, because a running sum would take 8 bytes for each token."""
    spans = itertools.pairwise([0, *np.cumsum(lengths).tolist()])
    return np.array([np.count_nonzero(flags[start:end]) for start, end in spans], int)


def without_padding(table: IdTable) -> IdTable:
    if table.mask is None or table.mask.all():
        return IdTable(table.ids, table.lengths, table.labels)
    is_real = table.mask != 0
    return _selected(table, is_real, lengths=count_per_row(is_real, table.lengths))


def without_redundant_labels(table: IdTable) -> IdTable:
    """Labels that equal the ids are not stored."""
    if table.labels is not None and np.array_equal(table.labels, table.ids):
        return IdTable(table.ids, table.lengths)
    return table


def only_rows(table: IdTable, is_kept: np.ndarray) -> IdTable:
    if is_kept.all():
        return table
    return _selected(table, np.repeat(is_kept, table.lengths), lengths=table.lengths[is_kept])


def ending_with(table: IdTable, token: int) -> IdTable:
    """The table with `token` added to each row that has tokens and ends with another."""
    if not len(table.ids):
        return table
    ends = np.cumsum(table.lengths)
    lacks_token = (table.lengths > 0) & (table.ids[ends - 1] != token)
    places = ends[lacks_token]
    labels = None
    if table.labels is not None:
        # The model learns the added token only where it learns the token before it.
        added_labels = np.where(table.labels[places - 1] == IGNORED, IGNORED, token)
        labels = np.insert(_widened(table.labels), places, added_labels)
    return IdTable(np.insert(_widened(table.ids), places, token), table.lengths + lacks_token, labels)


def rows_with_negatives(values: np.ndarray | None, lengths: np.ndarray, allowed: int | None = None) -> np.ndarray:
    """For each row, whether it holds a negative value other than `allowed`."""
    if values is None or not len(values) or values.min() >= 0:
        return np.zeros(len(lengths), bool)
    is_wrong = values < 0
    if allowed is not None:
        is_wrong &= values != allowed
    return count_per_row(is_wrong, lengths) > 0


def targets_per_row(table: IdTable) -> np.ndarray:
    """How many tokens each row predicts. Its first token has nothing to be predicted from."""
    if table.labels is None:
        return np.maximum(table.lengths - 1, 0)
    is_target = table.labels != IGNORED
    row_starts = np.cumsum(table.lengths) - table.lengths
    is_target[row_starts[table.lengths > 0]] = False
    return count_per_row(is_target, table.lengths)


def largest_id(table: IdTable) -> LargestId | None:
    """The largest among the ids and the labels, or None if the table has no tokens."""
    if not len(table.ids):
        return None
    values = table.ids
    if table.labels is not None and table.labels.max() > table.ids.max():
        values = table.labels
    place = values.argmax()
    row = np.searchsorted(np.cumsum(table.lengths), place, "right")
    return LargestId(value=int(values[place]), row=int(row))


def _selected(table: IdTable, is_token_kept: np.ndarray, lengths: np.ndarray) -> IdTable:
    labels = None if table.labels is None else table.labels[is_token_kept]
    return IdTable(table.ids[is_token_kept], lengths, labels)


def _widened(values: np.ndarray) -> np.ndarray:
    """The values in a type that holds any token too."""
    dtype = np.int32 if np.can_cast(values.dtype, np.int32) else np.int64
    return values.astype(dtype, copy=False)
