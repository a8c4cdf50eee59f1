"""too_long under each packing, stored and streamed, against the same done to plain lists."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hf_clm import UserError
from hf_clm.data.collator import labels_in_loss
from hf_clm.data.sampling import corpus as corpus_module
from hf_clm.data.sampling import cutting, pooled_source
from hf_clm.data.sampling import survey as survey_module
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.pooled_source import PooledSource
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.sampling.stream import Stream
from hf_clm.data.sampling.streamed_source import StreamedSource
from hf_clm.data.sampling.survey import added, survey
from hf_clm.data.store.documents import Documents
from tests import support
from tests.data.loading import load, opened
from tests.data.sampling.corpora import numbered

VOCABULARY = 10_000
IN_ONE_FOLDER = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
TOO_LONG = st.sampled_from(["split", "truncate", "drop"])
PACKINGS = st.builds(
    lambda size, how, too_long: Packing(size, packed=how is True, whole=how == "whole", too_long=too_long),
    st.integers(2, 16),
    st.sampled_from([False, True, "whole"]),
    TOO_LONG,
)


@st.composite
def labelled_rows(draw):
    """Each has a prompt, an answer, and perhaps something after it. No token occurs twice."""
    shapes = draw(
        st.lists(st.tuples(st.integers(1, 20), st.integers(1, 15), st.integers(0, 3)), min_size=1, max_size=25)
    )
    rows = []
    for ids, (prompt, answer, after) in zip(numbered(map(sum, shapes)), shapes, strict=True):
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt : prompt + answer] + [-100] * after})
    return rows


def corpus_with_labels(rows):
    batches = []
    for start in range(0, len(rows), 4):
        group = rows[start : start + 4]
        batch = Documents(
            ids=np.concatenate([row["input_ids"] for row in group]),
            lengths=np.array([len(row["input_ids"]) for row in group]),
            continues=np.zeros(len(group), bool),
            labels=np.concatenate([row["labels"] for row in group]),
        )
        batches.append(batch.with_checksums())
    return Corpus.of_batches(batches)


def targets_in(labels):
    return [label for label in labels[1:] if label != -100]


def by_hand(rows, packing):
    """The pieces that stay, as (ids, targets), and the counts."""
    size = packing.block_size
    pieces = []
    cuts = Counter()
    for row in rows:
        ids, labels = row["input_ids"], row["labels"]
        starts = [0]
        if len(ids) > size:
            cuts["rows_cut"] += 1
            starts = {"split": range(0, len(ids), size), "truncate": [0], "drop": []}[packing.too_long]
        own = [(ids[start : start + size], targets_in(labels[start : start + size])) for start in starts]
        cuts["later_pieces"] += len(own[1:])
        cuts["tokens_lost"] += len(ids) - sum(len(piece) for piece, _ in own)
        cuts["targets_lost"] += len(targets_in(labels)) - sum(len(targets) for _, targets in own)
        for piece, targets in own:
            cuts["samples_without_target"] += not targets
            if targets or packing.keeps_tokens_in_place:
                pieces.append((piece, targets))
            else:
                cuts["tokens_without_target"] += len(piece)
    return pieces, dict(+cuts)


def pieces_of(samples):
    pieces = []
    for sample in samples:
        ids, labels = sample["input_ids"].tolist(), labels_in_loss(sample).tolist()
        starts = np.flatnonzero(sample.get("position_ids", np.zeros(1)) == 0).tolist()
        for start, end in itertools.pairwise([*starts, len(ids)]):
            pieces.append((ids[start:end], [label for label in labels[start:end] if label != -100]))
    return pieces


@settings(max_examples=150)
@given(rows=labelled_rows(), size=st.integers(2, 30), whole=st.booleans(), like_trl=st.booleans(), too_long=TOO_LONG)
def test_the_samples_and_their_counts(rows, size, whole, like_trl, too_long):
    packing = Packing(size, packed=False, whole=whole, too_long=too_long, like_trl=like_trl)
    samples = Samples(corpus_with_labels(rows), packing)
    pieces, cuts = by_hand(rows, packing)
    found = pieces_of(samples)
    assert (sorted(found) if whole else found) == pieces
    lengths = samples.lengths_of(np.arange(len(samples)))
    assert lengths.tolist() == [len(sample["input_ids"]) for sample in samples]
    assert (lengths <= size).all()
    figures = survey(samples)
    assert figures.cuts == cuts and not figures.is_estimate
    assert figures.target_share * samples.tokens == pytest.approx(sum(len(targets) for _, targets in pieces))


@given(rows=labelled_rows(), size=st.integers(2, 30), too_long=st.sampled_from(["truncate", "drop"]))
def test_rows_are_fitted_before_they_are_joined(rows, size, too_long):
    packing = Packing(size, packed=True, too_long=too_long)
    samples = Samples(corpus_with_labels(rows), packing)
    pieces, _ = by_hand(rows, packing)
    joined = [token for piece, _ in pieces for token in piece]
    assert [sample["input_ids"].tolist() for sample in samples] == [
        joined[start : start + size] for start in range(0, len(joined), size)
    ]
    targets = sum(int((labels_in_loss(sample) != -100).sum()) for sample in samples)
    assert survey(samples).target_share * samples.tokens == pytest.approx(targets)


def test_no_row_is_predicted_from_the_one_before_whatever_the_collator():
    rows = [{"input_ids": ids, "labels": ids} for ids in ([1, 2], [3, 4, 5, 6, 7, 8, 9], [10, 11], [12, 13])]
    whole = Samples(corpus_with_labels(rows), Packing(5, packed=False, whole=True, too_long="truncate"))
    assert whole[0]["labels"].tolist() == [-100, 2, -100, 11]
    # Joined rows do predict each other, but not from where one was cut off.
    joined = Samples(corpus_with_labels(rows), Packing(5, packed=True, too_long="truncate"))
    assert [sample["labels"].tolist() for sample in joined] == [[-100, 2, 3, 4, 5], [-100, 7, -100, 11, 12], [-100]]


@given(rows=labelled_rows(), seed=st.integers(0, 100))
def test_labels_are_counted_across_reads_and_segments(rows, seed):
    corpus = corpus_with_labels(rows)
    labels = np.concatenate([row["labels"] for row in rows])
    draw = np.random.RandomState(seed)
    starts, ends = draw.permutation(np.sort(draw.randint(0, corpus.tokens + 1, 20)).reshape(-1, 2)).T
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus_module, "_TOKENS_READ_AT_ONCE", 64)
        patch.setattr(corpus_module, "_WIDEST_GAP_READ", 10)
        counts = corpus.count_labels(starts, ends)
    assert counts.tolist() == [(labels[start:end] != -100).sum() for start, end in zip(starts, ends, strict=True)]


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_large_corpus_is_estimated_from_a_part(has_labels, monkeypatch):
    lengths = np.random.RandomState(0).randint(10, 100, 50_000)
    places = np.concatenate([np.arange(length) for length in lengths])
    ids = np.ones(len(places), np.uint16)
    labels = np.where(places < np.repeat(lengths, lengths) * 0.8, -100, 1) if has_labels else None
    documents = Documents(ids, lengths, np.zeros(len(lengths), bool), labels, np.zeros(len(lengths), np.uint32))
    samples = Samples(Corpus.of_batches([documents]), Packing(48, packed=False))
    exact = survey(samples)

    monkeypatch.setattr(survey_module, "_MOST_TOKENS_READ", 1000)
    monkeypatch.setattr(corpus_module, "_WIDEST_GAP_READ", 10)
    lengths_read = []
    read = Corpus.read
    monkeypatch.setattr(Corpus, "read", lambda *call: lengths_read.append(call[2] - call[1]) or read(*call))
    estimate = survey(samples)
    assert estimate.is_estimate and estimate.target_share == pytest.approx(exact.target_share, rel=0.1)
    assert sum(lengths_read) <= (len(ids) / 50 if has_labels else 0)
    if has_labels:
        assert estimate.cuts == pytest.approx(exact.cuts, rel=0.2)


@given(rows=labelled_rows(), whole=st.booleans())
def test_a_huge_corpus_is_not_searched_for_rows_without_a_target(rows, whole):
    packing = Packing(12, packed=False, whole=whole, too_long="truncate")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cutting, "_LARGEST_CORPUS_SEARCHED", 0)
        patch.setattr(Corpus, "read", None)
        samples = Samples(corpus_with_labels(rows), packing)
    pieces, cuts = by_hand(rows, packing)
    assert len(pieces_of(samples)) == len(rows)
    assert sorted(piece for piece in pieces_of(samples) if piece[1]) == pieces
    assert survey(samples).cuts == support.without(cuts, "tokens_without_target")


def stream_of(path, packing, seed, window=7, chunk_bytes=200, limit=None, **reading):
    inputs, encoder = opened(path, chunk_bytes=chunk_bytes, vocabulary=VOCABULARY, **reading)
    source_class = StreamedSource if packing.keeps_tokens_in_place else PooledSource
    return Stream([source_class(inputs, encoder, packing, limit)], weights=[1], window=window, seed=seed)


def first_scan(stream):
    """Its samples, and the position after them."""
    scan = list(itertools.takewhile(lambda each: each[1]["round"] == 0, stream.sources[0].samples(None)))
    after = next(each for each in stream.sources[0].samples(None) if each[1]["round"] == 1)
    return [sample for sample, _ in scan], after[1]


def take(samples, count):
    return [{name: array.tolist() for name, array in sample.items()} for sample in itertools.islice(samples, count)]


@pytest.fixture
def _small_pools(monkeypatch):
    monkeypatch.setattr(pooled_source, "_BLOCKS_IN_POOL", 2)
    monkeypatch.setattr(pooled_source, "_TOKENS_IN_UNPACKED_POOL", 12)


@pytest.mark.usefixtures("_small_pools")
@IN_ONE_FOLDER
@given(rows=labelled_rows(), size=st.integers(2, 16), whole=st.booleans(), too_long=TOO_LONG)
def test_a_stream_has_the_same_pieces_and_counts(rows, size, whole, too_long):
    packing = Packing(size, packed=False, whole=whole, too_long=too_long)
    stream = stream_of(support.write_jsonl("a.jsonl", rows), packing, seed=None)
    pieces, cuts = by_hand(rows, packing)
    if not pieces:
        with pytest.raises(UserError, match="block_size"):
            first_scan(stream)
        return
    samples, position = first_scan(stream)
    assert sorted(pieces_of(samples)) == pieces
    assert position["cuts"] == cuts and position["read"]["documents"] == len(rows)


@pytest.mark.slow
@pytest.mark.usefixtures("_small_pools")
@IN_ONE_FOLDER
@given(rows=labelled_rows(), packing=PACKINGS, done=st.integers(0, 20), limit=st.sampled_from([None, None, 9]))
def test_a_stream_resumes_anywhere_with_its_counts(rows, packing, done, limit):
    support.write_jsonl("data/a.jsonl", [*rows[:3], *[{"input_ids": [1, 2], "labels": [1, 2]}] * 8])
    support.write_jsonl("data/b.jsonl", rows[3:])
    uninterrupted = stream_of("data", packing, seed=3, limit=limit)
    samples = iter(uninterrupted)
    take(samples, done)
    resumed = stream_of("data", packing, seed=3, limit=limit)
    resumed.restore(json.loads(json.dumps(uninterrupted.position(done))))
    assert take(resumed.starting_at(done), 10) == take(samples, 10)
    assert resumed.cuts() == uninterrupted.cuts() and resumed.tallies() == uninterrupted.tallies()


@pytest.mark.usefixtures("_small_pools")
@pytest.mark.parametrize(
    ("whole", "too_long"), [(False, "split"), (False, "truncate"), (False, "drop"), (True, "split")]
)
def test_a_streamed_text_in_many_fragments_is_one_row(whole, too_long, tmp_path):
    (tmp_path / "texts").mkdir()
    for name, text in (("a", "the cat"), ("b", " ".join(support.texts(40))), ("c", "a dog")):
        (tmp_path / "texts" / f"{name}.txt").write_text(text)
    packing = Packing(16, packed=False, whole=whole, too_long=too_long)
    inputs, encoder = opened("texts", chunk_bytes=200)
    assert len(list(inputs[1].chunks(encoder.reading, None))) > 5
    stored = Samples(load("texts", chunk_bytes=200)[0], packing)
    samples, position = first_scan(stream_of("texts", packing, seed=None))
    assert sorted(pieces_of(samples)) == sorted(pieces_of(stored))
    assert position["cuts"] == added(survey(stored).cuts, {}) and position["cuts"]["rows_cut"] == 1
