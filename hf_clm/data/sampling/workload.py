"""What is worth knowing about a training set before the first step."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_clm.config.training import ClmTrainingArguments
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.stream import Stream
from hf_clm.errors import UserError
from hf_clm.system.console import plural

_GLANCE = 256  # rows read of a data set that does not state its lengths


class Glanced:
    """An iterable whose first rows have been looked at. It may not give them again, so its first reading goes on."""

    def __init__(self, dataset: Iterable[Any]) -> None:
        self.dataset, rest = dataset, iter(dataset)
        self.first = list(itertools.islice(rest, _GLANCE))
        self._begun: Iterator[Any] | None = itertools.chain(self.first, rest)

    def __iter__(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        return iter(self.dataset) if begun is None else begun


@dataclass(frozen=True)
class Workload:
    length: int  # of the longest sample
    typical_length: float
    isolated: bool = False
    steps: int = 0  # none for evaluation alone
    order: StepOrder | None = None  # none for a stream
    glanced: Glanced | None = None

    def all_rows_of(self, dataset: Any) -> Any:
        """The data set, with any rows that the survey took from it."""
        return self.glanced if self.glanced and self.glanced.dataset is dataset else dataset

    @property
    def ragged(self) -> bool:
        return self.typical_length < 0.95 * self.length

    def samples_of(self, step: int) -> str:
        """In words, for a step counted from 1."""
        if self.order is None:
            return "the stream's next samples"
        samples = self.order.step(step - 1).tolist()
        more = f" and {len(samples) - 64} more" if len(samples) > 64 else ""
        return f"the samples {', '.join(map(str, samples[:64]))}{more}, counted from 0 in the data's order"


def survey(dataset: Any, args: ClmTrainingArguments, trains: bool = True) -> Workload:
    if dataset is None:
        return Workload(2, 1)
    sized = hasattr(dataset, "__len__")
    rows: list[Any] = []
    glanced = None
    if isinstance(dataset, Stream):
        typical, longest = dataset.typical_length, max(source.block_size for source in dataset.sources)
        longest = longest if longest < 2**20 else round(4 * typical)
        isolated = any(source.isolate and source.packed for source in dataset.sources)
    else:
        lengths = getattr(dataset, "lengths", None)
        if lengths is None:
            glanced = None if sized else Glanced(dataset)
            rows = glanced.first if glanced else [dataset[at] for at in range(min(_GLANCE, len(dataset)))]
            if not rows or "input_ids" not in rows[0]:
                raise UserError("ClmTrainer needs rows with input_ids. For text, use hf_clm.train, which tokenizes it.")
            lengths = np.array([len(row["input_ids"]) for row in rows])
        typical, longest = float(lengths.mean()), int(lengths.max())
        if len(lengths) > 1 and (lengths[:-1] == longest).all():  # packed, with a short last block
            typical = longest
        isolated = any(getattr(part, "isolate", False) for part in getattr(dataset, "sources", [dataset]))
        isolated = isolated or any("position_ids" in row for row in rows)
    if not trains:
        return Workload(longest, typical, isolated, glanced=glanced)
    order = None
    if sized:
        order = StepOrder(
            dataset, args.global_batch, data_seed(args), args.train_sampling_strategy, bool(args.dataloader_drop_last)
        )
        if not order.steps_per_epoch:
            raise UserError(
                f"the training data makes {plural(len(dataset), 'sample')}, fewer than one global batch of "
                f"{args.global_batch} "
                f"({args.per_device_train_batch_size} per device × {args.gradient_accumulation_steps} accumulated × "
                f"{plural(args.processes, 'process')}). Add data, or lower per_device_train_batch_size, "
                "gradient_accumulation_steps or block_size."
            )
    elif args.max_steps <= 0 and not args.max_tokens:
        raise UserError("a data set without a length has no epochs to count. Set max_steps or max_tokens.")
    steps = args.total_steps(order.steps_per_epoch if order else 0, typical)
    return Workload(longest, typical, isolated, steps=steps, order=order, glanced=glanced)


def data_seed(args: ClmTrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed
