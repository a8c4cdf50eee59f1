"""The batches of one rank, step by step, from any step on."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from hf_clm.data.reading.rows import IGNORED
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.samples import Mixture, Samples
from hf_clm.errors import RunError, UserError

# Stands in where a rank has no sample, since every rank must run every pass.
FILLER = {"input_ids": np.zeros(2, int), "labels": np.full(2, IGNORED)}


@dataclass
class StepLoader:
    """Has the length and `set_epoch` that Trainer expects. Without an `order`, the data set is read as one epoch."""

    dataset: Any
    order: StepOrder | None
    collate: Callable
    pass_size: int
    passes: int  # in a whole step
    rank: int = 0
    ranks: int = 1
    total_steps: int = 0
    by_length: bool = False  # put samples of like length into the same pass
    passed_over: Collection[int] = ()  # steps, counted from 1, that get no data
    options: dict[str, Any] = field(default_factory=dict)  # for the DataLoader
    epoch: int = 0
    done: int = 0  # steps of this epoch

    @property
    def global_batch(self) -> int:
        return self.pass_size * self.passes * self.ranks

    def __len__(self) -> int:
        samples = self.order.samples if self.order else self.total_steps * self.global_batch
        return -(-samples // (self.pass_size * self.ranks))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        if self.order is None:
            return map(self.collate, self._streamed())
        has_workers = bool(self.options.get("num_workers"))
        if isinstance(self.dataset, Samples | Mixture) and not self.dataset.verified and not has_workers:
            return self._read_ahead(self._indices(self.order))
        loader = DataLoader(
            _Batches(self.dataset, self.collate),
            batch_size=None,
            sampler=self._indices(self.order),
            collate_fn=_unchanged,
            # With a generator of its own, starting an epoch leaves the model's random state alone.
            generator=torch.Generator().manual_seed(self.epoch),
            worker_init_fn=_leave_process_group,
            **self.options,
        )
        return map(_raise_if_error, loader)

    def _indices(self, order: StepOrder) -> Iterator[list[int]]:
        lengths = getattr(self.dataset, "lengths", None) if self.by_length else None
        first = self.epoch * order.steps_per_epoch
        for step in range(first + self.done, first + order.steps_per_epoch):
            samples = order.step(step)
            for own in self._deal(len(samples), None if lengths is None else lengths[samples], step):
                yield samples[own].tolist()

    def _read_ahead(self, batches: Iterator[list[int]]) -> Iterator[Any]:
        """A thread reads the next step's samples, so that training does not wait while their pages are verified."""

        def read(indices: list[int]) -> list[Any]:
            return [{name: array.copy() for name, array in row.items()} for row in self.dataset.__getitems__(indices)]

        with ThreadPoolExecutor(1, "hf-clm-read") as reader:
            coming = deque(reader.submit(read, indices) for indices in itertools.islice(batches, self.passes))
            while coming:
                batch = self.collate(coming.popleft().result() or [FILLER])
                if (indices := next(batches, None)) is not None:
                    coming.append(reader.submit(read, indices))
                yield batch

    def _streamed(self) -> Iterator[list[Any]]:
        start = self.done * self.global_batch
        if hasattr(self.dataset, "starting_at"):
            source = self.dataset.starting_at(start)
        else:
            source = itertools.islice(_endless(self.dataset), start, None)
        for step in range(self.done, self.total_steps):
            samples = list(itertools.islice(source, self.global_batch))
            lengths = np.array([len(row["input_ids"]) for row in samples]) if self.by_length else None
            for own in self._deal(len(samples), lengths, step):
                yield [samples[index] for index in own] or [FILLER]

    def _deal(self, count: int, lengths: np.ndarray | None, step: int) -> Iterator[Sequence[int]]:
        """This rank's places within a step's samples, pass by pass."""
        ragged = lengths is not None and lengths.min() != lengths.max()
        places = np.argsort(-lengths, kind="stable") if lengths is not None and ragged else np.arange(count)
        for start in range(0, count, self.pass_size * self.ranks):
            group = places[start : start + self.pass_size * self.ranks]
            own = group[self.rank :: self.ranks] if ragged else group[self.rank * self.pass_size :][: self.pass_size]
            yield [] if step + 1 in self.passed_over else own.tolist()


class _Batches(Dataset):
    """A batch for each list of indices. An error of ours is returned, since torch would bury it in a traceback."""

    def __init__(self, dataset: Any, collate: Callable) -> None:
        self.dataset, self.collate = dataset, collate

    def __getitem__(self, indices: list[int]) -> Any:
        try:
            if isinstance(self.dataset, Samples | Mixture):
                rows = self.dataset.__getitems__(indices)
            else:
                rows = [self.dataset[index] for index in indices]
            return self.collate(rows or [FILLER])
        except RunError as error:
            return error


def _unchanged(batch: Any) -> Any:
    return batch


def _raise_if_error(batch: Any) -> Any:
    if isinstance(batch, RunError):
        raise batch
    return batch


def _endless(dataset: Any) -> Iterator[Any]:
    while True:
        rows = iter(dataset)
        first = next(rows, None)
        if first is None:
            raise UserError("the training data set can be iterated only once, and has run out. Lower max_steps.")
        yield first
        yield from rows


def _leave_process_group(worker: int) -> None:
    """Launchers signal a rank's whole group, and the workers must last until its step is done."""
    os.setpgrp()
