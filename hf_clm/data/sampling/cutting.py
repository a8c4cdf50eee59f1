"""Cutting a corpus into pieces. What cannot be computed as it is needed is built once, among the corpus's arrays."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hf_clm.data.sampling import whole_blocks
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.long_arrays import accumulate, parts, take_numbers
from hf_clm.data.sampling.packing import DROP, SPLIT, Packing
from hf_clm.data.sampling.pieces import BlockBounds, MovedPieces, Pieces, PiecesInPlace, SampleBounds
from hf_clm.data.store.array_builder import Builder, chunks

# In a corpus of more tokens, the pieces without a target are not looked for. They keep their places, and are only left
# out of the computation. This decides the samples of stored runs, so it never changes.
_LARGEST_CORPUS_SEARCHED = 1 << 27


class _Fitted(NamedTuple):
    """Some of the pieces that `too_long` leaves."""

    origins: np.ndarray
    lengths: np.ndarray
    is_cut: np.ndarray  # Whether it is less than its row.


def cut(corpus: Corpus, packing: Packing) -> Pieces:
    """Rows that are too long are dealt with first, and what is left of them is packed."""
    if not packing.whole and (packing.too_long == SPLIT or not has_long_rows(corpus, packing.block_size)):
        return PiecesInPlace(corpus, packing, _sample_bounds_in_place(corpus, packing))

    def build(builder: Builder) -> None:
        fitted = _fitted_to_block(corpus, packing)
        with_target = _with_target(corpus, fitted, builder)
        if packing.whole:
            _lay_in_whole_blocks(with_target, builder, packing, most_pieces=most_pieces)
        else:
            _lay_in_order(with_target, builder)

    most_pieces = corpus.documents + (corpus.tokens // packing.block_size if packing.too_long == SPLIT else 0)
    # Joining the pieces or isolating them changes nothing that is built.
    deciding = dataclasses.replace(packing, packed=False, isolate_documents=False)
    key = [dataclasses.asdict(deciding), _is_searched(corpus)]
    built = corpus.arrays.get("pieces", build, items=most_pieces, key=key)
    bounds = built["bounds"]
    sample_bounds: SampleBounds = bounds
    if packing.whole:
        sample_bounds = built["sample_bounds"]
    elif packing.packed:
        sample_bounds = BlockBounds(bounds.item(-1), packing.block_size)
    return MovedPieces(
        origins=built["origins"],
        bounds=bounds,
        sample_bounds=sample_bounds,
        is_apart=None if packing.isolates else built["follows_cut_row"],
        skipped=built.values["skipped"],
        skipped_tokens=built.values["skipped_tokens"],
    )


def has_long_rows(corpus: Corpus, block_size: int) -> bool:
    _, longest = _shortest_and_longest_row(corpus)
    return longest > block_size


def _shortest_and_longest_row(corpus: Corpus) -> tuple[int, int]:
    def measure() -> tuple[int, int]:
        shortest, longest = corpus.tokens, 0
        for start, end in chunks(corpus.documents):
            lengths = np.diff(corpus.bounds[start : end + 1])
            shortest, longest = min(shortest, int(lengths.min())), max(longest, int(lengths.max()))
        return shortest, longest

    return corpus.arrays.value("row-lengths", measure, items=corpus.documents)


def _sample_bounds_in_place(corpus: Corpus, packing: Packing) -> SampleBounds:
    if packing.packed:
        return BlockBounds(corpus.tokens, packing.block_size)
    shortest, longest = _shortest_and_longest_row(corpus)
    if shortest > 0 and longest <= packing.block_size:
        return corpus.bounds

    def build(builder: Builder) -> None:
        bounds = builder.growing("bounds", np.int64)
        for pieces in _split_rows(corpus, packing.block_size):
            bounds.append(pieces.origins)
        bounds.append(corpus.tokens)

    items = corpus.documents + corpus.tokens // packing.block_size
    return corpus.arrays.get("split-rows", build, items=items, key=packing.block_size)["bounds"]


def _fitted_to_block(corpus: Corpus, packing: Packing) -> Iterator[_Fitted]:
    if packing.too_long == SPLIT:
        yield from _split_rows(corpus, packing.block_size)
        return
    for start, end in chunks(corpus.documents):
        bounds = corpus.bounds[start : end + 1]
        lengths = np.diff(bounds)
        is_too_long = lengths > packing.block_size
        kept = (lengths > 0) & ~is_too_long if packing.too_long == DROP else lengths > 0
        yield _Fitted(bounds[:-1][kept], np.minimum(lengths[kept], packing.block_size), is_cut=is_too_long[kept])


def _split_rows(corpus: Corpus, block_size: int) -> Iterator[_Fitted]:
    for start, end in chunks(corpus.documents):
        bounds = corpus.bounds[start : end + 1]
        pieces_by_row = -(-np.diff(bounds) // block_size)
        for rows, numbers in parts(pieces_by_row):
            origins = bounds[rows] + numbers * block_size
            yield _Fitted(origins, np.minimum(bounds[rows + 1] - origins, block_size), is_cut=pieces_by_row[rows] > 1)


def _is_searched(corpus: Corpus) -> bool:
    return corpus.tokens <= _LARGEST_CORPUS_SEARCHED or not corpus.has_labels


def _with_target(corpus: Corpus, fitted: Iterator[_Fitted], builder: Builder) -> Iterator[_Fitted]:
    """The others are counted in the builder's values."""
    builder.values.update(skipped=0, skipped_tokens=0)
    for origins, lengths, is_cut in fitted:
        has_target = np.ones(len(origins), bool)
        if _is_searched(corpus):  # The token store holds no row without a target, so only cut ones need a look.
            has_target[is_cut] = corpus.count_labels(origins[is_cut] + 1, origins[is_cut] + lengths[is_cut]) > 0
        builder.values["skipped"] += int(np.count_nonzero(~has_target))
        builder.values["skipped_tokens"] += int(lengths[~has_target].sum())
        if has_target.any():
            yield _Fitted(origins[has_target], lengths[has_target], is_cut[has_target])


def _lay_in_order(fitted: Iterator[_Fitted], builder: Builder) -> None:
    origins = builder.growing("origins", np.int64)
    bounds = builder.growing("bounds", np.int64)
    # A truncated row has no end-of-text token, from which the next row's first token could be predicted.
    follows_cut_row = builder.growing("follows_cut_row", bool)
    bounds.append(0)
    follows_cut_row.append(False)
    tokens = 0
    for pieces in fitted:
        origins.append(pieces.origins)
        bounds.append(tokens + np.cumsum(pieces.lengths))
        follows_cut_row.append(pieces.is_cut)
        tokens += int(pieces.lengths.sum())


def _lay_in_whole_blocks(fitted: Iterator[_Fitted], builder: Builder, packing: Packing, *, most_pieces: int) -> None:
    """The blocks follow each other by their numbers, and the pieces of a block keep the corpus's order."""
    origins = builder.scratch(np.int64, most_pieces)
    lengths = builder.scratch(np.int64, most_pieces)
    count = 0
    for pieces in fitted:
        end = count + len(pieces.origins)
        origins[count:end], lengths[count:end] = pieces.origins, pieces.lengths
        count = end
    choose_blocks = whole_blocks.block_numbers_as_trl if packing.like_trl else whole_blocks.block_numbers
    blocks = choose_blocks(lengths[:count], packing.block_size, builder)

    # For each block, the place of its next piece. That is its start at first, and its end at last.
    next_places = builder.scratch(np.int64, int(blocks.max(initial=-1)) + 2)
    for start, end in chunks(count):
        np.add.at(next_places, blocks[start:end] + 1, 1)
    accumulate(next_places)
    laid_origins = builder.zeros("origins", np.int64, count)
    bounds = builder.zeros("bounds", np.int64, count + 1)
    for start, end in chunks(count):
        places = take_numbers(next_places, takers=blocks[start:end])
        laid_origins[places] = origins[start:end]
        bounds[places + 1] = lengths[start:end]
    accumulate(bounds)

    sample_bounds = builder.growing("sample_bounds", np.int64)
    sample_bounds.append(0)
    for start, end in chunks(len(next_places) - 1):
        sample_bounds.append(bounds[next_places[start:end]])
