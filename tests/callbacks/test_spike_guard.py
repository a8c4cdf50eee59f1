import math
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

import hf_clm
from hf_clm.errors import RunError
from tests import support
from tests.support import distance, logged, read


class Poison(TrainerCallback):
    """Multiplies the gradient of some steps, as bad data would."""

    def __init__(self, steps, factor=math.nan):
        self.steps = steps
        self.factor = factor
        self.hook = None

    def on_step_begin(self, args, state, control, model, **_):
        if self.hook:
            self.hook.remove()
        if state.global_step + 1 in self.steps and args.process_index == 0:
            self.hook = model.model.norm.register_forward_hook(self.scale)

    def scale(self, module, inputs, output):
        output.register_hook(lambda gradient: torch.where(gradient != 0, gradient * self.factor, 0))


def weights_and_optimizer_state(step):
    return support.weights(f"out/checkpoint-{step}"), torch.load(f"out/checkpoint-{step}/optimizer.pt")["state"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("given", "factor"),
    [
        ({}, math.nan),
        ({}, math.inf),
        ({"fast": False}, math.nan),
        ({"max_grad_norm": 0}, math.inf),
        ({"spike_guard": "skip"}, 1e3),
    ],
    ids=str,
)
def test_a_bad_step_reaches_neither_weights_nor_optimizer(given, factor, settings):
    hf_clm.train(settings, **given, save_steps=1, callbacks=[Poison({8}, factor)])
    torch.testing.assert_close(weights_and_optimizer_state(7), weights_and_optimizer_state(8), rtol=0, atol=0)
    assert 0 < distance("out", "out/checkpoint-8") < 1
    assert logged("out", "train/skipped_steps")[-1] == 1
    assert read("out", "ledger.json")["train"]["skipped_steps"] == [8]
    if not math.isfinite(factor):
        assert logged("out", "train/grad_norm")[7] is None


def test_a_run_that_stays_non_finite_stops_and_logs_no_number(settings):
    model = support.tiny_model("llama")
    model.model.norm.weight.data[0] = math.nan
    model.save_pretrained("broken")
    with pytest.raises(RunError, match=r"since step 1, for 10 steps.*samples 0, 1, 2, 3, 4, 5, 6, 7,"):
        hf_clm.train(settings, model_name_or_path="broken", train_sampling_strategy="sequential")
    assert set(logged("out", "train/loss")) == set(logged("out", "eval/loss")) == {None}
    assert "NaN" not in Path("out/metrics.jsonl").read_text()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("step", "factor"), [(9, 1e3), (3, math.nan)])
def test_a_rollback_omits_the_offending_step(step, factor, settings):
    hf_clm.train(settings, spike_guard="skip", output_dir="skipped", callbacks=[Poison({step}, factor)])
    hf_clm.train(settings, spike_guard="rollback", callbacks=[Poison({step}, factor)])
    assert distance("out", "skipped") == 0
    assert read("out", "ledger.json")["train"]["passed_over_steps"] == [step]
    assert logged("out", "optimizer_step") == logged("skipped", "optimizer_step")


def test_rollbacks_are_bounded(settings):
    with pytest.raises(RunError, match=r"step 9: .* after 1 rollback"):
        hf_clm.train(settings, spike_guard="rollback", max_rollbacks=1, callbacks=[Poison({7, 9})])


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", [{"deepspeed": support.zero(2)}, {"deepspeed": support.zero(3)}, {"fsdp": True}], ids=str
)
def test_on_sharded_backends(backend, settings):
    hf_clm.train(settings, output_dir="one", callbacks=[Poison({8})])
    source = """
from tests.callbacks.test_spike_guard import Poison
hf_clm.train(settings, callbacks=[Poison({8})])
hf_clm.train(settings, callbacks=[Poison({8})], spike_guard="rollback", output_dir="back")
"""
    support.forked({**settings, **backend}, 2, support.script(source))
    assert distance("out", "one") < 1e-5
    assert read("out", "ledger.json")["train"]["skipped_steps"] == [8]
    assert distance("back", "one") < 1e-2
    assert read("back", "ledger.json")["train"]["passed_over_steps"] == [8]
