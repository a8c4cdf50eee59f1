"""What cutting rows into samples has cost, and how much of the samples is trained on."""

from collections import Counter
from dataclasses import dataclass
from typing import TypedDict, cast

import numpy as np

from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.packing import DROP, SPLIT, TRUNCATE, Packing
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.sampling.whole_blocks import ranges
from hf_clm.errors import UserError
from hf_clm.system.console import plural

_MOST_TOKENS_READ = 1 << 25  # In a larger corpus, some places stand for all.
_PLACES_READ = 1000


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
    chosen = _some_of(len(samples), corpus)
    spans = samples.pieces.spans(chosen)
    targets = corpus.count_labels(spans.starts + spans.is_apart, spans.ends)
    # Whole rows are counted as the samples that they would be alone.
    targets_by_sample = targets if samples.packing.whole else np.bincount(spans.sample, weights=targets)
    in_the_order = round(np.count_nonzero(targets_by_sample == 0) * len(samples) / max(1, len(chosen)))
    skipped = samples.pieces.skipped
    without_target = Cuts(samples_without_target=in_the_order + len(skipped), tokens_without_target=int(skipped.sum()))
    return Survey(
        cuts=added(_cuts_of_long_rows(corpus, samples.packing), without_target),
        target_share=int(targets.sum()) / max(1, int((spans.ends - spans.starts).sum())),
        fill=samples.tokens / max(1, len(samples) * samples.block_size),
        is_estimate=corpus.tokens > _MOST_TOKENS_READ,
    )


def rows_across_blocks(samples: Samples) -> tuple[int, int]:
    """Of joined rows that lie in place: how many a block's end cuts, and how many blocks begin within one."""
    block_starts = samples.bounds[:-1]
    rows = samples.corpus.bounds.searchsorted(block_starts, "right") - 1
    rows_cut = rows[samples.corpus.bounds[rows] != block_starts]
    return len(np.unique(rows_cut)), len(rows_cut)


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


def _cuts_of_long_rows(corpus: Corpus, packing: Packing) -> Cuts:
    if packing.packed and packing.too_long == SPLIT:  # No row is too long: blocks end wherever they are full.
        return Cuts()
    rows = np.flatnonzero(np.diff(corpus.bounds) > packing.block_size)
    starts, ends = corpus.bounds[rows], corpus.bounds[rows + 1]
    if packing.too_long == SPLIT:
        return _cuts_of_split_rows(corpus, starts, ends, packing.block_size)
    if packing.too_long == DROP:
        tokens_lost = ends - starts
        first_lost_targets = starts + 1  # A row's first token is no target.
    else:
        tokens_lost = ends - starts - packing.block_size
        first_lost_targets = starts + packing.block_size
    return Cuts(
        rows_cut=len(rows),
        tokens_lost=int(tokens_lost.sum()),
        targets_lost=_labels_within(corpus, first_lost_targets, ends),
    )


def _cuts_of_split_rows(corpus: Corpus, starts: np.ndarray, ends: np.ndarray, block_size: int) -> Cuts:
    later_pieces = (ends - starts - 1) // block_size
    numbers_within_row = ranges(np.ones_like(starts), later_pieces)
    piece_starts = np.repeat(starts, later_pieces) + numbers_within_row * block_size
    return Cuts(
        rows_cut=len(starts),
        later_pieces=len(piece_starts),
        targets_lost=_labels_within(corpus, piece_starts, piece_starts + 1),
    )


def _labels_within(corpus: Corpus, starts: np.ndarray, ends: np.ndarray) -> int:
    lengths = ends - starts
    if not corpus.has_labels or not len(lengths):
        return int(lengths.sum())
    chosen = _some_of(len(starts), corpus)
    share = corpus.count_labels(starts[chosen], ends[chosen]).sum() / lengths[chosen].sum()
    return round(float(share * lengths.sum()))


def _some_of(count: int, corpus: Corpus) -> np.ndarray:
    """All the numbers below `count`, or for a large corpus one from each of some equal ranges."""
    if corpus.tokens <= _MOST_TOKENS_READ or count <= _PLACES_READ:
        return np.arange(count)
    bounds = np.arange(_PLACES_READ + 1) * count // _PLACES_READ
    return np.random.RandomState(0).randint(bounds[:-1], bounds[1:])
