"""Laying a batch out for one pass. All of it happens on the host, so the device is never waited for."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hf_clm.data.reading.rows import IGNORED
from hf_clm.speed.attention import Segments
from hf_clm.system.device import Device

Inputs = dict[str, Tensor | Segments]
_WORTH_SELECTING = 0.97  # with fewer targets than this share of the positions, the head skips the others


@dataclass
class LaidOutBatch:
    inputs: Inputs  # for the model's forward
    targets: Tensor  # flat: the id that each position predicts
    counted: Tensor | None  # the positions with a target, where leaving the others out saves work
    maskless: bool
    predicted: int  # how many positions have a target

    @property
    def length(self) -> int:
        ids = self.inputs["input_ids"]
        assert isinstance(ids, Tensor)
        return ids.shape[1]


class TokenCount(NamedTuple):
    tokens: int  # without padding
    predicted: int


def count_tokens(batch: Mapping[str, Tensor]) -> TokenCount:
    """Of a batch as the collator gave it."""
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    labels = _labels_of(batch)
    tokens = batch["input_ids"].numel() if mask is None else int(mask.sum())
    if positions is not None and mask is None:
        tokens -= _trailing_padding(positions, labels)
    return TokenCount(tokens, predicted=int((labels[:, 1:] != IGNORED).sum()))


def _labels_of(batch: Mapping[str, Tensor]) -> Tensor:
    if batch.get("labels") is not None:
        return batch["labels"]
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    return ids if mask is None else ids.masked_fill(mask == 0, IGNORED)


@dataclass(frozen=True)
class Padding:
    """What a pass is padded to. A compiler wants one shape, and cuDNN and CUDA graphs pay for each new one."""

    rows: int = 0  # at least
    length: int = 0  # at least
    sizes_per_doubling: int = 0  # round sizes up, so that there are only so many between n and 2n; 0 does not round
    longest: int = 0  # rounding stops here, since the model may know no later position

    def row_length(self, length: int) -> int:
        if length <= self.length:
            return self.length
        return max(2, length, min(self._rounded(length), self.longest))

    def token_count(self, tokens: int) -> int:
        """For a pass in one row."""
        if tokens <= self.rows * self.length:
            return self.rows * self.length
        return max(2, self._rounded(tokens))

    def _rounded(self, size: int) -> int:
        if not self.sizes_per_doubling:
            return size
        step = max(64, 2 ** (size.bit_length() - 1) // self.sizes_per_doubling)
        return size + -size % step

    def applied(self, values: Tensor, fill: int) -> Tensor:
        rows, length = values.shape
        return F.pad(values, (0, self.row_length(length) - length, 0, max(0, self.rows - rows)), value=fill)


@dataclass(frozen=True)
class Rows:
    """A batch on the host, padded on the right. A document begins wherever the position is 0."""

    ids: Tensor
    targets: Tensor
    positions: Tensor
    uniform: bool  # each row is one document, and none is padded

    def documents(self) -> tuple[list[int], Tensor]:
        """Each document's length up to its last target, and which tokens those are. No later one changes the loss."""
        begins = self.positions.numpy() == 0
        begins[:, 0] = True
        starts, everywhere = np.flatnonzero(begins), np.arange(self.ids.numel())
        ends = np.maximum.reduceat(np.where(self.targets.numpy().ravel() != IGNORED, everywhere + 1, 0), starts)
        if not ends.any():
            ends[0] = 1
        return (ends - starts)[ends > 0].tolist(), torch.from_numpy(everywhere < ends[np.cumsum(begins) - 1])

    def longest(self) -> int:
        return self.ids.shape[1] if self.uniform else max(self.documents()[0])

    def in_one_row(self, kept: Tensor, length: int) -> tuple[Inputs, Tensor]:
        """The model's inputs and the targets, for the `kept` tokens laid end to end and padded to `length`."""

        def row(values: Tensor, fill: int) -> Tensor:
            chosen = values.reshape(-1)[kept]
            return F.pad(chosen, (0, length - len(chosen)), value=fill)[None]

        return {"input_ids": row(self.ids, 0), "position_ids": row(self.positions, 0)}, row(self.targets, IGNORED)


@dataclass(frozen=True)
class Layout:
    maskless: bool = False  # attention is ours, and causal without a mask from transformers
    # Gives the inputs and targets for attention that keeps documents apart. Without it, rows stay as they are.
    by_document: Callable[[Rows, Padding, Device], tuple[Inputs, Tensor]] | None = None
    window: int | None = None  # the model's shortest attention window; past it only its own masks are right
    padding: Padding = Padding()
    always_masked: bool = False  # pass a mask even where nothing is padded, so that a compiled model sees one form

    def for_any_shape(self) -> "Layout":
        """For passes that no compiled code runs."""
        return dataclasses.replace(self, padding=dataclasses.replace(self.padding, rows=0, length=0))

    def arrange(self, batch: Mapping[str, Tensor], device: Device) -> LaidOutBatch:
        given = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in batch.items()}
        labels = _labels_of(given)
        given.pop("labels", None)
        inputs, targets, maskless = self._laid_out(given, F.pad(labels[:, 1:], (0, 1), value=IGNORED), device)
        targets = targets.reshape(-1)
        counted = (targets != IGNORED).nonzero()[:, 0]
        return LaidOutBatch(
            {name: device.send(value) if isinstance(value, Tensor) else value for name, value in inputs.items()},
            device.send(targets),
            counted=device.send(counted) if 0 < len(counted) < _WORTH_SELECTING * len(targets) else None,
            maskless=maskless,
            predicted=len(counted),
        )

    def _laid_out(self, given: dict[str, Tensor], targets: Tensor, device: Device) -> tuple[Inputs, Tensor, bool]:
        """The inputs, the targets, and whether our attention serves them."""
        ids, mask, positions = given["input_ids"], given.get("attention_mask"), given.get("position_ids")
        padded_right = mask is None or (mask.dim() == 2 and bool((mask.diff() <= 0).all()))
        if not padded_right or not given.keys() <= {"input_ids", "attention_mask", "position_ids"}:
            return dict(given), targets, False  # from a foreign collator, so the model gets it as it is

        if self.by_document:
            places = torch.arange(ids.shape[1]).expand_as(ids) if positions is None else positions
            rows = Rows(ids, targets, places, uniform=positions is None and (mask is None or bool(mask.all())))
            if self.window is None or rows.longest() <= self.window:
                return *self.by_document(rows, self.padding, device), True

        maskless = self.maskless and positions is None and (self.window is None or ids.shape[1] <= self.window)
        if self.always_masked and positions is None:
            return {"attention_mask": torch.ones_like(ids), **given}, targets, False
        if not maskless and self.padding == Padding():
            return dict(given), targets, False
        # Padding on the right is never attended to, so it needs no mask.
        padded: Inputs = {name: self.padding.applied(given[name], 0) for name in given if name != "attention_mask"}
        return padded, self.padding.applied(targets, IGNORED), maskless


def _trailing_padding(positions: Tensor, labels: Tensor) -> int:
    """The collator pads such rows with a last document that has no labels."""
    last = positions[:, -1] + 1
    tail = torch.arange(positions.shape[1]) >= positions.shape[1] - last[:, None]
    return int(last[(last > 1) & ~((labels != IGNORED) & tail).any(1)].sum())
