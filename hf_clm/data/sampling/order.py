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


def trainers_permutation(size: int, seed: int | None, epoch: int) -> np.ndarray:
    if seed is None:
        return np.arange(size)
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed + epoch)).numpy()


class StepOrder:
    """A step is known by the number of steps before it."""

    # A branch begins in some epoch of its trunk, where its own batch or data would have taken another number of steps.
    first_epoch = 0
    steps_ahead = 0

    def __init__(
        self,
        dataset: SizedDataset,
        global_batch: int,
        seed: int | None,
        strategy: str = "random",
        drop_last: bool = True,
        shuffles_as_trainer: bool = False,
    ) -> None:
        self.dataset = dataset
        self.global_batch = global_batch
        self.strategy = strategy
        self.groups_by_length = strategy == "group_by_length"
        self.drop_last = drop_last
        self.shuffles_as_trainer = shuffles_as_trainer
        self.seed = None if strategy == "sequential" else seed
        left_over = len(dataset) % global_batch if drop_last else 0
        self.samples = len(dataset) - left_over  # How many an epoch trains on.
        self.steps_per_epoch = math.ceil(self.samples / global_batch)
        self._latest_epoch: dict[int, np.ndarray] = {}

    def epoch(self, epoch: int) -> np.ndarray:
        """All of an epoch's samples. Those past `trained_in(epoch)` are left over."""
        order = self._latest_epoch.get(epoch)
        if order is None:
            order = self._draw(epoch)
            self._latest_epoch = {epoch: order}
        return order

    def step(self, step: int) -> np.ndarray:
        """The samples of the step that follows `step` finished ones."""
        epoch, start = self.samples_taken(step)
        trained_on = self.epoch(epoch)[: self.trained_in(epoch)]
        return trained_on[start : start + self.global_batch]

    def place(self, step: int) -> tuple[int, int]:
        """The epochs that are finished after so many steps, and the steps of the next one."""
        return divmod(step + self.steps_ahead, self.steps_per_epoch)

    def epochs_after(self, step: int) -> float:
        return (step + self.steps_ahead) / self.steps_per_epoch

    def samples_taken(self, step: int) -> tuple[int, int]:
        """The epoch that the next step is of, and where in `self.epoch` of it that step begins."""
        epoch, step_in_epoch = self.place(step)
        return epoch, step_in_epoch * self.global_batch

    def trained_in(self, epoch: int) -> int:
        return self.samples

    def end_of_group(self, epoch: int, taken: int) -> int:
        """The end of the samples that were sorted by length together with the last of those that are taken."""
        if not self.groups_by_length:
            return taken
        size = _STEPS_SORTED_TOGETHER * self.global_batch
        return min(math.ceil(taken / size) * size, self.trained_in(epoch))

    def stated_lengths(self, samples: np.ndarray) -> np.ndarray | None:
        """None for a data set that would have to be read for them."""
        return self.dataset.lengths[samples] if hasattr(self.dataset, "lengths") else None

    def sample_lengths(self) -> np.ndarray:
        if hasattr(self.dataset, "lengths"):
            return self.dataset.lengths
        return np.array([len(self.dataset[index]["input_ids"]) for index in range(len(self.dataset))])

    def _draw(self, epoch: int) -> np.ndarray:
        order = self._shuffled(epoch)
        if self.groups_by_length:
            trained = self.trained_in(epoch)
            order[:trained] = self._longest_first_within_groups(order[:trained])
        return order

    def _shuffled(self, epoch: int) -> np.ndarray:
        if hasattr(self.dataset, "epoch_order"):
            return self.dataset.epoch_order(self.seed, epoch)
        if self.shuffles_as_trainer:
            return trainers_permutation(len(self.dataset), self.seed, epoch)
        return permutation(len(self.dataset), self.seed, epoch)

    def _longest_first_within_groups(self, samples: np.ndarray) -> np.ndarray:
        groups = np.arange(len(samples)) // (_STEPS_SORTED_TOGETHER * self.global_batch)
        lengths = self.sample_lengths()[samples]
        return samples[np.lexsort((-lengths, groups))]  # lexsort sorts by its last key first.
