"""Cutting a corpus into samples, and mixing several."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.samples import Mixture, Samples
from tests.data.sampling.corpora import DOCUMENT_LENGTHS, corpus_of, numbered


@given(lengths=DOCUMENT_LENGTHS, block_size=st.integers(2, 20), packed=st.booleans())
def test_blocks_put_back_together_give_the_documents(lengths, block_size, packed):
    documents = numbered(lengths)
    samples = list(Samples(corpus_of(documents), Packing(block_size, packed, isolate_documents=True)))
    ids = [sample["input_ids"].tolist() for sample in samples]
    assert list(itertools.chain(*ids)) == list(itertools.chain(*documents))
    assert max(map(len, ids)) <= block_size
    first_tokens = {document[0] for document in documents}
    if packed:
        assert all(len(block) == block_size for block in ids[:-1])
        for block, sample in zip(ids, samples, strict=True):
            restarts = [place == 0 or token in first_tokens for place, token in enumerate(block)]
            assert (sample["position_ids"] == 0).tolist() == restarts
    else:
        assert all(first_tokens.isdisjoint(sample[1:]) for sample in ids)


def source_of_one_token(token, documents, packed):
    """Its documents differ in length, the more so the larger `token` is."""
    lengths = [3 + (number + token) % (5 + 9 * token) for number in range(documents)]
    return Samples(corpus_of([[token] * length for length in lengths]), Packing(block_size=8, packed=packed))


@pytest.mark.parametrize("packed", [True, False])
def test_a_mixture_holds_its_shares_over_any_1000_blocks(packed):
    shares = np.array([0.2, 0.5, 0.3])
    sources = [source_of_one_token(token, documents, packed) for token, documents in enumerate((3000, 100, 900))]
    mixture = Mixture(sources, weights=10 * shares)
    steps = StepOrder(mixture, global_batch=1, seed=0)
    order = np.concatenate([steps.between(epoch, 0, len(mixture)) for epoch in (0, 1)])

    tokens_so_far = np.array([np.bincount(mixture[index]["input_ids"], minlength=3) for index in order]).cumsum(0)
    windows = tokens_so_far[1000:] - tokens_so_far[:-1000]
    assert np.abs(windows / windows.sum(1, keepdims=True) - shares).max() < 0.01
    first_epoch = tokens_so_far[len(mixture) - 1].sum()
    assert first_epoch == pytest.approx(sum(source.tokens for source in sources), rel=0.01)
    for first, end in itertools.pairwise(mixture.source_bounds):
        times_drawn = np.bincount(order, minlength=end)[first:end]
        assert times_drawn.max() - times_drawn.min() <= 1
