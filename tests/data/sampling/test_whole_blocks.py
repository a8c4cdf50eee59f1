"""Which rows share a block."""

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from hf_clm.data.sampling.whole_blocks import block_numbers, block_numbers_as_trl


def chat_lengths(count, block_size):
    """Most are a few hundred tokens long, and a few much longer."""
    return np.minimum(60 + np.random.RandomState(0).lognormal(4.8, 0.9, count).astype(int), block_size)


def first_fit_decreasing(lengths, block_size):
    blocks = []
    for length in sorted(lengths, reverse=True):
        number = next((number for number, used in enumerate(blocks) if used + length <= block_size), len(blocks))
        blocks[number : number + 1] = [sum(blocks[number : number + 1]) + length]
    return len(blocks)


@given(lengths=st.lists(st.integers(1, 40), min_size=1, max_size=150), spare=st.integers(0, 60))
def test_every_row_fits_and_no_more_blocks_are_needed_than_by_the_textbook(lengths, spare):
    block_size = max(lengths) + spare
    numbers = block_numbers(np.array(lengths), block_size)
    used = np.bincount(numbers, weights=lengths)
    assert used.min() > 0 and used.max() <= block_size
    assert len(used) <= first_fit_decreasing(lengths, block_size)
    assert list(dict.fromkeys(numbers.tolist())) == list(range(len(used)))


@pytest.mark.parametrize("block_size", [512, 1024, 8192])
def test_chats_fill_their_blocks(block_size):
    lengths = chat_lengths(5000, block_size)
    assert lengths.sum() / (block_size * (block_numbers(lengths, block_size).max() + 1)) > 0.99


def test_rows_of_like_length_fill_their_blocks_where_the_textbook_falls_short():
    lengths = np.random.RandomState(0).normal(180, 20, 1000).astype(int)
    assert lengths.sum() / (1024 * first_fit_decreasing(lengths.tolist(), 1024)) < 0.97
    assert lengths.sum() / (1024 * (block_numbers(lengths, 1024).max() + 1)) > 0.98


@pytest.mark.parametrize(("block_size", "digest"), [(384, "d6615e1b"), (2048, "6fe17b8e")])
def test_the_blocks_never_change_since_stored_runs_go_on_with_them(block_size, digest):
    numbers = block_numbers(chat_lengths(3000, block_size), block_size)
    assert xxhash.xxh32_hexdigest(numbers.astype("<i8").tobytes()) == digest


def test_the_blocks_of_trl():
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    lengths = chat_lengths(2100, 300) // 10
    rows = datasets.Dataset.from_dict({"input_ids": [[row] * length for row, length in enumerate(lengths)]})
    theirs = [sorted(set(block)) for block in trl.pack_dataset(rows, 30, "bfd")["input_ids"]]
    numbers = block_numbers_as_trl(lengths, 30)
    assert [np.flatnonzero(numbers == number).tolist() for number in range(numbers.max() + 1)] == theirs
