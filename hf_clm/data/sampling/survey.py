"""What cutting rows into samples has cost, and how much of the samples is trained on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias, TypedDict, cast

import numpy as np

from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.cutting import has_long_rows
from hf_clm.data.sampling.long_arrays import index_chunks, parts
from hf_clm.data.sampling.packing import DROP, SPLIT, TRUNCATE, Packing
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.store.array_builder import chunks
from hf_clm.errors import UserError
from hf_clm.system.console import plural

_MOST_TOKENS_READ = 1 << 25  # In a larger corpus, some places stand for all.
_PLACES_READ = 1000

_Stretches: TypeAlias = Iterator[tuple[np.ndarray, np.ndarray]]  # Their starts and ends, a chunk at a time.


class Cuts(TypedDict, total=False):
    """Counts, each absent where it is 0. Ledgers and checkpoints store them, so the keys never change."""

    rows_cut: int  # Those that were split, truncated or dropped.
    later_pieces: int  # The pieces of split rows that lack their row's start.
    tokens_lost: int  # Cut off, or in dropped rows.
    targets_lost: int  # Among those tokens. Of split rows, those that begin a piece, where nothing predicts them.
    samples_without_target: int
    tokens_without_target: int  # Those of such samples, where they have no place in the order.


def added(one: Cuts, other: Cuts) -> Cuts:
    total = Counter(cast(dict[str, int], one))
    total.update(cast(dict[str, int], other))
    return cast(Cuts, dict(+total))  # The sign drops the counts that are 0.


@dataclass(frozen=True)
class Survey:
    cuts: Cuts
    target_share: float
    fill: float  # The share of the blocks' room that tokens take.
    is_estimate: bool  # Whether the figures that depend on the labels come from a part of them.


def survey(samples: Samples) -> Survey:
    corpus = samples.corpus
    is_estimate = corpus.tokens > _MOST_TOKENS_READ
    cuts, target_share = corpus.arrays.value(
        "survey",
        lambda: _cuts_and_target_share(samples),
        items=max(corpus.documents, len(samples)),
        key=[samples.key, is_estimate],
    )
    return Survey(
        cuts=cuts.copy(),
        target_share=target_share,
        fill=samples.tokens / max(1, len(samples) * samples.block_size),
        is_estimate=is_estimate,
    )


def rows_across_blocks(samples: Samples) -> tuple[int, int]:
    """Of joined rows that lie in place: how many a block's end cuts, and how many blocks begin within one."""
    corpus = samples.corpus

    def count() -> tuple[int, int]:
        rows_cut = blocks = 0
        latest_row_cut = -1
        for indices in index_chunks(len(samples)):
            block_starts = samples.pieces.sample_bounds[indices]
            rows = corpus.bounds.searchsorted(block_starts, "right") - 1
            rows = rows[corpus.bounds[rows] != block_starts]
            rows_cut += int(np.count_nonzero(np.diff(rows, prepend=latest_row_cut)))
            blocks += len(rows)
            latest_row_cut = int(rows.max(initial=latest_row_cut))
        return rows_cut, blocks

    rows_cut, blocks = corpus.arrays.value("rows-across-blocks", count, items=len(samples), key=samples.key)
    return rows_cut, blocks


def nothing_to_predict(label: str, packing: Packing, cuts: Cuts) -> UserError:
    """The error for data of which no sample has a target."""
    size = f"block_size {packing.block_size:,}"
    if packing.too_long == DROP and cuts.get("rows_cut"):
        return UserError(
            f"{label}: no row is left, since too_long: drop removes the {plural(cuts['rows_cut'], 'row')} longer "
            f"than {size}. Raise block_size, or set too_long to truncate or split."
        )
    if packing.too_long == TRUNCATE and cuts.get("rows_cut"):
        return UserError(
            f"{label}: no sample has a target, since every row is truncated to {size} before its first one. "
            "Raise block_size, or set too_long: split."
        )
    return UserError(f"{label}: no sample has a target at {size}. Raise block_size, or use more samples.")


def _cuts_and_target_share(samples: Samples) -> tuple[Cuts, float]:
    corpus, pieces = samples.corpus, samples.pieces
    # Unless the rows of a sample are kept apart, its targets are the same wherever they begin.
    spans_of = pieces.spans if samples.isolate else pieces.joined_spans
    looked_at = without_target = targets = tokens = 0
    for chosen in _samples_to_read(samples):
        spans = spans_of(chosen)
        targets_by_span = _count_labels(corpus, spans.starts + spans.is_apart, spans.ends)
        # Whole rows are counted as the samples that they would be alone.
        by_sample = targets_by_span if samples.packing.whole else np.bincount(spans.sample, weights=targets_by_span)
        looked_at += len(chosen)
        without_target += int(np.count_nonzero(by_sample == 0))
        targets += int(targets_by_span.sum())
        tokens += int((spans.ends - spans.starts).sum())
    in_the_order = round(without_target * len(samples) / max(1, looked_at))
    skipped = Cuts(samples_without_target=in_the_order + pieces.skipped, tokens_without_target=pieces.skipped_tokens)
    return added(_cuts_of_long_rows(corpus, samples.packing), skipped), targets / max(1, tokens)


def _samples_to_read(samples: Samples) -> Iterator[np.ndarray]:
    """A chunk at a time. A block may have a span for each of its tokens."""
    chosen = _some_of(len(samples), samples.corpus)
    most_spans = samples.block_size if samples.packed or samples.packing.whole else 1
    for places in index_chunks(len(samples) if chosen is None else len(chosen), weight=most_spans):
        yield places if chosen is None else chosen[places]


def _cuts_of_long_rows(corpus: Corpus, packing: Packing) -> Cuts:
    if packing.packed and packing.too_long == SPLIT:  # No row is too long: blocks end wherever they are full.
        return Cuts()
    if not has_long_rows(corpus, packing.block_size):
        return Cuts()
    block_size = packing.block_size
    rows = tokens = later_pieces = 0
    for starts, ends in _long_rows(corpus, block_size):
        rows += len(starts)
        tokens += int((ends - starts).sum())
        later_pieces += int(((ends - starts - 1) // block_size).sum())

    if packing.too_long == SPLIT:
        first_tokens = _first_tokens_of_later_pieces(corpus, block_size)
        targets_lost = _labels_within(corpus, first_tokens, count=later_pieces, tokens=later_pieces)
        return Cuts(rows_cut=rows, later_pieces=later_pieces, targets_lost=targets_lost)
    tokens_kept = 0 if packing.too_long == DROP else block_size
    first_lost_target = max(1, tokens_kept)  # A row's first token is no target.
    lost = ((starts + first_lost_target, ends) for starts, ends in _long_rows(corpus, block_size))
    return Cuts(
        rows_cut=rows,
        tokens_lost=tokens - rows * tokens_kept,
        targets_lost=_labels_within(corpus, lost, count=rows, tokens=tokens - rows * first_lost_target),
    )


def _long_rows(corpus: Corpus, block_size: int) -> _Stretches:
    for start, end in chunks(corpus.documents):
        bounds = corpus.bounds[start : end + 1]
        rows = np.flatnonzero(np.diff(bounds) > block_size)
        yield bounds[rows], bounds[rows + 1]


def _first_tokens_of_later_pieces(corpus: Corpus, block_size: int) -> _Stretches:
    for starts, ends in _long_rows(corpus, block_size):
        for rows, numbers in parts((ends - starts - 1) // block_size):
            piece_starts = starts[rows] + (numbers + 1) * block_size
            yield piece_starts, piece_starts + 1


def _labels_within(corpus: Corpus, stretches: _Stretches, *, count: int, tokens: int) -> int:
    """`count` and `tokens` are those of all the stretches."""
    if not corpus.has_labels:
        return tokens
    chosen = _some_of(count, corpus)
    passed = labels_read = tokens_read = 0
    for starts, ends in stretches:
        first, passed = passed, passed + len(starts)
        if chosen is not None:
            places = chosen[(first <= chosen) & (chosen < passed)] - first
            starts, ends = starts[places], ends[places]
        labels_read += int(_count_labels(corpus, starts, ends).sum())
        tokens_read += int((ends - starts).sum())
    return round(labels_read / tokens_read * tokens)


def _count_labels(corpus: Corpus, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    if corpus.has_labels:
        has_tokens = ends > starts
        corpus.fetch_ahead(starts[has_tokens], ends[has_tokens])
    return corpus.count_labels(starts, ends)


def _some_of(count: int, corpus: Corpus) -> np.ndarray | None:
    """Of the numbers below `count`, one from each of some equal ranges. None where all are to be read."""
    if corpus.tokens <= _MOST_TOKENS_READ or count <= _PLACES_READ:
        return None
    bounds = np.arange(_PLACES_READ + 1) * count // _PLACES_READ
    return np.random.RandomState(0).randint(bounds[:-1], bounds[1:])
