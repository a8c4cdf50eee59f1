"""Samples to a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_clm.data.reading.rows import IGNORED


@dataclass
class ClmCollator:
    """Sets `labels = input_ids`, and pads on the right only when rows differ in length.

    Padding is known by length, never by id, so an end-of-text token that doubles as the pad token is still learned.
    Rows that are already padded keep their real tokens only. Where `position_ids` restart, a new document begins,
    and its first token is not predicted.
    """

    pad_token_id: int | None = 0

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        rows = [_unpadded(row) if row.get("attention_mask") is not None else row for row in rows]
        lengths = np.array([len(row["input_ids"]) for row in rows])
        shape = len(rows), max(1, lengths.max())
        ragged = bool((lengths < shape[1]).any())
        ids = np.full(shape, self.pad_token_id or 0, np.int64) if ragged else np.empty(shape, np.int64)
        for at, row in enumerate(rows):
            ids[at, : lengths[at]] = row["input_ids"]
        batch = {"input_ids": ids, "labels": ids.copy()}
        for at, row in enumerate(rows):
            if row.get("labels") is not None:
                batch["labels"][at, : lengths[at]] = row["labels"]
        if ragged:
            real = np.arange(shape[1]) < lengths[:, None]
            batch["labels"][~real] = IGNORED
        if any("position_ids" in row for row in rows):
            # No mask here: with one, transformers would ignore the documents' boundaries.
            positions = batch["position_ids"] = np.zeros(shape, np.int64)
            for at, row in enumerate(rows):
                positions[at, : lengths[at]] = row.get("position_ids", np.arange(lengths[at]))
                positions[at, lengths[at] :] = np.arange(shape[1] - lengths[at])
            batch["labels"][:, 1:][positions[:, 1:] == 0] = IGNORED
        elif ragged:
            batch["attention_mask"] = real.astype(np.int64)
        return {name: torch.from_numpy(array) for name, array in batch.items()}


def _unpadded(row: Mapping[str, Any]) -> dict[str, Any]:
    real = np.asarray(row["attention_mask"]) != 0
    names = [name for name in ("input_ids", "labels", "position_ids") if row.get(name) is not None]
    return {name: np.asarray(row[name])[real] for name in names}
