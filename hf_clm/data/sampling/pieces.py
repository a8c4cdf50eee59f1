"""Which tokens of a corpus lie in which sample. Only their places are kept, so the token store serves every choice."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hf_clm.data.sampling import whole_blocks
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.packing import DROP, SPLIT, Packing

# In a corpus of more tokens, finding the pieces without a target would delay every start. They keep their places, and
# are only left out of the computation. This decides the samples of stored runs, so it never changes.
_LARGEST_CORPUS_SEARCHED = 1 << 27


class Spans(NamedTuple):
    """What some samples are made of. Each array has an entry for each row, or part of a row, in one of them."""

    sample: np.ndarray  # Counted among those samples.
    starts: np.ndarray  # In the corpus.
    ends: np.ndarray
    is_apart: np.ndarray  # Whether its first token is not predicted.


@dataclass(frozen=True)
class Pieces:
    """Stretches of a corpus, each within one row, laid end to end in the order of the samples."""

    origins: np.ndarray  # Where each starts in the corpus.
    bounds: np.ndarray
    sample_bounds: np.ndarray
    is_apart: np.ndarray  # For each, whether its first token is kept from being a target of the piece before.
    in_place: bool  # Whether they are the corpus's documents, just as those lie.
    # The lengths of the pieces that are in no sample, since they have no target.
    skipped: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def spans(self, samples: np.ndarray) -> Spans:
        sample_starts = self.sample_bounds[samples]
        sample_ends = self.sample_bounds[samples + 1]
        first_pieces = self.bounds.searchsorted(sample_starts, "right") - 1
        piece_counts = self.bounds.searchsorted(sample_ends) - first_pieces
        # From here on, each array has one entry for each span.
        pieces = whole_blocks.ranges(first_pieces, piece_counts)
        sample = np.repeat(np.arange(len(samples)), piece_counts)
        starts = np.maximum(self.bounds[pieces], sample_starts[sample])
        ends = np.minimum(self.bounds[pieces + 1], sample_ends[sample])
        to_corpus = self.origins[pieces] - self.bounds[pieces]
        is_apart = self.is_apart[pieces] | (starts == sample_starts[sample])
        return Spans(sample, starts=starts + to_corpus, ends=ends + to_corpus, is_apart=is_apart)


def cut(corpus: Corpus, packing: Packing) -> Pieces:
    """Rows that are too long are dealt with first, and what is left of them is packed."""
    if not packing.whole and (packing.too_long == SPLIT or not (np.diff(corpus.bounds) > packing.block_size).any()):
        return Pieces(
            origins=corpus.bounds[:-1],
            bounds=corpus.bounds,
            sample_bounds=packing.sample_bounds(corpus.bounds),
            is_apart=np.broadcast_to(packing.isolates, corpus.documents),
            in_place=True,
        )

    origins, lengths, is_cut = _fitted_to_block(corpus, packing)
    # The token store holds no row without a target, so only those that were cut need a look.
    has_target = np.ones(len(origins), bool)
    if corpus.tokens <= _LARGEST_CORPUS_SEARCHED or not corpus.has_labels:
        has_target[is_cut] = corpus.count_labels(origins[is_cut] + 1, origins[is_cut] + lengths[is_cut]) > 0
    skipped = lengths[~has_target]
    origins, lengths, is_cut = origins[has_target], lengths[has_target], is_cut[has_target]

    if packing.whole:
        choose_blocks = whole_blocks.block_numbers_as_trl if packing.like_trl else whole_blocks.block_numbers
        blocks = choose_blocks(lengths, packing.block_size)
        order = np.argsort(blocks, kind="stable")
        origins = origins[order]
        bounds = _bounds_of(lengths[order])
        sample_bounds = bounds[_bounds_of(np.bincount(blocks))]
        is_apart = np.broadcast_to(True, len(origins))
    else:
        bounds = _bounds_of(lengths)
        sample_bounds = packing.sample_bounds(bounds)
        # A truncated row has no end-of-text token, from which the next row's first token could be predicted.
        is_apart = np.roll(is_cut, 1) | packing.isolates
    return Pieces(origins, bounds, sample_bounds, is_apart=is_apart, in_place=False, skipped=skipped)


def _fitted_to_block(corpus: Corpus, packing: Packing) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each piece that `too_long` leaves: its start, its length, and whether it is less than its row."""
    starts = corpus.bounds[:-1]
    lengths = np.diff(corpus.bounds)
    is_too_long = lengths > packing.block_size
    if packing.too_long == SPLIT:
        piece_bounds = packing.sample_bounds(corpus.bounds)
        rows = corpus.bounds.searchsorted(piece_bounds[:-1], "right") - 1
        return piece_bounds[:-1], np.diff(piece_bounds), is_too_long[rows]
    if packing.too_long == DROP:
        fits = ~is_too_long
        return starts[fits], lengths[fits], is_too_long[fits]
    return starts, np.minimum(lengths, packing.block_size), is_too_long


def _bounds_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
