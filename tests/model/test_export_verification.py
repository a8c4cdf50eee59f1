"""A final export that is not the trained model, or is not finite, is never published."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from peft.tuners.lora import Linear
from safetensors.torch import save_file
from transformers import LlamaForCausalLM

import hf_clm
from hf_clm.backends.gathering import whole_weights
from hf_clm.errors import RunError
from hf_clm.model.export import write_model
from hf_clm.model.origin import ModelOrigin
from hf_clm.model.verification import verify_export
from tests import support

FOLDER = Path("export")


def exported(model):
    weights = whole_weights(model, keep=True)
    write_model(FOLDER, model, ModelOrigin.of(model), weights, None, merge=True)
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


@pytest.mark.parametrize(("rate", "dtype"), [(2e-5, torch.float32), (1e-2, torch.bfloat16)])
def test_a_merge_does_not_round_the_training_away(rate, dtype, settings, base):
    from peft import PeftModel

    hf_clm.train(settings, dtype="bfloat16", lora_r=2, learning_rate=rate)
    assert {weight.dtype for weight in support.weights("out").values()} == {dtype}
    rows = support.id_rows(50)
    start = LlamaForCausalLM.from_pretrained(base, dtype=torch.bfloat16).float()
    before = support.mean_loss(start, rows)
    trained = support.mean_loss(PeftModel.from_pretrained(start, "out/adapter"), rows)
    merged = support.mean_loss(LlamaForCausalLM.from_pretrained("out", dtype=torch.float32), rows)
    assert before - merged == pytest.approx(before - trained, rel=0.1)


def test_a_hook_that_changes_the_logits_gets_a_warning(settings, base, capsys):
    for factor in (1, 50):
        model = LlamaForCausalLM.from_pretrained(base)
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output, by=factor: output * by)
        hf_clm.train(support.without(settings, "model_name_or_path"), model=model, max_steps=1, run_name=str(factor))
        assert ("no export holds" in capsys.readouterr().err) == (factor != 1)


@pytest.mark.parametrize("given", [{}, {"lora_r": 2}], ids=str)
@pytest.mark.parametrize("change", ["config", "tie"])
def test_a_model_that_was_changed_by_hand_is_refused_before_step_1(change, given, settings, base):
    model = LlamaForCausalLM.from_pretrained(base)
    if change == "config":
        model.config.rms_norm_eps = 0.1
    else:
        model.lm_head.weight = model.model.embed_tokens.weight
    with pytest.raises(hf_clm.UserError, match="would not be this one"):
        hf_clm.train(support.without(settings, "model_name_or_path"), model=model, **given)
    assert not Path("out").exists()


def test_an_export_that_fails_its_check_keeps_the_weights(base):
    model = LlamaForCausalLM.from_pretrained(base)
    model.config.rms_norm_eps = 0.1
    trainer = hf_clm.ClmTrainer(
        model, hf_clm.ClmTrainingArguments("out", use_cpu=True), None, [{"input_ids": [1, 2]}] * 8
    )
    with pytest.raises(RunError, match=r"not the trained model.*kept in out/model-"):
        trainer.save_model()
    assert support.distance(next(Path("out").glob("model-*")), base) == 0 and not Path("out/config.json").exists()
