"""Which samples make up each optimizer step: a pure function of the data, the seed, the global batch and the step."""

from typing import Any

import numpy as np

_GROUP_STEPS = 50


def permutation(size: int, seed: int | None, epoch: int, source: int = 0) -> np.ndarray:
    """In order if `seed` is None. RandomState, because NumPy promises never to change its draws."""
    return np.arange(size) if seed is None else np.random.RandomState([seed, epoch, source]).permutation(size)


class StepOrder:
    def __init__(
        self, dataset: Any, global_batch: int, seed: int, strategy: str = "random", drop_last: bool = True
    ) -> None:
        self.dataset, self.global_batch, self.strategy = dataset, global_batch, strategy
        self.seed = None if strategy == "sequential" else seed
        self.samples = len(dataset) - len(dataset) % global_batch if drop_last else len(dataset)
        self.steps_per_epoch = -(-self.samples // global_batch)
        self._cached: tuple[int, np.ndarray] | None = None

    def epoch(self, epoch: int) -> np.ndarray:
        """All of an epoch's samples. Those past `self.samples` are left over."""
        if self._cached is None or self._cached[0] != epoch:
            if hasattr(self.dataset, "epoch_order"):
                order = self.dataset.epoch_order(self.seed, epoch)
            else:
                order = permutation(len(self.dataset), self.seed, epoch)
            if self.strategy == "group_by_length":
                used = order[: self.samples]
                groups = np.arange(len(used)) // (_GROUP_STEPS * self.global_batch)
                order[: self.samples] = used[np.lexsort((-self._lengths()[used], groups))]
            self._cached = epoch, order
        return self._cached[1]

    def step(self, step: int) -> np.ndarray:
        """The samples of the step that follows `step` finished ones."""
        epoch, within = divmod(step, self.steps_per_epoch)
        return self.epoch(epoch)[: self.samples][within * self.global_batch : (within + 1) * self.global_batch]

    def _lengths(self) -> np.ndarray:
        if hasattr(self.dataset, "lengths"):
            return self.dataset.lengths
        return np.array([len(self.dataset[index]["input_ids"]) for index in range(len(self.dataset))])
