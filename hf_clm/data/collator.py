"""Samples to a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from hf_clm.data.reading.rows import IGNORED
from hf_clm.system.types import Row

Batch: TypeAlias = Mapping[str, Tensor]
Collate: TypeAlias = Callable[[list[Row]], Batch]
_TOKEN_COLUMNS = ("input_ids", "labels", "position_ids")


class Collated(dict[str, Tensor]):
    """A batch that knows its tokens. Beside isolated documents, padding can look like one more of them."""

    tokens: int | None = None


@dataclass
class ClmCollator:
    """Sets `labels = input_ids`, and pads on the right only when rows differ in length.

    Padding is known by length, never by id, so an end-of-text token that doubles as the pad token is still learned.
    Rows that are already padded keep their real tokens only. Where `position_ids` restart, a new document begins,
    and its first token is not predicted.
    """

    pad_token_id: int | None = 0

    def __call__(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        rows = [_unpadded(row) for row in rows]
        lengths = np.array([len(row["input_ids"]) for row in rows])
        width = max(1, lengths.max())
        is_padded = bool((lengths < width).any())
        is_real = np.arange(width) < lengths[:, None] if is_padded else None

        ids = np.full((len(rows), width), self.pad_token_id or 0, np.int64)
        for index, row in enumerate(rows):
            ids[index, : lengths[index]] = row["input_ids"]
        labels = ids.copy()
        for index, row in enumerate(rows):
            if row.get("labels") is not None:
                labels[index, : lengths[index]] = row["labels"]
        if is_real is not None:
            labels[~is_real] = IGNORED

        batch = {"input_ids": ids, "labels": labels}
        if any("position_ids" in row for row in rows):
            # These batches get no mask: with one, transformers would ignore the documents' boundaries.
            positions = _positions(rows, lengths, width)
            labels[:, 1:][positions[:, 1:] == 0] = IGNORED
            batch["position_ids"] = positions
        elif is_real is not None:
            batch["attention_mask"] = is_real.astype(np.int64)
        collated = Collated({name: torch.from_numpy(array) for name, array in batch.items()})
        collated.tokens = int(lengths.sum())
        return collated


@dataclass
class OrdinaryCollator(ClmCollator):
    """The default for a user's own loss, which expects what Trainer's collators give.

    That is a mask even where nothing is padded, and under `remove_unused_columns=False` the rows' other numbers too.
    """

    keeps_other_columns: bool = False

    def __call__(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        batch = super().__call__(rows)
        if "position_ids" not in batch:
            batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
        if self.keeps_other_columns:
            for name in rows[0].keys() - {*_TOKEN_COLUMNS, "attention_mask"}:
                if np.asarray(rows[0][name]).dtype.kind in "biuf":  # Trainer's own collator leaves text out too
                    batch[name] = _other_column(rows, name, width=batch["input_ids"].shape[1])
        return batch


class Filler(dict[str, Tensor]):
    """A batch that must not count. It stands in where a rank has no sample, since every rank must run every pass."""


def empty_batch() -> Filler:
    return Filler(input_ids=torch.zeros(1, 2, dtype=torch.long), labels=torch.full((1, 2), IGNORED))


def labels_in_loss(row: Row) -> np.ndarray:
    """For each token of a sample, the id that is to be predicted in its place, or IGNORED."""
    labels = ClmCollator()([row])["labels"][0].numpy()
    labels[0] = IGNORED
    return labels


def rows_with_target(batch: Batch) -> Tensor | None:
    """Whether each row has one. None for a batch that a user's collator has given a form of its own."""
    has_known_columns = {"input_ids", "labels"} <= batch.keys() <= {*_TOKEN_COLUMNS, "attention_mask"}
    if not has_known_columns or not all(isinstance(value, Tensor) for value in batch.values()):
        return None
    if any(value.dim() != 2 or value.shape != batch["labels"].shape for value in batch.values()):
        return None
    return (batch["labels"][:, 1:] != IGNORED).any(1)


def only_rows(batch: Batch, is_kept: Tensor) -> Batch:
    """Without the padding that only the other rows called for."""
    kept = {name: value[is_kept] for name, value in batch.items()}
    if "attention_mask" not in kept:
        return kept
    width = int(kept["attention_mask"].any(0).nonzero().max()) + 1
    return {name: value[:, :width] for name, value in kept.items()}


def _unpadded(row: Row) -> Row:
    if row.get("attention_mask") is None:
        return row
    is_real = np.asarray(row["attention_mask"]) != 0
    return {name: np.asarray(row[name])[is_real] for name in _TOKEN_COLUMNS if row.get(name) is not None}


def _positions(rows: Sequence[Row], lengths: np.ndarray, width: int) -> np.ndarray:
    """A row's padding is numbered as one more document."""
    positions = np.zeros((len(rows), width), np.int64)
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        positions[index, :length] = row.get("position_ids", np.arange(length))
        positions[index, length:] = np.arange(width - length)
    return positions


def _other_column(rows: Sequence[Row], name: str, width: int) -> Tensor:
    """A column with a value for each token is padded with zeros, as the tokens are. Any other is stacked."""
    values = [torch.as_tensor(row[name]) for row in rows]
    is_per_token = all(value.shape[:1] == (len(row["input_ids"]),) for value, row in zip(values, rows, strict=True))
    if not is_per_token:
        return torch.stack(values)
    column = values[0].new_zeros(len(rows), width, *values[0].shape[1:])
    for index, (value, row) in enumerate(zip(values, rows, strict=True)):
        if row.get("attention_mask") is not None:
            value = value[torch.as_tensor(row["attention_mask"]) != 0]
        column[index, : len(value)] = value
    return column
