"""Every export of a model with adapters gives the logits of the model that was trained."""

import copy
from pathlib import Path

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

import hf_clm
from hf_clm.backends.fsdp import Fsdp
from hf_clm.backends.gathering import whole_weights
from hf_clm.model.export import weights_saved_with_adapters, write_model
from hf_clm.model.origin import ModelOrigin
from hf_clm.model.rehearsal import rehearse_export
from hf_clm.model.verification import verify_export
from tests import support

IDS = torch.tensor([[1, 5, 7, 9, 11, 3]])
TIED = {"tie_word_embeddings": True}
SOME = {"target_modules": ["q_proj", "v_proj"]}
METHODS = {
    "stacked experts": ("mixtral", {}, LoraConfig(target_modules="all-linear")),
    "dora": ("gpt2", {}, LoraConfig(use_dora=True, fan_in_fan_out=True, bias="all")),
    "rslora": ("llama", {}, LoraConfig(use_rslora=True, **SOME)),
    "modules_to_save": ("llama", TIED, LoraConfig(modules_to_save=["lm_head", "norm"], **SOME)),
    "lora_bias": ("qwen2", {}, LoraConfig(lora_bias=True, **SOME)),
    "trainable tokens": ("llama", TIED, LoraConfig(trainable_token_indices=[1, 5], **SOME)),
    "tied embedding": ("llama", TIED, LoraConfig(target_modules=["embed_tokens"])),
    "tied head": ("llama", TIED, LoraConfig(target_modules=["lm_head"])),
    "ia3": ("llama", TIED, peft.IA3Config()),
    "frozen projections": ("llama", {}, peft.VeraConfig(r=4, **SOME)),
    "a merge that reads values": ("llama", {}, peft.HiraConfig(r=4, **SOME)),
}


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits


def assert_same(model, wanted):
    torch.testing.assert_close(logits(model), wanted, rtol=0, atol=1e-5)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def adapted(kind, changes, method):
    support.tiny_model(kind, **changes).save_pretrained("base")
    model = get_peft_model(load("base"), copy.deepcopy(method))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * parameter.requires_grad * torch.randn_like(parameter))
    return model


class LogitsByEpoch(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_epoch_end(self, args, state, control, model, **_):
        self.seen.append(logits(model))


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("name", METHODS)
def test_merged_and_alone_they_give_the_models_logits_and_leave_it_unchanged(name):
    model = adapted(*METHODS[name])
    wanted, before, config = logits(model), copy.deepcopy(model.state_dict()), model.config.to_dict()
    assert (wanted - logits(load("base"))).abs().max() > 1e-4

    rehearse_export(model, None)
    origin = ModelOrigin.of(model)
    weights = whole_weights(model, keep=True)
    write_model(Path("merged"), model, origin, weights, None, merge=True)
    verify_export(Path("merged"), model, weights)
    adapter_weights = whole_weights(model, keep=True, only=weights_saved_with_adapters(model, origin))
    write_model(Path("alone"), model, origin, adapter_weights, None)

    assert_same(load("merged"), wanted)
    assert_same(PeftModel.from_pretrained(load("base"), "alone"), wanted)
    assert torch.equal(logits(model), wanted) and model.config.to_dict() == config
    assert support.distance(before, model.state_dict()) == 0
    if name in ("ia3", "trainable tokens"):
        assert "lm_head.weight" not in support.weights("merged")


def test_lora_r_on_stacked_experts(settings):
    support.tiny_model("mixtral").save_pretrained("base")
    trainer = hf_clm.train(settings, model_name_or_path="base", lora_r=2, learning_rate=1e-2, max_steps=2)
    assert_same(load("out"), logits(trainer.model))


def test_base_weights_that_train_beside_the_adapters_are_saved_with_them(settings):
    model = adapted("llama", {}, LoraConfig(**SOME))
    model.get_base_model().model.norm.requires_grad_()
    hf_clm.train(support.without(settings, "model_name_or_path"), model=model, learning_rate=1e-2, num_train_epochs=1)
    for folder in ("epoch-1", "checkpoint-6", "adapter"):
        assert_same(PeftModel.from_pretrained(load("base"), f"out/{folder}"), logits(model))


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("first", ["dora", "tied embedding"])
def test_an_adapter_trained_on_an_adapter_holds_both(first, settings):
    start = adapted(*METHODS[first])
    start.save_pretrained("first", save_embedding_layers=False)
    settings |= {"model_name_or_path": "first", "lora_r": 2, "learning_rate": 1e-2, "max_train_samples": 8}
    epochs = LogitsByEpoch()
    trainer = hf_clm.train(settings, callbacks=[epochs], fast=False)

    for folder, wanted in zip(("epoch-1", "epoch-2", "adapter"), (*epochs.seen, epochs.seen[-1]), strict=True):
        assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(f"out/{folder}"), wanted)
        assert_same(load(f"out/{folder}"), wanted)
    assert_same(load("out"), epochs.seen[-1])
    with trainer.model.disable_adapter():
        assert_same(trainer.model, logits(start))

    hf_clm.train(settings, output_dir="resumed", resume_from_checkpoint="out/checkpoint-1", fast=False)
    assert support.distance("resumed", "out") == 0


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PREFIX_TUNING"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (LoraConfig(lora_bias=True, **SOME), "base layer has no bias"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_what_cannot_be_merged_is_refused_before_anything_is_written(method, cause, settings):
    with pytest.raises(hf_clm.UserError, match=f"adapters cannot be merged.*{cause}"):
        hf_clm.train(support.without(settings, "model_name_or_path"), model=adapted("llama", {}, method))
    assert not list(Path("out").glob("*.json"))


def test_fsdp_refuses_an_adapter_that_is_tied():
    with pytest.raises(hf_clm.UserError, match="Remove fsdp"):
        Fsdp(hf_clm.ClmTrainingArguments("out", use_cpu=True)).prepare_model(adapted(*METHODS["trainable tokens"]))


ON_FSDP = """
import peft
base = transformers.AutoModelForCausalLM.from_pretrained("base")
hf_clm.train(settings, model=peft.PeftModel.from_pretrained(base, "start", is_trainable=True))
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_fsdp_with_its_own_activation_checkpointing_exports_what_one_process_does(settings):
    model = adapted("llama", TIED, LoraConfig(use_dora=True, modules_to_save=["lm_head"], **SOME))
    model.save_pretrained("start")
    settings = support.without(settings, "model_name_or_path") | {"max_train_samples": 8, "fast": False}
    hf_clm.train(settings, model=model, output_dir="one")
    sharded = {**settings, "fsdp": True, "fsdp_config": {"activation_checkpointing": True}}
    support.forked(sharded, 2, support.script(ON_FSDP))
    assert_same(load("out"), logits(model))
    assert_same(PeftModel.from_pretrained(load("base"), "out/epoch-2"), logits(model))
