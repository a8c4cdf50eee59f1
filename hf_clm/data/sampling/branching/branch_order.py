"""The steps of a branch on stored data, which begin within one of its trunk's epochs."""

import math

import numpy as np

from hf_clm.data.sampling.branching.scans import Scans
from hf_clm.data.sampling.branching.schema import Start
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.samples import Mixture, Samples


class BranchOrder(StepOrder):
    """The rest of that epoch takes the place of the last steps of a whole one. `like` has the branch's settings."""

    dataset: Samples | Mixture

    def __init__(self, like: StepOrder, start: Start, scans: list[Scans] | None) -> None:
        """`scans` has the sources at the start's redraw, if there is one."""
        super().__init__(
            like.dataset,
            global_batch=like.global_batch,
            seed=like.seed,
            strategy=like.strategy,
            drop_last=like.drop_last,
            shuffles_as_trainer=like.shuffles_as_trainer,
        )
        self.start = start
        self.scans = scans
        self.first_epoch = start["epoch"]
        steps_left = math.ceil(self.trained_in(self.first_epoch) / self.global_batch)
        self._steps_skipped = self.steps_per_epoch - steps_left
        self.steps_ahead = self.first_epoch * self.steps_per_epoch + self._steps_skipped - start["step"]

    def trained_in(self, epoch: int) -> int:
        if epoch != self.first_epoch:
            return self.samples
        left = sum(self.draws_in(epoch)) - self.start["samples"]
        return left - left % self.global_batch if self.drop_last else left

    def samples_taken(self, step: int) -> tuple[int, int]:
        if step < self.start["step"]:
            raise IndexError(f"step {step + 1} is the trunk's")
        epoch, step_in_epoch = self.place(step)
        if epoch == self.first_epoch:
            step_in_epoch -= self._steps_skipped
        return epoch, step_in_epoch * self.global_batch

    def skipped_in(self, epoch: int) -> int:
        """The samples at the beginning of an epoch that the trunk has taken."""
        return self.start["samples"] if epoch == self.first_epoch else 0

    def draws_in(self, epoch: int) -> list[int]:
        """The samples that each source gives to an epoch, with those that the trunk has taken."""
        redraw = self.start["redraw"]
        return redraw["draws"] if redraw and redraw["epoch"] == epoch else draws_of(self.dataset)

    def drawn_before(self, epoch: int) -> list[int]:
        """For each source, the samples that it has given to earlier epochs, since any redraw."""
        usual = draws_of(self.dataset)
        redraw = self.start["redraw"]
        if redraw is None:
            return [epoch * draws for draws in usual]
        if epoch == redraw["epoch"]:
            return [0] * len(usual)
        whole_epochs = epoch - redraw["epoch"] - 1
        return [first + whole_epochs * draws for first, draws in zip(redraw["draws"], usual, strict=True)]

    def _shuffled(self, epoch: int) -> np.ndarray:
        if self.scans is None:
            return super()._shuffled(epoch)[self.skipped_in(epoch) :]
        by_source = zip(self.scans, self.drawn_before(epoch), self.draws_in(epoch), strict=True)
        drawn = [scans.drawn(skipped, count) for scans, skipped, count in by_source]
        order = self.dataset.interleaved(drawn) if isinstance(self.dataset, Mixture) else drawn[0]
        return order[self.skipped_in(epoch) :]


def sources_of(dataset: Samples | Mixture) -> list[Samples]:
    return dataset.sources if isinstance(dataset, Mixture) else [dataset]


def draws_of(dataset: Samples | Mixture) -> list[int]:
    return dataset.draws if isinstance(dataset, Mixture) else [len(dataset)]
