"""The steps of a branch on stored data, which begin within one of its trunk's epochs."""

import math

from hf_clm.data.sampling.branching.rest_of_scan import scans_from
from hf_clm.data.sampling.branching.schema import Start
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.samples import Mixture, Samples, sources_of
from hf_clm.data.sampling.scans import Scans


class BranchOrder(StepOrder):
    """The rest of that epoch takes the place of the last steps of a whole one. `like` has the branch's settings."""

    dataset: Samples | Mixture

    def __init__(self, like: StepOrder, start: Start) -> None:
        super().__init__(
            like.dataset,
            global_batch=like.global_batch,
            seed=like.seed,
            strategy=like.strategy,
            drop_last=like.drop_last,
            shuffles_as_trainer=like.shuffles_as_trainer,
            keeps_former_order=like.keeps_former_order,
        )
        self.start = start
        self._scans: list[Scans] | None = None
        if redraw := start["redraw"]:
            self._scans = [
                scans_from(position, source, seed=self.seed, is_computed=self.is_computed)
                for source, position in zip(sources_of(self.dataset), redraw["scanned"], strict=True)
            ]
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

    def scans_of(self, source: int) -> Scans:
        return super().scans_of(source) if self._scans is None else self._scans[source]

    def draws_in(self, epoch: int) -> list[int]:
        redraw = self.start["redraw"]
        return redraw["draws"] if redraw and redraw["epoch"] == epoch else self.draws

    def drawn_before(self, epoch: int) -> list[int]:
        """They count from any redraw."""
        redraw = self.start["redraw"]
        if redraw is None:
            return super().drawn_before(epoch)
        if epoch == redraw["epoch"]:
            return [0] * len(self.draws)
        whole_epochs = epoch - redraw["epoch"] - 1
        return [first + whole_epochs * draws for first, draws in zip(redraw["draws"], self.draws, strict=True)]

    def skipped_in(self, epoch: int) -> int:
        return self.start["samples"] if epoch == self.first_epoch else 0
