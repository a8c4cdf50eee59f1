"""Properties of samples, steps and streams."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hf_clm import ClmCollator
from hf_clm.data import ledger
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.loader import StepLoader
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.samples import Mixture, Samples
from hf_clm.data.sampling.stream import Stream, StreamedSource
from hf_clm.data.store.documents import Documents
from hf_clm.data.store.encoder import Encoder
from tests import support
from tests.data.loading import documents_of, load, opened

LENGTHS = st.lists(st.integers(2, 30), min_size=1, max_size=30)
SMALL = st.integers(1, 3)
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def numbered(lengths, first=1):
    """Documents in which no token occurs twice."""
    tokens = itertools.count(first)
    return [list(itertools.islice(tokens, length)) for length in lengths]


def corpus_of(documents):
    groups = [documents[at : at + 4] for at in range(0, len(documents), 4)]
    return Corpus.of(
        [
            Documents(np.concatenate(g), np.array([*map(len, g)]), np.zeros(len(g), bool)).with_checksums()
            for g in groups
        ]
    )


@given(LENGTHS, st.integers(2, 20), st.booleans())
def test_blocks_put_back_together_give_the_documents(lengths, block, packed):
    documents = numbered(lengths)
    samples = list(Samples(corpus_of(documents), block, packed, isolate=True))
    assert [token for row in samples for token in row["input_ids"]] == [
        token for document in documents for token in document
    ]
    assert max(len(row["input_ids"]) for row in samples) <= block
    firsts = {document[0] for document in documents}
    if packed:
        assert all(len(row["input_ids"]) == block for row in samples[:-1])
        assert all(
            (p == 0) == (n == 0 or t in firsts)
            for row in samples
            for n, (t, p) in enumerate(zip(*row.values(), strict=True))
        )
    else:
        assert not firsts & {token for row in samples for token in row["input_ids"][1:]}


def steps_of(dataset, order, size, passes, ranks, epoch=0, **more):
    """Each step's samples, by their first tokens."""
    loaders = [
        StepLoader(dataset, order, list, size, passes, rank, ranks, epoch=epoch, **more) for rank in range(ranks)
    ]
    batches = [list(loader) for loader in loaders]
    assert {len(own) for own in batches} == {len(loaders[0]) - more.get("done", 0) * passes}
    return [
        sorted(
            first for own in batches for rows in own[at : at + passes] for row in rows if (first := row["input_ids"][0])
        )
        for at in range(0, len(batches[0]), passes)
    ]


@given(
    LENGTHS,
    st.booleans(),
    SMALL,
    SMALL,
    SMALL,
    st.booleans(),
    st.sampled_from(["random", "sequential", "group_by_length"]),
)
def test_steps_are_the_same_for_any_split_and_the_rest_is_in_the_ledger(
    lengths, packed, size, passes, ranks, drop, strategy
):
    samples, batch = Samples(corpus_of(numbered(lengths * 9)), 5, packed), size * passes * ranks
    order = StepOrder(samples, batch, 7, strategy, drop)
    if not order.steps_per_epoch:
        return
    account = {"train": {}}
    ledger.add_epochs(account, order, 2 * order.steps_per_epoch)
    for epoch in (0, 1):
        steps = steps_of(samples, order, size, passes, ranks, epoch, by_length=True)
        assert steps == steps_of(samples, order, batch, 1, 1, epoch)
        assert steps[1:] == steps_of(samples, order, size, passes, ranks, epoch, done=1) if len(steps) > 1 else steps
        seen = Counter(first for step in steps for first in step)
        left = [len(row["input_ids"]) for row in samples if row["input_ids"][0] not in seen]
        assert max(seen.values()) == 1
        assert (len(left), sum(left)) == (
            account["train"]["left_over_samples_per_epoch"],
            account["train"]["left_over_tokens_by_epoch"][epoch],
        )


def test_each_epoch_and_seed_has_its_own_order():
    orders = [tuple(StepOrder(range(50), 5, seed).epoch(epoch)) for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(orders)) == 4


@pytest.mark.parametrize("packed", [True, False])
def test_a_mixture_holds_its_shares_over_any_1000_blocks(packed):
    sizes, weights = (3000, 100, 900), np.array([0.2, 0.5, 0.3])
    parts = [
        Samples(corpus_of([[n] * (3 + (k + n) % (5 + 9 * n)) for k in range(size)]), 8, packed)
        for n, size in enumerate(sizes)
    ]
    mixture = Mixture(parts, 10 * weights)
    order = np.concatenate([mixture.epoch_order(0, epoch) for epoch in (0, 1)])
    tokens = np.array([np.bincount(mixture[index]["input_ids"], minlength=3) for index in order]).cumsum(0)
    windows = tokens[1000:] - tokens[:-1000]
    assert np.abs(windows / windows.sum(1, keepdims=True) - weights).max() < 0.01
    assert tokens[len(mixture) - 1].sum() == pytest.approx(sum(part.tokens for part in parts), rel=0.01)
    for first, end in itertools.pairwise(mixture.firsts):
        assert np.ptp(np.bincount(order, minlength=end)[first:end]) <= 1


@given(LENGTHS, st.floats(1, 60))
def test_holding_out_loses_nothing(lengths, percentage):
    documents = numbered([length + 8 for length in lengths])
    kept, held = map(documents_of, corpus_of(documents).hold_out(percentage))
    assert kept and held and held == documents_of(corpus_of(documents).hold_out(percentage)[1])
    assert sorted(kept + held) == documents if len(documents) > 1 else kept[0] + held[0] == documents[0]


def test_documents_in_both_sets_are_counted():
    assert corpus_of([[1, 2], [3, 4], [5, 6, 7]]).shared_with(corpus_of([[9, 9], [5, 6, 7], [4, 3], [1, 2]])) == 2


def stream(path, block, packed, window, seed, chunk=60):
    inputs, encoder = opened(path, chunk_bytes=chunk, vocabulary=10_000)
    return Stream([StreamedSource(inputs, encoder, block, packed, isolate=True)], [1], window, seed)


def plain(samples, count):
    return [
        (row["input_ids"].tolist(), row.get("position_ids", np.array([])).tolist())
        for row in itertools.islice(samples, count)
    ]


@in_one_folder
@given(LENGTHS, st.integers(2, 20), st.booleans(), st.integers(1, 9), st.integers(0, 60))
def test_a_stream_gives_the_stores_samples_and_resumes_anywhere(lengths, block, packed, window, done):
    documents = numbered(lengths)
    for name, part in (("a", documents[:3]), ("b", documents[3:])):
        support.write_jsonl(f"data/{name}.jsonl", part)
    stored = Samples(load("data", vocabulary=10_000)[0], block, packed, isolate=True)
    whole = len(stored) - packed
    assert plain(stream("data", block, packed, window, None), whole) == plain(stored, whole)

    first, second = (stream("data", block, packed, window, 3) for _ in range(2))
    samples = iter(first)
    plain(samples, done)
    second.restore(json.loads(json.dumps(first.position(done))))
    assert plain(second.starting_at(done), 30) == plain(samples, 30)


def test_a_resumed_stream_does_not_read_from_the_start(monkeypatch):
    rows = support.write_jsonl("a.jsonl", numbered([4] * 2000))
    first, second = (stream(rows, 4, False, 10, 0, chunk=500) for _ in range(2))
    plain(first, 1500)
    second.restore(first.position(1500))
    lowest, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *a: (result := encode(*a), lowest.append(result[0].ids.min()))[0])
    plain(second.starting_at(1500), 5)
    assert min(lowest) > 4 * 1450


def test_the_collator_masks_by_length_and_never_by_id():
    even = ClmCollator(2)([{"input_ids": [5, 2]}, {"input_ids": [2, 2]}])
    assert even.keys() == {"input_ids", "labels"} and even["labels"].tolist() == [[5, 2], [2, 2]]
    ragged = ClmCollator(2)([{"input_ids": [5, 6, 2]}, {"input_ids": [0, 7, 2], "attention_mask": [0, 1, 1]}])
    assert {name: value[1].tolist() for name, value in ragged.items()} == {
        "input_ids": [7, 2, 2],
        "labels": [7, 2, -100],
        "attention_mask": [1, 1, 0],
    }
