"""Holding documents out of a corpus, and comparing two corpora."""

from hypothesis import given
from hypothesis import strategies as st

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
