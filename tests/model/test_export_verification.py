"""A final export that is not the trained model, or is not finite, is never published."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from peft.tuners.lora import Linear
from safetensors.torch import save_file
from transformers import LlamaForCausalLM

import hf_clm
from hf_clm.errors import RunError
from hf_clm.model.export import whole_weights, write_model
from hf_clm.model.verification import verify_export
from tests import support

FOLDER = Path("export")


def exported(model):
    weights = whole_weights(model, True)
    write_model(FOLDER, model, weights, None, merge=True)
    return weights


def assert_unfinished():
    assert not Path("out/model.safetensors").exists() and support.read("out", "run.json")["status"] != "finished"


def test_weights_that_are_not_finite_are_never_finished(settings, base):
    """No row holds token 96, so that no loss shows it."""
    model = LlamaForCausalLM.from_pretrained(base)
    model.model.embed_tokens.weight.data[96] = float("nan")
    rows = support.write_jsonl("low.jsonl", [[1, 2, 3]] * 8)
    with pytest.raises(RunError, match=r"model\.embed_tokens\.weight holds values that are not finite"):
        hf_clm.train(support.without(settings, "model_name_or_path"), model=model, train_file=rows, fast=False)
    assert_unfinished()
    assert not list(Path("out").glob("epoch-*"))


def test_a_wrong_merge_is_not_published(settings, monkeypatch):
    monkeypatch.setattr(Linear, "merge", lambda *_, **__: None)
    with pytest.raises(RunError, match="logits differ"):
        hf_clm.train(settings, lora_r=2, learning_rate=1e-2, max_steps=2, fast=False)
    assert_unfinished()
    assert Path("out/checkpoint-2/adapter_model.safetensors").exists()


def test_a_config_that_describes_another_model_is_found():
    model = support.tiny_model("llama")
    model.config.hidden_act = "relu"
    with pytest.raises(RunError, match="logits differ"):
        verify_export(FOLDER, model, exported(model))


@pytest.mark.parametrize("fault", ["one number", "absent"])
def test_tensors_are_compared_where_no_second_copy_fits(fault, monkeypatch):
    support.give_the_cpu(monkeypatch, memory=1)
    monkeypatch.setattr(LlamaForCausalLM, "from_pretrained", None)
    model = support.tiny_model("llama", tie_word_embeddings=True)
    weights = exported(model)
    verify_export(FOLDER, model, weights)
    stored = {name: value.clone() for name, value in support.weights(FOLDER).items()}
    if fault == "absent":
        del stored["model.norm.weight"]
    else:
        stored["model.norm.weight"][3] += 1e-6
    save_file(stored, FOLDER / "model.safetensors")
    with pytest.raises(RunError, match=r"model\.norm\.weight"):
        verify_export(FOLDER, model, weights)


class Scaled(LlamaForCausalLM):
    def __init__(self, config, scale):
        super().__init__(config)


@pytest.mark.parametrize("kind", ["dropout", "bfloat16", "own constructor", "transformers' adapter"])
def test_a_right_export_passes_and_nothing_is_disturbed(kind):
    model = support.tiny_model("gpt2", resid_pdrop=0.5) if kind == "dropout" else support.tiny_model("mixtral")
    if kind == "bfloat16":
        model.bfloat16()
    if kind == "own constructor":
        model = Scaled(support.tiny_config("llama"), 2)
    if kind == "transformers' adapter":
        model.add_adapter(LoraConfig(target_modules=["q_proj"]))
    weights, random_state = exported(model), torch.get_rng_state()
    verify_export(FOLDER, model, weights)
    assert torch.equal(random_state, torch.get_rng_state())
    assert model.training and not any(parameter.is_meta for parameter in model.parameters())
