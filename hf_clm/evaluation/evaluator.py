"""Scoring a model. Only sums are kept, so the result is exact on any number of ranks and memory does not grow."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hf_clm.data.reading.rows import IGNORED
from hf_clm.data.sampling.loader import FILLER
from hf_clm.evaluation import metrics
from hf_clm.model.anatomy import vocabulary_size
from hf_clm.model.undisturbed import undisturbed
from hf_clm.speed.objective import Objective
from hf_clm.system import console, ranks
from hf_clm.system.device import Device


@dataclass
class Evaluator:
    objective: Objective
    collate: Callable
    batch_size: int
    device: Device
    dtype: torch.dtype | None = None
    tokenizer: Any = None
    modules: dict[str, Any] = field(default_factory=dict)  # further `evaluate` modules
    quiet: bool = False

    @cached_property
    def _bytes(self) -> torch.Tensor | None:
        if not hasattr(self.tokenizer, "get_vocab"):
            return None
        sizes = metrics.token_bytes(self.tokenizer, vocabulary_size(self.objective.model))
        return self.device.send(torch.from_numpy(sizes))

    def __call__(self, datasets: Any, prefix: str = "eval") -> dict[str, float]:
        """Metrics under Trainer's names. Of several named sets, each gets its own, and all together the plain ones."""
        started, totals = time.monotonic(), np.zeros(5)
        results: dict[str, float] = {}
        with undisturbed(self.objective.model, self.device), self.device.autocast(self.dtype):
            for name, dataset in (datasets if isinstance(datasets, Mapping) else {"": datasets}).items():
                sums, further = self._sums(dataset, name)
                totals += sums
                own = {**further, **self._metrics(sums)} if name else further
                results |= {"_".join(filter(None, (name, key))): value for key, value in own.items()}
        seconds = time.monotonic() - started
        results = {
            **self._metrics(totals),
            **{k: v for k, v in results.items() if k != "accuracy"},
            "runtime": round(seconds, 3),
        }
        results["samples_per_second"] = round(totals[4] / seconds, 3)
        for module in self.objective.model.modules():
            if reshard := getattr(module, "reshard", None):  # without a backward, FSDP leaves weights gathered
                reshard()
        return {f"{prefix}_{key}": float(value) for key, value in results.items()}

    def _metrics(self, sums: np.ndarray) -> dict[str, float]:
        nll, predicted, correct, n_bytes, _ = sums.tolist()
        loss = nll / predicted if predicted else math.nan
        accuracy = metrics.accuracy_metric().compute(correct=[int(correct)], predicted=[int(predicted)])
        result = {"loss": loss, "perplexity": metrics.perplexity(loss), **accuracy, "tokens": predicted}
        return {**result, "bits_per_byte": nll / math.log(2) / n_bytes} if n_bytes else result

    def _sums(self, dataset: Any, name: str) -> tuple[np.ndarray, dict[str, float]]:
        layout = self.objective.layout.for_any_shape()
        sums = torch.zeros(5, dtype=self.device.sum_dtype, device=self.device.place)
        total = -(-len(dataset) // (self.batch_size * ranks.world_size())) if hasattr(dataset, "__len__") else None
        with console.progress(
            f"Evaluating {name}".strip(), total, disable=self.quiet, leave=False, unit="batch"
        ) as bar:
            for rows in self._batches(dataset):
                batch = self.collate(rows or [FILLER])
                losses, best, targets = self.objective.scores(layout.arrange(batch, self.device))
                counted = targets != IGNORED
                sums[0] += torch.where(counted, losses, 0).sum(dtype=sums.dtype)
                sums[1] += counted.sum()
                sums[2] += (best == targets).sum()
                if self._bytes is not None:
                    sums[3] += (self._bytes[targets.clamp(min=0)] * counted).sum()
                sums[4] += len(rows)
                if self.modules:
                    self._feed_modules(batch["labels"], best[counted], targets[counted])
                bar.update()
        further: dict[str, float] = {}
        for label, module in self.modules.items():
            further |= ranks.together(lambda: metrics.results_of(label, module), here=ranks.is_main())  # noqa: B023
        return ranks.summed(sums).cpu().numpy(), further

    def _feed_modules(self, labels: torch.Tensor, best: torch.Tensor, targets: torch.Tensor) -> None:
        counts = (labels[:, 1:] != IGNORED).sum(1).tolist()
        own = [
            (p.numpy(), t.numpy())
            for p, t in zip(best.cpu().split(counts), targets.cpu().split(counts), strict=True)
            if len(t)
        ]
        rows = [row for part in ranks.gather(own) for row in part]
        for module in self.modules.values() if rows else ():
            ranks.together(lambda: metrics.feed(module, rows, self.tokenizer), here=ranks.is_main())  # noqa: B023

    def _batches(self, dataset: Any) -> Iterator[list[Any]]:
        """Every rank gets the same number, some perhaps empty, since sharded weights are gathered by all."""
        size, sized = self.batch_size, hasattr(dataset, "__len__")
        source = iter(range(len(dataset)) if sized else dataset)
        while group := list(itertools.islice(source, size * ranks.world_size())):
            own = group[ranks.rank() * size :][:size]
            yield [dataset[index] for index in own] if sized else own
