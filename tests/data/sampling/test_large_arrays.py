"""What follows from many documents is built once, in a bounded heap, and mapped."""

import errno
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_clm
from hf_clm.data import ledger
from hf_clm.data.sampling import branching, epochs, long_arrays
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.samples import Mixture, Samples
from hf_clm.data.sampling.survey import survey
from hf_clm.data.sampling.windows import Windows
from hf_clm.data.sampling.workload import describe_workload
from hf_clm.data.store import arrays
from hf_clm.data.store.documents import Tokens
from hf_clm.errors import RunError
from tests import support
from tests.data.sampling.corpora import DOCUMENT_LENGTHS, corpus_of, map_everything, numbered, with_cache
from tests.data.sampling.test_branching import default_recipe
from tests.data.sampling.test_computed_order import checkpoint

PACKINGS = [
    Packing(8, packed=False),
    Packing(8, packed=False, whole=True),
    Packing(8, packed=True, too_long="truncate"),
    Packing(8, packed=True, isolate_documents=True),
]


def without_tokens(documents):
    lengths = np.random.RandomState(documents).randint(2, 12, documents)
    return Corpus.of_segments([], np.cumsum([0, *lengths]))


def start_and_save(corpora, packing, trunk=None):
    """All that a run does with its samples, up to a step of its second epoch and a checkpoint."""
    sources = [Samples(with_cache(corpus), packing) for corpus in corpora]
    for source in sources:
        survey(source)
    workload = describe_workload(Mixture(sources, [1, 2]), None, default_recipe())
    if trunk:
        workload = branching.continued(workload, default_recipe(), trunk)
    ledger.add_epochs(ledger.combine(train=[], evaluation=[]), workload.order, total_steps=workload.first_step + 1)
    step = workload.first_step + workload.order.steps_per_epoch * 5 // 4
    return workload.order.step(step).tolist(), checkpoint(workload, step + 1)


@pytest.mark.slow
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_first_start_holds_no_array_of_them_and_a_second_builds_nothing(packing, monkeypatch):
    map_everything(monkeypatch, chunk=1000)
    monkeypatch.setattr(long_arrays, "_MOST_ITEMS_STOOD_FOR", 4000)
    monkeypatch.setattr("hf_clm.data.sampling.order._SAMPLES_LOOKED_UP_AT_ONCE", 100)
    documents = 200_000
    corpora = [without_tokens(documents), without_tokens(documents // 10)]
    default_recipe()

    def trunk_and_branch():
        trunk = start_and_save(corpora, packing)
        return trunk, start_and_save(corpora, Packing(5, packed=True), trunk[1])

    tracemalloc.start()
    try:
        first = trunk_and_branch()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * documents  # One of the narrowest arrays would take that.
    monkeypatch.setattr(arrays, "_build_in_folder", None)
    assert trunk_and_branch() == first


def test_only_the_latest_orders_stay_in_the_cache(monkeypatch):
    map_everything(monkeypatch)
    samples = Samples(with_cache(without_tokens(20_000)), PACKINGS[0])
    orders = [StepOrder(samples, global_batch=5, seed=seed) for seed in range(7)]
    first_steps = [order.step(0).tolist() for order in orders]
    assert len(list(Path("cache").glob("*/*/order-*/"))) == epochs._ORDERS_KEPT
    assert orders[0].between(0, 0, 5).tolist() == first_steps[0]  # It is gone from there, and still mapped.
    pickle.loads(pickle.dumps(samples))  # As a spawned worker gets it.


def test_a_worker_gets_no_order_that_another_run_may_have_removed(monkeypatch):
    map_everything(monkeypatch)
    corpus = without_tokens(50)
    samples = Samples(with_cache(corpus), PACKINGS[0])
    StepOrder(samples, global_batch=5, seed=0).step(0)
    for seed in range(1, 7):
        StepOrder(Samples(with_cache(without_tokens(50)), PACKINGS[0]), global_batch=5, seed=seed).step(0)
    assert len(pickle.loads(pickle.dumps(samples))) == len(samples)


def test_a_full_cache_does_not_end_a_run_between_epochs(monkeypatch, capsys):
    map_everything(monkeypatch)
    corpus = without_tokens(50)
    expected = StepOrder(Samples(corpus, PACKINGS[0]), global_batch=5, seed=0).step(10).tolist()
    order = StepOrder(Samples(with_cache(corpus), PACKINGS[0]), global_batch=5, seed=0)

    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "")

    monkeypatch.setattr(arrays, "_build_in_folder", fill_the_disk)
    assert order.step(10).tolist() == expected
    assert "No space left on device" in capsys.readouterr().out


def test_users_can_read_the_lengths_of_all_samples():
    samples = Samples(corpus_of(numbered([3, 10, 4])), PACKINGS[0])
    assert samples.lengths.tolist() == [3, 8, 2, 4]
    assert Mixture([samples, samples.first(2)]).lengths.tolist() == [3, 8, 2, 4, 3, 8]


def test_an_order_that_is_damaged_under_a_run_is_not_trained_on(monkeypatch):
    map_everything(monkeypatch)
    monkeypatch.setattr(arrays, "_PAUSE_SECONDS_PER_FILE", 0)
    order = StepOrder(Samples(with_cache(without_tokens(20_000)), PACKINGS[0]), global_batch=5, seed=0)
    order.between(0, 0, 5)
    (file,) = Path("cache").glob("*/*/order-*/order")
    with file.open("r+b") as opened:
        opened.write(b"\xff" * 4)
        opened.seek(0, 2)
        opened.write(b"\0")  # The file's time may be too coarse to show the change.
    with pytest.raises(RunError, match="is damaged"):
        order.between(0, 0, 5)


@pytest.mark.parametrize("packing", PACKINGS)
def test_fetching_ahead_names_the_tokens_that_are_then_read(packing):
    fetched = []
    sources = [Samples(corpus_of(numbered([3, 11, 5, 20, 2, 7])), packing) for _ in range(2)]
    for number, source in enumerate(sources):
        source.corpus.reader.verified = False
        source.corpus.reader.fetch_ahead = lambda starts, ends, number=number: fetched.extend(
            (number, place + 1) for start, end in zip(starts, ends, strict=True) for place in range(start, end)
        )
    mixture = Mixture(sources)
    indices = [len(sources[0]) + 2, 1, 3]
    mixture.fetch_ahead(indices)
    read = [(sample.source, token) for sample in mixture.__getitems__(indices) for token in sample["input_ids"]]
    assert sorted(fetched) == sorted(read)


def test_the_survey_fetches_ahead_what_it_reads():
    ids = np.arange(100)
    corpus = Corpus.of_segments([Tokens(ids, labels=ids)], np.array([0, 30, 100]))
    fetched = set()
    corpus.reader.fetch_ahead = lambda starts, ends: fetched.update(*map(range, starts, ends))
    survey(Samples(corpus, Packing(50, packed=False)))
    assert fetched == set(range(100)) - {0, 30}  # A row's first token is no target.


@pytest.mark.parametrize("packing", [*PACKINGS, Packing(30, packed=False), Packing(8, packed=False, too_long="drop")])
def test_empty_documents_change_no_sample(packing):
    def shown(lengths):
        samples = Samples(Corpus.of_segments([Tokens(np.arange(25), None)], np.cumsum([0, *lengths])), packing)
        return [{key: ids.tolist() for key, ids in sample.items()} for sample in samples], survey(samples)

    assert shown([0, 3, 0, 0, 5, 13, 0, 4, 0]) == shown([3, 5, 13, 4])


@given(DOCUMENT_LENGTHS, st.integers(2, 9), st.integers(0, 7), st.booleans())
def test_windows_score_each_token_once_with_all_the_context_that_fits(lengths, block_size, overlap, across):
    documents = numbered(lengths)
    stride = max(1, block_size - overlap)
    windows = list(Windows(corpus_of(documents), block_size, stride, across_documents=across))
    expected = []
    for document in [sum(documents, [])] if across else documents:  # noqa: RUF017
        start = 0
        while not start or start - stride + block_size < len(document):
            expected.append(document[start : start + block_size])
            start += stride
    assert [window["input_ids"].tolist() for window in windows] == expected
    scored = [label for window in windows for label in window["labels"].tolist() if label != -100]
    assert scored == list(range(1, sum(lengths) + 1))


MAPPING_EVERYTHING = """
from hf_clm.data.sampling import epochs
from hf_clm.data.store import arrays
arrays._MOST_ITEMS_IN_HEAP = epochs._LARGEST_ORDER_IN_HEAP = 0
build = arrays._build_in_folder

def noted(folder, *more):
    with open("built.txt", "a") as file:
        print(folder, file=file)
    return build(folder, *more)

arrays._build_in_folder = noted
hf_clm.train(settings)
"""


@pytest.mark.slow
def test_two_ranks_build_each_array_once_and_train_as_one_process_without_any(base):
    for seed, name in enumerate("ab"):
        support.write_jsonl(f"{name}.jsonl", support.id_rows(16, seed=seed))
    settings = {
        "model_name_or_path": base, "use_cpu": True, "cache_dir": "cache", "fast": False, "export_epochs": False,
        "train_file": [{"path": "a.jsonl", "weight": 2}, {"path": "b.jsonl", "weight": 1}], "packing": "whole",
        "block_size": 24, "per_device_train_batch_size": 2, "global_batch_size": 4, "num_train_epochs": 2,
    }  # fmt: skip
    hf_clm.train(settings, output_dir="one")
    support.forked({**settings, "output_dir": "two"}, processes=2, target=support.script(MAPPING_EVERYTHING))
    built = Path("built.txt").read_text().splitlines()
    assert len(set(built)) == len(built) and sum("/order-" in folder for folder in built) == 2
    assert support.distance("one", "two") < 1e-5
