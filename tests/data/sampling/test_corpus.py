"""Holding documents out of a corpus, and comparing two corpora."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_clm.data.sampling import overlap
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.store import array_builder
from hf_clm.data.store.arrays import Arrays
from hf_clm.data.store.documents import Tokens
from tests.data.loading import documents_of
from tests.data.sampling.corpora import DOCUMENT_LENGTHS, corpus_of, numbered


@given(lengths=DOCUMENT_LENGTHS, percentage=st.floats(1, 60))
def test_holding_out_loses_nothing(lengths, percentage):
    documents = numbered([length + 8 for length in lengths])
    kept, held_out = map(documents_of, corpus_of(documents).hold_out(percentage))
    assert kept and held_out
    _, held_out_again = corpus_of(documents).hold_out(percentage)
    assert held_out == documents_of(held_out_again)
    if len(documents) > 1:
        assert sorted(kept + held_out) == documents
    else:
        assert kept[0] + held_out[0] == documents[0]


def test_documents_in_both_sets_are_counted():
    evaluation = corpus_of([[1, 2], [3, 4], [5, 6, 7]])
    training = corpus_of([[9, 9], [5, 6, 7], [4, 3], [1, 2]])
    assert evaluation.shared_with(training) == 2


def without_checksums(corpus):
    """As token files are."""
    return dataclasses.replace(corpus, index=dataclasses.replace(corpus.index, checksums=None))


@given(lengths=DOCUMENT_LENGTHS, percentage=st.floats(1, 99), has_checksums=st.booleans(), data=st.data())
def test_the_documents_held_out_are_the_first_of_one_permutation(lengths, percentage, has_checksums, data):
    documents = numbered([*lengths, 3])
    corpus = corpus_of(documents) if has_checksums else without_checksums(corpus_of(documents))
    count = min(max(1, round(len(documents) * percentage / 100)), len(documents) - 1)
    chosen = np.random.RandomState(0).permutation(len(documents))[:count]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(array_builder, "_CHUNK_ITEMS", 4)
        sides = corpus.hold_out(percentage)
    for side, is_held_out in zip(sides, (False, True), strict=True):
        wanted = [document for number, document in enumerate(documents) if (number in chosen) == is_held_out]
        assert documents_of(side) == wanted
        assert (side.digest() == corpus_of(wanted).digest()) == has_checksums
        start = data.draw(st.integers(0, side.tokens - 1))
        end = data.draw(st.integers(start + 1, side.tokens))
        assert side.read(start, end).ids.tolist() == np.concatenate(wanted)[start:end].tolist()
    assert sides[0].digest() != sides[1].digest()


def test_a_shuffle_in_a_file_holds_out_the_same_documents(monkeypatch):
    monkeypatch.setattr(array_builder, "_LARGEST_SCRATCH_IN_HEAP", 0)
    count = 70_000
    corpus = Corpus.of_segments([Tokens(np.arange(count), None)], bounds=np.arange(count + 1))
    corpus.arrays = Arrays(Path("cache"), corpus.digest())
    _, held_out = corpus.hold_out(5)
    wanted = np.sort(np.random.RandomState(0).permutation(count)[:3500])
    assert held_out.read(0, held_out.tokens).ids.tolist() == wanted.tolist()
    assert list(Path("cache").glob("arrays-v1/*/holdout-*/held-out-bounds"))


def test_a_hint_to_fetch_names_the_tokens_that_will_be_read():
    corpus = Corpus.of_segments([Tokens(np.arange(40), None)], bounds=np.sort([*range(0, 41, 4), *range(0, 41, 8)]))
    fetched = []
    corpus.reader.fetch_ahead = lambda starts, ends: fetched.extend(map(np.arange, starts, ends))
    for side in corpus.hold_out(40):
        fetched.clear()
        side.fetch_ahead(np.array([1]), np.array([side.tokens - 1]))
        assert np.concatenate(fetched).tolist() == side.read(1, side.tokens - 1).ids.tolist()


FEW_DISTINCT = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4), min_size=1, max_size=20)


@given(ours=FEW_DISTINCT, theirs=FEW_DISTINCT, unsummed=st.sampled_from(["none", "theirs", "both"]))
def test_every_copy_of_a_shared_document_is_counted(ours, theirs, unsummed):
    our_corpus = without_checksums(corpus_of(ours)) if unsummed == "both" else corpus_of(ours)
    their_corpus = corpus_of(theirs) if unsummed == "none" else without_checksums(corpus_of(theirs))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(array_builder, "_CHUNK_ITEMS", 7)
        patch.setattr(overlap, "_TOKENS_READ_AT_ONCE", 2 if unsummed == "both" else 4)
        assert our_corpus.shared_with(their_corpus) == sum(document in theirs for document in ours)


def test_a_large_corpus_without_checksums_is_said_to_be_unchecked(monkeypatch, capsys):
    monkeypatch.setattr(overlap, "MOST_TOKENS_READ", 3)
    corpus = corpus_of([[1, 2], [3, 4]])
    assert corpus.shared_with(corpus) == 2
    assert corpus.shared_with(without_checksums(corpus)) is None
    assert "not checked: whether evaluation documents also occur" in "".join(capsys.readouterr())
