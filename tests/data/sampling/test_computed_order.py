"""The order of more than 10 million samples. Most of these tests lower that limit."""

import dataclasses
import hashlib
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import hf_clm
from hf_clm.data.sampling import branching, epochs
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.samples import Mixture, Samples
from hf_clm.data.sampling.source_label import SourceLabel
from hf_clm.data.sampling.survey import survey
from hf_clm.data.sampling.workload import describe_workload
from hf_clm.data.store.in_memory import TokensInMemory
from tests import support
from tests.data.sampling.corpora import compute_orders_above
from tests.data.sampling.test_branching import (
    MIXTURES,
    PACKINGS,
    Run,
    all_samples,
    assert_read_through_before_repeating,
    default_recipe,
    of_source,
    tokens_of,
)
from tests.release import observe

few_examples = hypothesis_settings(max_examples=20)


@pytest.fixture(scope="class")
def all_orders_computed():
    with pytest.MonkeyPatch.context() as patch:
        compute_orders_above(patch, 0)
        patch.setattr(epochs, "_LEAST_SAMPLES_IN_ROUND", 40)
        patch.setattr(epochs, "_SAMPLES_IN_ROUND_FOR_EACH_SOURCE", 1)
        yield


class OnlyCounted:
    """A document index that has no bounds to look at."""

    def __init__(self, tokens):
        self.tokens, self.documents, self.digest = tokens, tokens // 1000, f"{tokens:x}"


def blocks_of(tokens, block_size=1024):
    corpus = Corpus(TokensInMemory([]), OnlyCounted(tokens))
    return Samples(corpus, Packing(block_size, packed=True), label=SourceLabel(f"{tokens}", content=f"{tokens}"))


def ragged(documents, longest):
    lengths = np.random.RandomState(longest).randint(2, longest, documents)
    return Samples(Corpus.of_segments([], np.cumsum([0, *lengths])), Packing(longest, packed=False))


def digest(samples):
    return hashlib.sha256(json.dumps(samples.tolist()).encode()).hexdigest()[:12]


def checkpoint(workload, step):
    state = {"tokens": 0}
    branching.record(state, workload, workload.dataset, step=step)
    return branching.data_of_trunk(json.loads(json.dumps(state)), identity={}, step=step)


def test_which_orders_are_computed():
    def is_computed(dataset, **settings):
        return StepOrder(dataset, global_batch=8, seed=0, **settings).is_computed

    assert not is_computed(range(10_000_000)) and is_computed(range(10_000_001))
    assert not is_computed(range(10_000_001), keeps_former_order=True)
    assert not is_computed(range(10_000_001), shuffles_as_trainer=True)
    short_blocks, long_blocks = blocks_of(22_000_000, block_size=2), blocks_of(22_000_000, block_size=1000)
    assert is_computed(Mixture([short_blocks, long_blocks]), shuffles_as_trainer=True)
    assert not is_computed(Mixture([short_blocks, long_blocks], [1, 9]))  # An epoch has fewer.
    assert not is_computed(Mixture([blocks_of(2000, block_size=2), long_blocks], [99, 1]))  # The sources have fewer.


def test_it_never_changes_since_stored_runs_go_on_with_it():
    web = blocks_of(10**12)
    mixture = Mixture([web, ragged(5000, 900), blocks_of(10**9)], [90, 1, 9])
    many = Mixture([blocks_of(10**9 + number) for number in range(200)])
    found = []
    for dataset, strategy in [(web, "random"), (mixture, "random"), (mixture, "group_by_length"), (many, "random")]:
        order = StepOrder(dataset, global_batch=512, seed=42, strategy=strategy)
        found.append(digest(np.concatenate([order.step(step) for step in (0, 77, 5 * order.steps_per_epoch - 1)])))
    assert found == ["863cd53528f8", "aca0c0926b6f", "2d4ed41ce835", "044e816724f3"]


def test_a_trillion_tokens_take_no_array_from_the_start_to_a_branch_of_a_branch():
    web, code = blocks_of(10**12), blocks_of(10**11)
    assert survey(web).target_share == pytest.approx(1023 / 1024)
    trunk = describe_workload(web, None, default_recipe())
    step = trunk.order.steps_per_epoch * 3 // 2
    assert trunk.order.left_over_tokens(0) == 1024 * (len(web) % default_recipe().global_batch)

    def branch_of(dataset, earlier, at, **changes):
        recipe = dataclasses.replace(default_recipe(), **changes)
        return branching.continued(describe_workload(dataset, None, recipe), recipe, checkpoint(earlier, at))

    branch = branch_of(Mixture([web, code], [1, 1]), trunk, at=step)
    in_branch = np.concatenate([branch.order.step(step + number) for number in range(20)])
    in_trunk = np.concatenate([trunk.order.step(step + number) for number in range(20)])
    assert in_branch[in_branch < len(web)].tolist() == in_trunk[: len(in_trunk) // 2].tolist()
    reseeded = branch_of(web, branch, at=step + 10**7, data_seed=1)
    assert digest(reseeded.order.step(step + 10**7 + 5)) == "1caf99a98a23"


def test_a_mixture_holds_its_shares_in_any_stretch_and_reads_each_source_through(monkeypatch):
    compute_orders_above(monkeypatch, 0)
    shares = np.array([0.2, 0.5, 0.3])
    mixture = Mixture([ragged(60_000, 9), ragged(700, 300), blocks_of(500_000, block_size=64)], shares)
    order = StepOrder(mixture, global_batch=1, seed=0)
    assert len(mixture) > 2 * epochs._LEAST_SAMPLES_IN_ROUND
    samples = np.concatenate([order.between(epoch, 0, len(mixture)) for epoch in range(3)])

    sources = mixture.source_numbers(samples)
    tokens_so_far = (np.eye(3)[sources] * mixture.lengths_of(samples)[:, None]).cumsum(0)
    stretches = tokens_so_far[3000:] - tokens_so_far[:-3000]
    assert np.abs(stretches / stretches.sum(1, keepdims=True) - shares).max() < 0.02
    for number, source in enumerate(mixture.sources):
        its_samples = samples[sources == number]
        assert len(its_samples) == 3 * mixture.draws[number] > len(source)
        for start in range(0, len(its_samples), len(source)):
            scan = its_samples[start : start + len(source)]
            assert len(np.unique(scan)) == len(scan)


def test_trainers_shuffle_is_torchs():
    order = StepOrder(range(1000), global_batch=10, seed=5, shuffles_as_trainer=True)
    expected = torch.randperm(1000, generator=torch.Generator().manual_seed(5 + 2))
    assert order.between(2, 0, 1000).tolist() == expected.tolist()


@pytest.mark.usefixtures("all_orders_computed")
class TestBranches:
    @few_examples
    @given(MIXTURES, st.sampled_from(["random", "group_by_length"]), st.integers(1, 70), st.integers(1, 5))
    def test_an_unchanged_one_takes_the_steps_that_the_trunk_would(self, weights, strategy, step, batch):
        trunk = Run(weights, sampling_strategy=strategy, batch=batch)
        trunk.train(step)
        branch = Run(weights, trunk=trunk.checkpoint(), sampling_strategy=strategy, batch=batch)
        assert branch.workload.order.is_computed and branch.train(40) == trunk.train(40)

    @few_examples
    @given(st.lists(st.tuples(MIXTURES, st.integers(1, 9), st.integers(1, 40), st.integers(0, 2)), min_size=2))
    def test_no_source_starts_again_in_changed_mixtures_or_under_another_seed(self, runs):
        samples, trunk = [], None
        for weights, batch, steps, seed in runs[:5]:
            strategy = "random" if seed else "sequential"
            settings = {"drops_last_batch": False, "data_seed": seed, "sampling_strategy": strategy}
            run = Run(weights, trunk=trunk, batch=batch, **settings)
            samples += run.train(steps)
            trunk = run.checkpoint()
        for name in "abc":
            assert_read_through_before_repeating(name, samples)

    @few_examples
    @given(MIXTURES, st.integers(1, 80), st.integers(0, 1))
    def test_the_samples_that_grouping_by_length_has_put_off_are_not_lost(self, weights, step, seed):
        trunk = Run({"a": 1}, batch=1, sampling_strategy="group_by_length")
        unseen = set(all_samples("a")) - set(trunk.train(step))
        branch = Run(weights, trunk=trunk.checkpoint(), drops_last_batch=False, data_seed=seed)
        assert set(of_source("a", branch.train(150))[: len(unseen)]) == unseen

    @few_examples
    @given(st.lists(st.tuples(st.sampled_from(PACKINGS), st.integers(1, 4)), min_size=2, max_size=3))
    def test_under_another_block_size_every_unseen_sample_comes_first(self, packings_and_steps):
        seen, trunk = set(), None
        for packing, steps in packings_and_steps:
            run, twin = [Run({"a": 1}, trunk=trunk, packing=packing, drops_last_batch=False) for _ in range(2)]
            unseen = {sample for sample in all_samples("a", packing) if seen.isdisjoint(sample)}
            assert set(twin.train(len(unseen))[: len(unseen)]) == unseen
            seen.update(tokens_of(run.train(steps)))
            trunk = run.checkpoint()


def test_a_source_goes_on_while_its_branches_cross_the_limit_both_ways(monkeypatch):
    compute_orders_above(monkeypatch, 100)
    samples, trunk, kinds = [], None, []
    for weights in ({"a": 1}, {"a": 3, "b": 1}, {"a": 1}, {"a": 1, "c": 1}):
        run = Run(weights, trunk=trunk, drops_last_batch=False)
        samples += run.train(9)
        kinds.append(run.workload.order.is_computed)
        trunk = run.checkpoint()
    assert kinds == [False, True, False, True] and len(of_source("a", samples)) > len(all_samples("a"))
    assert_read_through_before_repeating("a", samples)


@pytest.mark.slow
def test_a_run_resumes_on_its_order_and_inspect_shows_it(base, monkeypatch):
    compute_orders_above(monkeypatch, 10)
    for seed, name in enumerate("ab"):
        support.write_jsonl(f"{name}.jsonl", support.id_rows(40, seed=seed))
    files = [{"path": "a.jsonl", "weight": 2}, {"path": "b.jsonl", "weight": 1}]
    settings = {"model_name_or_path": base, "use_cpu": True, "train_file": files, "max_steps": 6, "save_steps": 3}
    settings |= {"per_device_train_batch_size": 4, "save_total_limit": 5}
    trainer = hf_clm.train(settings, output_dir="whole")
    assert trainer.workload.order.is_computed
    hf_clm.train(settings, output_dir="resumed", resume_from_checkpoint="whole/checkpoint-3")
    assert support.distance("whole", "resumed") == 0
    shown = [index for index, *_ in observe.inspected_samples("whole", step=5)]
    assert shown == trainer.workload.order.step(4).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("began_computed", [False, True])
def test_a_trainer_on_its_own_resumes_on_the_order_that_it_began_with(base, began_computed, monkeypatch):
    def train(folder, checkpoint=None):
        args = hf_clm.ClmTrainingArguments(
            folder, use_cpu=True, fast=False, max_steps=4, save_steps=2, per_device_train_batch_size=2
        )
        rows = [{"input_ids": row} for row in support.id_rows(30)]
        trainer = hf_clm.ClmTrainer(AutoModelForCausalLM.from_pretrained(base), args, train_dataset=rows)
        trainer.train(checkpoint)
        assert trainer.workload.order.is_computed == began_computed

    compute_orders_above(monkeypatch, 10 if began_computed else 100)
    train("whole")
    compute_orders_above(monkeypatch, 10)
    train("resumed", checkpoint="whole/checkpoint-2")
    assert support.distance("whole/checkpoint-4", "resumed/checkpoint-4") == 0
