"""Choosing a branch's samples by the tokens that its trunks have seen. All long arrays are a builder's scratch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hf_clm.data.sampling.long_arrays import accumulate, index_type
from hf_clm.data.sampling.pieces import Spans
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.sampling.scans import Indices
from hf_clm.data.store.array_builder import Builder, chunks


class Taken(NamedTuple):
    """What one run has trained on: the first `drawn` of its order, but for the `untrained`."""

    samples: Samples
    order: Indices
    drawn: int
    untrained: np.ndarray


class _Seen(NamedTuple):
    """Stretches of a corpus, in order. The first is empty, and lies before every token."""

    starts: np.ndarray
    ends: np.ndarray
    totals: np.ndarray  # The tokens in each and in all before it.

    def tokens_within(self, spans: Spans) -> np.ndarray:
        return self._tokens_before(spans.ends) - self._tokens_before(spans.starts)

    def _tokens_before(self, places: np.ndarray) -> np.ndarray:
        last_begun = self.starts.searchsorted(places, "right") - 1
        return self.totals[last_begun] - np.maximum(0, self.ends[last_begun] - places)


def least_seen(samples: Samples, order: Indices, taken: Sequence[Taken], builder: Builder) -> None:
    """Build "order": the unseen samples as `order` has them, then partly seen ones to make up the unseen tokens."""
    seen = _seen_by(taken, builder)
    seen_tokens = builder.scratch(np.int64, len(samples))
    for indices in samples.in_chunks():
        spans = samples.pieces.joined_spans(indices)
        seen_tokens[indices] = np.bincount(spans.sample, weights=seen.tokens_within(spans))

    chosen = builder.growing("order", index_type(len(samples)))
    # Each has a sample's seen share and its place in the order. Complex numbers sort by one part and then the other.
    partly_seen = builder.scratch(np.complex128, len(samples))
    count = unseen_tokens = 0
    for start, end in chunks(len(samples)):
        places = np.arange(start, end)
        indices = order[places].astype(np.int64)
        tokens, lengths = seen_tokens[indices], samples.lengths_of(indices)
        chosen.append(indices[tokens == 0])
        partly = np.flatnonzero((tokens > 0) & (tokens < lengths))
        partly_seen[count : count + len(partly)] = tokens[partly] / lengths[partly] + 1j * places[partly]
        count += len(partly)
        unseen_tokens += int((lengths - tokens)[partly].sum())

    partly_seen[:count].sort()
    for start, end in chunks(count):
        indices = order[partly_seen[start:end].imag.astype(np.int64)].astype(np.int64)
        lengths = samples.lengths_of(indices)
        chosen.append(indices[np.cumsum(lengths) - lengths / 2 <= unseen_tokens])
        unseen_tokens -= int(lengths.sum())


def _seen_by(taken: Sequence[Taken], builder: Builder) -> _Seen:
    trained = [(each.samples, _is_trained(each, builder)) for each in taken]
    count = 1 + sum(len(spans.starts) for each in trained for spans in _spans(*each))
    starts, ends = builder.scratch(np.int64, count), builder.scratch(np.int64, count)
    filled = 1
    for each in trained:
        for spans in _spans(*each):
            end = filled + len(spans.starts)
            starts[filled:end], ends[filled:end] = spans.starts, spans.ends
            filled = end

    # Sorted apart, the starts and ends still cover the same tokens, and each stretch overlaps only earlier ones' ends.
    starts.sort()
    ends.sort()
    totals = builder.scratch(np.int64, count)
    for start, end in chunks(count - 1):
        later = slice(start + 1, end + 1)
        starts[later] = np.maximum(starts[later], ends[start:end])
        totals[later] = ends[later] - starts[later]
    accumulate(totals)
    return _Seen(starts, ends, totals)


def _is_trained(taken: Taken, builder: Builder) -> np.ndarray:
    is_trained = builder.scratch(bool, len(taken.samples))
    for start, end in chunks(min(taken.drawn, len(taken.order))):
        is_trained[taken.order[np.arange(start, end)]] = True
    is_trained[taken.untrained] = False
    return is_trained


def _spans(samples: Samples, is_chosen: np.ndarray) -> Iterator[Spans]:
    for indices in samples.in_chunks():
        yield samples.pieces.joined_spans(indices[is_chosen[indices]])
