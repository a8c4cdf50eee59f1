"""A branch goes on with what its trunk has not seen. No token occurs twice in the data, so each can be traced."""

import dataclasses
import itertools
import json
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from hf_clm import ClmTrainingArguments
from hf_clm.config.recipe import Recipe
from hf_clm.data.sampling import branching
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.pooled_source import source_class
from hf_clm.data.sampling.samples import Mixture, Samples
from hf_clm.data.sampling.source_label import SourceLabel
from hf_clm.data.sampling.stream import Stream
from hf_clm.data.sampling.stretches import Stretches
from hf_clm.data.sampling.workload import describe_workload
from tests import support
from tests.data.loading import opened
from tests.data.sampling.corpora import corpus_of

FIRST_IDS = {"a": 0, "b": 10_000, "c": 20_000}
ROWS = Packing(12, packed=False)
PACKINGS = [
    ROWS,
    Packing(4, packed=False),
    Packing(6, packed=False, too_long="truncate"),
    Packing(4, packed=True),
    Packing(8, packed=True),
    Packing(11, packed=True, isolate_documents=True),
    Packing(16, packed=False, whole=True),
]
in_one_folder = hypothesis_settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])


@cache
def documents(name):
    tokens = itertools.count(FIRST_IDS[name] + 1)
    lengths = np.random.RandomState(ord(name)).randint(2, 13, size=70 + ord(name) % 3 * 17)
    return [list(itertools.islice(tokens, length)) for length in lengths]


@cache
def default_recipe():
    return Recipe.of(ClmTrainingArguments(use_cpu=True, max_steps=1000))


class Run:
    """The data of a run. `trunk` comes from another's `checkpoint`, and `window` makes it a stream."""

    def __init__(self, weights, *, trunk=None, batch=4, packing=ROWS, window=None, **recipe):
        self.recipe = dataclasses.replace(default_recipe(), micro_batch=batch, **recipe)
        labels = [
            SourceLabel(name * (len(weights) > 1), path=f"{name}.jsonl", content=f"{name} {bool(window)}")
            for name in weights
        ]
        if window:
            sources = [self._streamed(label, packing) for label in labels]
            self.dataset = Stream(sources, list(weights.values()), window=window, seed=self.recipe.data_seed)
        else:
            sources = [Samples(corpus_of(documents(label.path[0])), packing, label=label) for label in labels]
            self.dataset = sources[0] if len(sources) == 1 else Mixture(sources, list(weights.values()))
        self.workload = describe_workload(self.dataset, None, self.recipe)
        if trunk:
            self.workload = branching.continued(self.workload, self.recipe, trunk)
        self.step = self.workload.first_step
        self.tokens = trunk["tokens"] if trunk else 0
        self.stream = None

    @staticmethod
    def _streamed(label, packing):
        if not Path(label.path).exists():  # Another stream may be reading it.
            support.write_jsonl(label.path, documents(label.path[0]))
        inputs, encoder = opened(label.path, chunk_bytes=1500, vocabulary=30_000)
        return source_class(packing)(inputs, encoder, packing, label=label)

    def train(self, steps):
        """The samples of the next steps."""
        samples = []
        for _ in range(steps):
            if self.workload.order:
                samples += [self.dataset[index] for index in self.workload.order.step(self.step)]
            else:
                self.stream = self.stream or self.dataset.starting_at(self.workload.samples_before(self.step))
                samples += itertools.islice(self.stream, self.recipe.global_batch)
            self.step += 1
        self.tokens += sum(len(sample["input_ids"]) for sample in samples)
        return [tuple(sample["input_ids"].tolist()) for sample in samples]

    def state(self):
        state = {"tokens": self.tokens}
        branching.record(state, self.workload, self.dataset, step=self.step)
        return json.loads(json.dumps(state, sort_keys=True))

    def checkpoint(self):
        return branching.data_of_trunk(self.state(), identity={}, step=self.step)


def of_source(name, samples):
    return [sample for sample in samples if 0 < sample[0] - FIRST_IDS[name] < 10_000]


def tokens_of(samples):
    return [token for sample in samples for token in sample]


def all_samples(name, packing=ROWS):
    samples = Samples(corpus_of(documents(name)), packing)
    return [tuple(samples[index]["input_ids"].tolist()) for index in range(len(samples))]


def assert_read_through_before_repeating(name, samples, packing=ROWS):
    own, whole = of_source(name, samples), all_samples(name, packing)
    for start in range(0, len(own), len(whole)):
        scan = own[start : start + len(whole)]
        assert len(set(scan)) == len(scan) and set(scan) <= set(whole)


MIXTURES = st.sampled_from([{"a": 1}, {"a": 1, "b": 1}, {"b": 5, "a": 1}, {"c": 1, "a": 3, "b": 1}])
ORDERS = st.sampled_from(
    [{}, {"sampling_strategy": "sequential"}, {"shuffles_as_trainer": True}, {"sampling_strategy": "group_by_length"}]
)


@pytest.mark.slow
@in_one_folder
@given(MIXTURES, ORDERS, st.sampled_from(PACKINGS), st.sampled_from([None, 7, 150]), st.integers(1, 70), st.booleans())
def test_an_unchanged_branch_takes_the_steps_that_the_trunk_would(weights, order, packing, window, step, drops):
    settings = {"packing": packing, "window": window, "drops_last_batch": drops, **order}
    trunk = Run(weights, **settings)
    trunk.train(step)
    branch = Run(weights, trunk=trunk.checkpoint(), **settings)
    assert branch.workload.steps == trunk.workload.steps
    assert branch.train(40) == trunk.train(40)
    assert branch.workload.branch_notes == ("goes on with the next unseen sample",)


@pytest.mark.slow
@in_one_folder
@given(
    MIXTURES, st.sampled_from([None, 7, 150]), st.lists(st.tuples(st.integers(1, 9), st.integers(1, 40)), min_size=2)
)
def test_other_batches_only_cut_the_same_samples_into_other_steps(weights, window, batches_and_steps):
    samples, checkpoint = [], None
    for batch, steps in batches_and_steps[:4]:
        run = Run(weights, trunk=checkpoint, batch=batch, window=window, drops_last_batch=False)
        samples += run.train(steps)
        checkpoint = run.checkpoint()
    assert samples == Run(weights, batch=1, window=window).train(len(samples))


def test_another_batch_leaves_over_only_what_does_not_fill_a_step():
    one_by_one = Run({"a": 1}, batch=1)
    first_epoch, second_epoch = one_by_one.train(87), one_by_one.train(87)
    trunk = Run({"a": 1}, batch=4)
    assert trunk.train(5) == first_epoch[:20]
    branch = Run({"a": 1}, trunk=trunk.checkpoint(), batch=10, max_steps=None, epochs=2)
    assert branch.workload.steps == 5 + 6 + 8
    assert branch.train(6) == first_epoch[20:80] and branch.workload.order.epochs_after(11) == 1
    assert branch.train(8) == second_epoch[:80]
    with pytest.raises(IndexError):
        branch.workload.order.step(4)


@given(
    st.lists(st.tuples(MIXTURES, st.integers(1, 9), st.integers(1, 40), st.integers(0, 1)), min_size=2), st.booleans()
)
def test_no_source_starts_again_in_changed_mixtures_or_under_another_seed(runs, as_trainer):
    samples, checkpoint = [], None
    for weights, batch, steps, seed in runs[:5]:
        settings = {"drops_last_batch": False, "data_seed": seed, "shuffles_as_trainer": as_trainer}
        run = Run(weights, trunk=checkpoint, batch=batch, **settings)
        samples += run.train(steps)
        checkpoint = run.checkpoint()
    for name in "abc":
        assert_read_through_before_repeating(name, samples)


def test_a_source_that_stays_keeps_its_order_and_the_new_shares_hold_at_once():
    trunk = Run({"a": 1, "b": 1})
    trunk.train(6)
    branch = Run({"c": 3, "b": 1}, trunk=trunk.checkpoint())
    in_branch = branch.train(15)
    staying = of_source("b", in_branch)
    assert staying == of_source("b", trunk.train(30))[: len(staying)]
    assert len(tokens_of(staying)) / len(tokens_of(in_branch)) == pytest.approx(0.25, abs=0.04)
    assert branch.workload.branch_notes == (
        "c is new, and begins",
        "b goes on with the samples that the trunk has not seen",
    )


@given(MIXTURES, st.integers(1, 18), st.integers(1, 9))
def test_the_samples_that_grouping_by_length_has_put_off_are_not_lost(weights, step, batch):
    grouped = {"sampling_strategy": "group_by_length", "drops_last_batch": False}
    trunk = Run({"a": 1}, **grouped)
    seen = trunk.train(step)
    branch = Run(weights, trunk=trunk.checkpoint(), batch=batch, drops_last_batch=False)
    unseen = set(all_samples("a")) - set(seen)
    assert set(of_source("a", branch.train(600 // batch))[: len(unseen)]) == unseen


@given(st.lists(st.tuples(st.sampled_from(PACKINGS), st.integers(1, 4)), min_size=2, max_size=3))
def test_under_another_block_size_every_unseen_sample_comes_first(packings_and_steps):
    seen, checkpoint = set(), None
    for packing, steps in packings_and_steps:
        run = Run({"a": 1}, trunk=checkpoint, packing=packing, drops_last_batch=False)
        unseen = {sample for sample in all_samples("a", packing) if seen.isdisjoint(sample)}
        twin = Run({"a": 1}, trunk=checkpoint, packing=packing, drops_last_batch=False)
        assert set(twin.train(len(unseen))[: len(unseen)]) == unseen
        seen.update(tokens_of(run.train(steps)))
        checkpoint = run.checkpoint()


@pytest.mark.parametrize("block_size", [4, 16, 40])
def test_under_another_block_size_an_epoch_keeps_its_tokens(block_size):
    trunk = Run({"a": 1}, packing=Packing(8, packed=True))
    seen = tokens_of(trunk.train(8))
    settings = {"batch": 1, "packing": Packing(block_size, packed=True), "max_steps": None, "epochs": 1}
    branch = Run({"a": 1}, trunk=trunk.checkpoint(), **settings)
    rest = branch.train(branch.workload.steps - 8)
    whole = tokens_of(documents("a"))
    assert len(seen) + len(tokens_of(rest)) == pytest.approx(len(whole), abs=block_size / 2)
    shares_seen = [len(set(seen) & set(sample)) / len(sample) for sample in rest]
    assert shares_seen == sorted(shares_seen)
    if block_size == 4:
        assert sorted(seen + tokens_of(rest)) == whole


STREAMED_RUNS = st.lists(st.tuples(MIXTURES, st.integers(1, 3), st.integers(1, 5), st.integers(1, 12)), min_size=2)


@pytest.mark.slow
@in_one_folder
@given(STREAMED_RUNS, st.sampled_from(PACKINGS[:-1]))
def test_streamed_sources_neither_repeat_nor_lose_a_sample_in_changed_mixtures(runs, packing):
    samples, checkpoint = [], None
    for weights, batch, steps, window in runs[:3]:
        run = Run(weights, trunk=checkpoint, batch=batch, window=window, packing=packing)
        samples += run.train(steps)
        checkpoint = run.checkpoint()
    # Without shuffling, this takes all that is left of the first 60 samples before any other.
    last = Run({"a": 1}, trunk=checkpoint, batch=1, window=1, packing=packing)
    in_order = all_samples("a", packing)[:70]
    samples += last.train(70 - len(of_source("a", samples)))
    assert max(Counter(samples).values()) == 1
    assert set(in_order[:55]) <= set(samples)


@pytest.mark.slow
@in_one_folder
@given(st.lists(st.tuples(st.sampled_from(PACKINGS), st.integers(1, 3), st.integers(1, 9)), min_size=2, max_size=3))
def test_a_stream_under_another_block_size_repeats_no_token(runs):
    tokens, checkpoint = [], None
    for packing, steps, window in runs:
        run = Run({"a": 1, "b": 1}, trunk=checkpoint, batch=3, window=window, packing=packing)
        tokens += tokens_of(run.train(steps))
        checkpoint = run.checkpoint()
    assert len(set(tokens)) == len(tokens)


@pytest.mark.slow
@in_one_folder
@given(st.sampled_from(PACKINGS), st.sampled_from(PACKINGS), st.integers(1, 30), st.integers(0, 30), st.integers(1, 40))
def test_a_streamed_branch_resumes_at_any_step(before, after, step, done, window):
    trunk = Run({"a": 1, "b": 1}, window=window, packing=before)
    trunk.train(step)
    branch, resumed = [Run({"b": 1, "c": 2}, trunk=trunk.checkpoint(), window=window, packing=after) for _ in range(2)]
    branch.train(done)
    resumed.dataset.restore((branch if done else trunk).state()["stream"])
    resumed.step = branch.step
    resumed.tokens = branch.tokens
    assert resumed.train(20) == branch.train(20)
    assert resumed.state() == branch.state()


def test_a_checkpoint_does_not_read_a_stream_that_a_users_loader_has_read_elsewhere():
    run = Run({"a": 1}, window=5)
    run.step = 7
    Path("a.jsonl").unlink()
    assert run.state().keys() == {"tokens", "stream"}


def test_a_stream_whose_window_holds_a_source_several_times_first_gives_what_is_unseen():
    trunk = Run({"a": 1}, window=400)
    samples = trunk.train(10)
    branch = Run({"a": 1, "b": 1}, trunk=trunk.checkpoint(), window=400)
    samples += branch.train(5)
    samples += Run({"a": 1, "b": 1}, trunk=branch.checkpoint(), window=400, batch=3).train(80)
    assert len(of_source("a", samples)) > len(all_samples("a"))
    assert_read_through_before_repeating("a", samples)


@pytest.mark.parametrize("window", [None, 10])
def test_a_token_budget_counts_the_trunks_tokens(window):
    trunk = Run({"a": 1}, packing=Packing(4, packed=True), window=window, sampling_strategy="sequential")
    trunk.train(5)
    settings = {"batch": 2, "packing": Packing(16, packed=True), "window": window, "max_steps": None}
    assert Run({"b": 1}, trunk=trunk.checkpoint(), max_tokens=400, **settings).workload.steps == 5 + (400 - 80) // 32


def test_a_changed_mixture_goes_on_for_the_share_of_the_epoch_that_is_left():
    trunk = Run({"a": 1, "b": 1})
    trunk.train(trunk.workload.order.steps_per_epoch * 5 // 4)
    branch = Run({"c": 1}, trunk=trunk.checkpoint(), max_steps=None, epochs=3)
    steps_per_epoch = branch.workload.order.steps_per_epoch
    assert branch.workload.steps - trunk.step == pytest.approx(1.75 * steps_per_epoch, abs=1)


def test_a_source_that_cannot_go_on_is_named():
    trunk = Run({"a": 1, "b": 1})
    trunk.train(3)
    (streamed,) = Run({"a": 1}, trunk=trunk.checkpoint(), window=5).workload.branch_notes
    assert streamed == "a.jsonl begins again, since only one of the two runs streams it"
    checkpoint = trunk.checkpoint()
    checkpoint["record"]["sources"][0]["content"] = "fewer documents"
    (changed,) = Run({"a": 1}, trunk=checkpoint).workload.branch_notes
    assert changed == "a.jsonl begins again, since it has other documents or tokens than in the trunk"


SPANS = st.lists(st.tuples(st.integers(0, 60), st.integers(1, 9)), max_size=8)


@given(SPANS, SPANS, st.integers(0, 70), st.integers(1, 20))
def test_stretches_behave_as_a_set_of_tokens(first, second, start, length):
    stretches, tokens = Stretches(), set()
    for spans in (first, second):
        starts, lengths = np.array(spans, int).reshape(-1, 2).T
        stretches = Stretches.from_text(stretches.joined_with(starts, starts + lengths).to_text())
        tokens.update(token for begin, size in spans for token in range(begin, begin + size))
    wanted = len(tokens & set(range(start, start + length)))
    assert {token for each in zip(stretches.starts, stretches.ends, strict=True) for token in range(*each)} == tokens
    assert stretches.overlaps(np.array([start]), np.array([start + length])) == bool(wanted)
