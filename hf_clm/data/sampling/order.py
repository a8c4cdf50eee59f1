"""Which samples make up each optimizer step: a pure function of the data, the seed, the global batch and the step."""

import math
from typing import Protocol

import numpy as np
import torch

from hf_clm.system.types import Row

_STEPS_SORTED_TOGETHER = 50  # With group_by_length.


class SizedDataset(Protocol):
    """A data set may also offer `lengths`, an array of its samples' lengths, and an `epoch_order(seed, epoch)`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Row: ...


def permutation(size: int, seed: int | None, epoch: int, source: int = 0) -> np.ndarray:
    """The numbers below `size`, shuffled unless `seed` is None."""
    if seed is None:
        return np.arange(size)
    # NumPy promises never to change the draws of RandomState, which it does not promise for Generator.
    return np.random.RandomState([seed, epoch, source]).permutation(size)


class StepOrder:
    def __init__(
        self,
        dataset: SizedDataset,
        global_batch: int,
        seed: int,
        strategy: str = "random",
        drop_last: bool = True,
        shuffles_as_trainer: bool = False,
    ) -> None:
        self.dataset = dataset
        self.global_batch = global_batch
        self.strategy = strategy
        self.shuffles_as_trainer = shuffles_as_trainer
        self.seed = None if strategy == "sequential" else seed
        left_over = len(dataset) % global_batch if drop_last else 0
        self.samples = len(dataset) - left_over  # How many an epoch trains on.
        self.steps_per_epoch = math.ceil(self.samples / global_batch)
        self._latest_epoch: dict[int, np.ndarray] = {}

    def epoch(self, epoch: int) -> np.ndarray:
        """All of an epoch's samples. Those past `self.samples` are left over."""
        order = self._latest_epoch.get(epoch)
        if order is None:
            order = self._draw(epoch)
            self._latest_epoch = {epoch: order}
        return order

    def step(self, step: int) -> np.ndarray:
        """The samples of the step that follows `step` finished ones."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        trained_on = self.epoch(epoch)[: self.samples]
        start = step_in_epoch * self.global_batch
        return trained_on[start : start + self.global_batch]

    def sample_lengths(self) -> np.ndarray:
        if hasattr(self.dataset, "lengths"):
            return self.dataset.lengths
        return np.array([len(self.dataset[index]["input_ids"]) for index in range(len(self.dataset))])

    def _draw(self, epoch: int) -> np.ndarray:
        if hasattr(self.dataset, "epoch_order"):
            order = self.dataset.epoch_order(self.seed, epoch)
        elif self.shuffles_as_trainer and self.seed is not None:
            generator = torch.Generator().manual_seed(self.seed + epoch)
            order = torch.randperm(len(self.dataset), generator=generator).numpy()
        else:
            order = permutation(len(self.dataset), self.seed, epoch)
        if self.strategy == "group_by_length":
            order[: self.samples] = self._longest_first_within_groups(order[: self.samples])
        return order

    def _longest_first_within_groups(self, samples: np.ndarray) -> np.ndarray:
        groups = np.arange(len(samples)) // (_STEPS_SORTED_TOGETHER * self.global_batch)
        lengths = self.sample_lengths()[samples]
        return samples[np.lexsort((-lengths, groups))]  # lexsort sorts by its last key first.
