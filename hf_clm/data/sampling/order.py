"""Which samples make up each optimizer step: a pure function of the data, the seed, the global batch and the step."""

import math
from typing import Protocol

import numpy as np

from hf_clm.data.sampling.epochs import Draw, Epoch, ListedEpoch, epoch_of
from hf_clm.data.sampling.recent import Recent
from hf_clm.data.sampling.samples import Mixture, Samples
from hf_clm.data.sampling.scans import Scans, Shuffle
from hf_clm.system.types import Row

# The order of more samples is computed, and not drawn whole. Stored runs depend on it, so it never changes.
MOST_SAMPLES_DRAWN = 10_000_000
# A run's identity has this key, with this value, only if its order is computed.
ORDER_KEY = "sample order"
COMPUTED = "computed"

_STEPS_SORTED_TOGETHER = 50  # With group_by_length.
_SAMPLES_LOOKED_UP_AT_ONCE = 1 << 13


class SizedDataset(Protocol):
    """A data set may also offer `lengths`, an array of its samples' lengths, and an `epoch_order(seed, epoch)`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Row: ...


def permutation(size: int, seed: int | None, epoch: int, source: int = 0) -> np.ndarray:
    """The numbers below `size`, shuffled unless `seed` is None."""
    order = np.empty(size, np.int64)
    Shuffle(seed, source).draw(order, scan=epoch)
    return order


class StepOrder:
    """A step is known by the number of steps before it. A place counts the samples of an epoch.

    With `keeps_former_order`, the order is drawn whole however many samples there are, as earlier releases did.
    """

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
        keeps_former_order: bool = False,
    ) -> None:
        self.dataset = dataset
        self.global_batch = global_batch
        self.strategy = strategy
        self.groups_by_length = strategy == "group_by_length"
        self.drop_last = drop_last
        self.shuffles_as_trainer = shuffles_as_trainer
        self.keeps_former_order = keeps_former_order
        self.seed = None if strategy == "sequential" else seed
        # How many samples each source gives to an epoch. A data set that is no mixture is one source.
        self.draws = dataset.draws if isinstance(dataset, Mixture) else [len(dataset)]
        self._sizes = [len(each) for each in dataset.sources] if isinstance(dataset, Mixture) else [len(dataset)]
        left_over = len(dataset) % global_batch if drop_last else 0
        self.samples = len(dataset) - left_over  # How many an epoch trains on.
        self.steps_per_epoch = math.ceil(self.samples / global_batch)
        self._group = _STEPS_SORTED_TOGETHER * global_batch
        # Trainer's shuffle is wanted for being Trainer's, at any size.
        self._uses_trainers_shuffle = shuffles_as_trainer and not isinstance(dataset, Mixture)
        has_many_samples = min(sum(self._sizes), len(dataset)) > MOST_SAMPLES_DRAWN
        self.may_be_computed = has_many_samples and not self._uses_trainers_shuffle and not self._has_own_order
        self._recent_epochs: Recent[Epoch] = Recent(2)
        self._recent_steps: Recent[np.ndarray] = Recent(4)

    @property
    def is_computed(self) -> bool:
        return self.may_be_computed and not self.keeps_former_order

    def step(self, step: int) -> np.ndarray:
        """The samples of the step that follows `step` finished ones. Many steps are looked up together."""
        epoch, place = self.samples_taken(step)
        unit = self._group if self.groups_by_length else self.global_batch
        count = unit * max(1, _SAMPLES_LOOKED_UP_AT_ONCE // unit)
        start = place - place % count
        end = min(start + count, self.trained_in(epoch))
        samples = self._recent_steps.get((epoch, start, self.is_computed), lambda: self.between(epoch, start, end))
        return samples[place - start : place - start + self.global_batch]

    def between(self, epoch: int, start: int, end: int) -> np.ndarray:
        """The samples that are trained on at these places."""
        if not self.groups_by_length:
            return self._shuffled(epoch, start, end)
        first = start - start % self._group
        samples = self._shuffled(epoch, first, self.end_of_group(epoch, end))
        groups = np.arange(len(samples)) // self._group
        longest_first = samples[np.lexsort((-self._lengths(samples), groups))]  # lexsort sorts by its last key first.
        return longest_first[start - first : end - first]

    def left_over_tokens(self, epoch: int) -> int:
        """Those of the samples at the epoch's end that do not fill a step."""
        start, end = self.trained_in(epoch), sum(self.draws_in(epoch)) - self.skipped_in(epoch)
        if start == end:
            return 0

        def count() -> int:
            return int(self._lengths(self._shuffled(epoch, start, end)).sum())

        return self._epoch(epoch).remembered("left-over", count, key=end - start)

    def place(self, step: int) -> tuple[int, int]:
        """The epochs that are finished after so many steps, and the steps of the next one."""
        return divmod(step + self.steps_ahead, self.steps_per_epoch)

    def epochs_after(self, step: int) -> float:
        return (step + self.steps_ahead) / self.steps_per_epoch

    def samples_taken(self, step: int) -> tuple[int, int]:
        """The epoch that the next step is of, and the place at which that step begins."""
        epoch, step_in_epoch = self.place(step)
        return epoch, step_in_epoch * self.global_batch

    def trained_in(self, epoch: int) -> int:
        return self.samples

    def end_of_group(self, epoch: int, taken: int) -> int:
        """The end of the samples that were sorted by length together with the last of those that are taken."""
        if not self.groups_by_length:
            return taken
        return min(math.ceil(taken / self._group) * self._group, self.trained_in(epoch))

    def stated_lengths(self, samples: np.ndarray) -> np.ndarray | None:
        """None for a data set that would have to be read for them."""
        if isinstance(self.dataset, Samples | Mixture):
            return self.dataset.lengths_of(samples)
        lengths = getattr(self.dataset, "lengths", None)
        return None if lengths is None else lengths[samples]

    # The sources. A branch overrides the first four.

    def scans_of(self, source: int) -> Scans:
        shuffle = Shuffle(self.seed, None if self._uses_trainers_shuffle else source, is_computed=self.is_computed)
        return Scans(self._sizes[source], shuffle)

    def draws_in(self, epoch: int) -> list[int]:
        """The samples that each source gives to an epoch, with any that a trunk has taken."""
        return self.draws

    def drawn_before(self, epoch: int) -> list[int]:
        """For each source, the samples of its scans that it has given to earlier epochs."""
        return [epoch * draws for draws in self.draws]

    def skipped_in(self, epoch: int) -> int:
        """The samples at the beginning of an epoch that a trunk has taken. Places count from there."""
        return 0

    def drawn_by(self, epoch: int, place: int) -> list[int]:
        """As `drawn_before`, up to a place that lies within no group of group_by_length."""
        given = self._epoch(epoch).given_before(self.skipped_in(epoch) + place)
        return [before + count for before, count in zip(self.drawn_before(epoch), given, strict=True)]

    @property
    def _has_own_order(self) -> bool:
        return hasattr(self.dataset, "epoch_order")

    def _shuffled(self, epoch: int, start: int, end: int) -> np.ndarray:
        if start >= end:
            return np.zeros(0, np.int64)
        skipped = self.skipped_in(epoch)
        return self._epoch(epoch).between(skipped + start, skipped + end)

    def _epoch(self, epoch: int) -> Epoch:
        def make() -> Epoch:
            if self._has_own_order:
                return ListedEpoch(self.dataset.epoch_order(self.seed, epoch))  # type: ignore[attr-defined]
            by_source = enumerate(zip(self.drawn_before(epoch), self.draws_in(epoch), strict=True))
            draws = [Draw(self.scans_of(source), before, count) for source, (before, count) in by_source]
            return epoch_of(self.dataset, draws)

        return self._recent_epochs.get((epoch, self.is_computed), make)

    def _lengths(self, samples: np.ndarray) -> np.ndarray:
        lengths = self.stated_lengths(samples)
        if lengths is None:
            lengths = np.array([len(self.dataset[index]["input_ids"]) for index in samples.tolist()], np.int64)
        return lengths
