"""Laying a batch out for one pass. All of it happens on the host, so the device is never waited for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.rows import IGNORED
from .attention import BLOCK, Segments, to_device


@dataclass
class Pass:
    inputs: dict[str, Any]  # for the model's forward
    targets: Tensor  # flat: the id that each position predicts
    counted: Tensor | None  # the positions with a target, where leaving the others out saves work
    maskless: bool
    tokens: int
    predicted: int


@dataclass(frozen=True)
class Layout:
    maskless: bool = False  # attention is causal without a mask
    flatten: bool = False  # documents can share one row
    flex: bool = False
    window: int | None = None  # the model's shortest attention window; past it only its own masks are right
    shape: tuple[int, int] | None = None  # pad to (rows, length) for a compiled model; a length of 0 may vary

    def arrange(self, batch: Mapping[str, Any], device: torch.device) -> Pass:
        inputs = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in batch.items()}
        ids, mask, positions = inputs["input_ids"], inputs.get("attention_mask"), inputs.get("position_ids")
        labels = inputs.pop("labels", None)
        if labels is None:
            labels = ids if mask is None else ids.masked_fill(mask == 0, IGNORED)
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
        tokens = ids.numel() if mask is None else int(mask.sum())
        if positions is not None and mask is None:
            tokens -= _trailing_padding(positions, labels)

        # A foreign collator may pad on the left or add inputs of its own. Those go to the model as they are.
        ours = inputs.keys() <= {"input_ids", "attention_mask", "position_ids"}
        maskless = self.maskless and ours and (mask is None or (mask.dim() == 2 and bool((mask.diff() <= 0).all())))
        flat = None
        if maskless and self.flatten and (positions is not None or tokens < ids.numel()):
            if positions is not None or not (self.shape and self.shape[1]):
                flat = self._flattened(ids, targets, positions, device)
        elif maskless and self.flatten and self.shape and not self.shape[1]:
            flat = self._flattened(ids, targets, positions, device)
        if flat is not None:
            inputs, targets = flat
        else:
            maskless = maskless and positions is None and ids.shape[1] <= (self.window or ids.shape[1])
            if maskless:
                inputs.pop("attention_mask", None)
            if self.shape and ours:
                inputs, targets = self._padded(inputs, targets)

        targets = targets.reshape(-1)
        counted = (targets != IGNORED).nonzero()[:, 0]
        return Pass(
            {name: to_device(value, device) if isinstance(value, Tensor) else value for name, value in inputs.items()},
            to_device(targets, device),
            to_device(counted, device) if 0 < len(counted) < 0.9 * len(targets) else None,
            maskless,
            tokens,
            len(counted),
        )

    def _padded(self, inputs: dict[str, Tensor], targets: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        assert self.shape is not None
        rows, length = targets.shape
        padding = 0, max(0, self.shape[1] - length), 0, max(0, self.shape[0] - rows)
        if self.shape[1]:  # padding on the right is never attended to, and a mask now and then would recompile
            inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
        elif not self.maskless and "position_ids" not in inputs:
            inputs = {"attention_mask": torch.ones_like(targets), **inputs}
        padded = {name: F.pad(value, padding, value=int(name == "attention_mask")) for name, value in inputs.items()}
        return padded, F.pad(targets, padding, value=IGNORED)

    def _flattened(self, ids: Tensor, targets: Tensor, positions: Tensor | None, device: torch.device) -> Any:
        """One row with each document up to its last target. What follows that cannot change the loss."""
        places = (torch.arange(ids.shape[1]).expand_as(ids) if positions is None else positions).numpy()
        begins = places == 0
        begins[:, 0] = True
        starts, everywhere = np.flatnonzero(begins), np.arange(ids.numel())
        ends = np.maximum.reduceat(np.where(targets.numpy().ravel() != IGNORED, everywhere + 1, 0), starts)
        if not ends.any():
            ends[0] = 1
        lengths = (ends - starts)[ends > 0].tolist()
        if max(lengths) > (self.window or max(lengths)):
            return None
        kept = torch.from_numpy(everywhere < ends[np.cumsum(begins) - 1])
        total = sum(lengths)
        padding = -total % BLOCK if self.flex else int(total == 1)
        if self.shape and self.shape[1]:
            padding = max(0, self.shape[0] * self.shape[1] - total)
        lengths += [BLOCK] * (padding // BLOCK) + [padding % BLOCK] * (padding % BLOCK > 0)

        def row(values: Tensor, fill: int) -> Tensor:
            return F.pad(values.reshape(-1)[kept], (0, padding), value=fill)[None]

        inputs = {"input_ids": row(ids, 0), "position_ids": row(torch.from_numpy(places.copy()), 0)}
        return {**inputs, "segments": Segments(lengths, device, self.flex)}, row(targets, IGNORED)


def _trailing_padding(positions: Tensor, labels: Tensor) -> int:
    """The collator pads such rows with a last document that has no labels."""
    last = positions[:, -1] + 1
    tail = torch.arange(positions.shape[1]) >= positions.shape[1] - last[:, None]
    return int(last[(last > 1) & ~((labels != IGNORED) & tail).any(1)].sum())
