"""Which source of a mixture each token of a micro-batch comes from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from hf_clm.data.collator import Batch, ClmCollator, Collate, Collated
from hf_clm.data.sampling.packing import Sample


@dataclass(frozen=True)
class BatchSources:
    """A source is known by its number in the mixture."""

    of_samples: np.ndarray
    lengths: np.ndarray  # Of the samples.
    # It broadcasts to the shape of the batch's ids. None if a user's collator has left no way to tell.
    of_tokens: np.ndarray | None

    @classmethod
    def of(cls, batch: Batch, samples: Sequence[Sample], collate: Collate) -> "BatchSources":
        sources = np.array([sample.source for sample in samples])
        lengths = np.array([len(sample["input_ids"]) for sample in samples])
        if type(collate) is ClmCollator:
            return cls(sources, lengths, of_tokens=sources[:, None])
        return cls(sources, lengths, of_tokens=_found_by_their_ids(batch, samples))


def labelled(batch: Batch, sources: BatchSources | None) -> Batch:
    """They ride on an attribute, so that the user's code and the model see no new column."""
    if sources is None:
        return batch
    if not hasattr(batch, "__dict__"):  # A plain dict takes no attribute.
        batch = Collated(batch)
    vars(batch)["sources"] = sources
    return batch


def sources_of(batch: Batch) -> BatchSources | None:
    return getattr(batch, "__dict__", {}).get("sources")


def _found_by_their_ids(batch: Batch, samples: Sequence[Sample]) -> np.ndarray | None:
    """A user's collator may pad the samples on either side, sort them, or join them into one row."""
    ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.dim() != 2:
        return None
    rows = list(ids.cpu().numpy().astype(np.int64))
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        rows = [row[is_real] for row, is_real in zip(rows, mask.cpu().numpy() != 0, strict=True)]
    own_ids = [sample["input_ids"].astype(np.int64) for sample in samples]
    sources = np.array([sample.source for sample in samples])

    if len(rows) == 1 and np.array_equal(ids[0].cpu(), np.concatenate(own_ids)):
        return np.repeat(sources, [len(each) for each in own_ids])[None]
    if len(rows) != len(samples):
        return None
    if all(np.array_equal(row[: len(own)], own) for row, own in zip(rows, own_ids, strict=True)):
        return sources[:, None]
    sources_by_ids = defaultdict(list)
    for own, source in zip(own_ids, sources, strict=True):
        sources_by_ids[own.tobytes()].append(source)
    found = []
    for row in rows:
        if not sources_by_ids[row.tobytes()]:
            return None
        found.append(sources_by_ids[row.tobytes()].pop(0))
    return np.array(found)[:, None]
