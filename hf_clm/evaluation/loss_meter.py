"""The training loss since the last log, weighted by tokens over all ranks."""

import math
from typing import Any

import torch

from hf_clm.system import ranks
from hf_clm.system.device import Device


class LossMeter:
    """Its sums lie in `memory`, which checkpoints save, so a log after a resume covers the same steps."""

    def __init__(self, memory: dict[str, Any], device: Device) -> None:
        self.memory = memory
        self.own = torch.zeros((), dtype=device.sum_dtype, device=device.place)
        for key in ("tokens", "loss_sum", "loss_count"):
            memory.setdefault(key, 0)

    def count(self, tokens: int, predicted: int) -> int:
        """Add this rank's share of a step. Returns the step's predicted tokens over all ranks."""
        tokens, predicted = ranks.total(tokens, predicted)
        self.memory["tokens"] += tokens
        self.memory["loss_count"] += predicted
        return predicted

    def add(self, loss_sum: torch.Tensor) -> None:
        self.own += loss_sum.detach()

    def settle(self) -> None:
        """Every rank must call this. It waits for the device."""
        self.memory["loss_sum"] += ranks.summed(self.own).item()
        self.own.zero_()

    def take_mean(self) -> float:
        self.settle()
        total, count = self.memory["loss_sum"], self.memory["loss_count"]
        self.memory.update(loss_sum=0, loss_count=0)
        return total / count if count else math.nan
