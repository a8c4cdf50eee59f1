"""New tokens, frozen parts and a second rate on two processes of each backend, against one process."""

import pytest
import torch

import hf_clm
from tests import support
from tests.model.adapters import assert_exports_agree, assert_same, load, logits
from tests.model.test_new_tokens import IDS, TIED, run_on

pytestmark = pytest.mark.slow
BACKENDS = {"ddp": {}, "zero3": {"deepspeed": support.zero(3)}, "fsdp": {"fsdp": True}}
WHAT_TRAINS = {
    "whole": {"freeze": ["layers.0"], "activation_checkpointing": True, "lr_scheduler_type": "onecycle"},
    "lora": {"lora_r": 2, "freeze": ["layers.0"], "lora_modules_to_save": ["norm"]},
}
RUN_AND_RESUME = """
for name, changes in settings.pop("cases").items():
    hf_clm.train(settings | changes, output_dir=name)
    hf_clm.train(settings | changes, output_dir=f"{name}-resumed", resume_from_checkpoint=f"{name}/checkpoint-2")
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_processes_match_one_and_resume_exactly(backend):
    run = run_on("llama", {} if backend == "fsdp" else TIED)
    run |= {"embedding_learning_rate": 3e-3, "lr_scheduler_type": "linear", "per_device_train_batch_size": 1}
    support.forked(run | BACKENDS[backend] | {"cases": WHAT_TRAINS}, 2, support.script(RUN_AND_RESUME))

    before = support.weights("base")
    for name, changes in WHAT_TRAINS.items():
        one = hf_clm.train(run | changes, output_dir=f"{name}-one", fast=False).model
        assert_same(load(name), logits(one, IDS), IDS)
        assert support.distance(name, f"{name}-resumed") == 0
        assert support.logged(name, "train/learning_rate") == support.logged(f"{name}-one", "train/learning_rate")
        after = support.weights(name)
        assert all(torch.equal(after[key], value) for key, value in before.items() if ".layers.0." in key)
        if name == "lora":
            assert_exports_agree(one, name, IDS)


REFUSED = """
import pytest
from hf_clm.config.settings import from_python
from hf_clm.job.preparing import prepare_job
with pytest.raises(hf_clm.UserError, match=settings.pop("error")):
    prepare_job(from_python(settings, {}, ()))
"""
SCHEDULER = {"scheduler": {"type": "WarmupLR", "params": {}}}


@pytest.mark.parametrize(
    "given",
    [
        {"fsdp": True, "lora_r": 2, "error": "fsdp cannot shard"},
        {"deepspeed": support.zero(2) | SCHEDULER, "embedding_learning_rate": 1e-3, "error": "scheduler block"},
    ],
)
def test_what_a_backend_cannot_do_is_refused_before_the_weights_load(given):
    support.forked(run_on("llama", TIED) | given, 1, support.script(REFUSED))
