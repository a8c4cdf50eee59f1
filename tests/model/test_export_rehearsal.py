"""What cannot be saved is found before step 1, and what published models merely get wrong is carried through."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import hf_clm
from hf_clm.cli import main
from hf_clm.model.rehearsal import rehearse_export
from tests import support


def test_quirks_of_a_generation_config_reach_every_export(text_settings, text_base):
    quirks = {"temperature": 0.6, "top_p": 0.9, "pad_token_id": -1, "length_penalty": 2.0}
    shutil.copytree(text_base, "quirky")
    Path("quirky/generation_config.json").write_text(json.dumps({**quirks, "eos_token_id": 2}))
    Path("quirky/config.json").write_text(json.dumps({**support.read("quirky", "config.json"), "do_sample": True}))
    hf_clm.train(text_settings, model_name_or_path="quirky", max_train_samples=8)
    for folder in ("out", "out/epoch-1", "out/checkpoint-1"):
        saved = GenerationConfig.from_pretrained(folder).to_diff_dict()
        assert saved.items() >= {**quirks, "eos_token_id": [0, 2]}.items() and "do_sample" not in saved


@pytest.mark.parametrize("more", [{}, {"lora_r": 2, "chat_template": "chatml"}])
def test_it_names_what_the_final_export_writes(more, text_settings):
    trainer = hf_clm.train(text_settings, max_steps=1, fast=False, **more)
    written = {name.partition("/")[0] for name in support.read("out", "manifest.json")["files"]}
    assert rehearse_export(trainer.model, trainer.processing_class) == written | {"README.md", "manifest.json"}


def test_it_needs_no_weights(text_settings, capsys):
    Path("run.json").write_text(json.dumps({**text_settings, "lora_r": 2}))
    assert main(["check", "run.json"]) == 0
    with torch.device("meta"):
        huge = support.tiny_model("llama", hidden_size=2**20, intermediate_size=2**20)
    assert "model.safetensors" in rehearse_export(huge, None)


def test_it_changes_nothing(tokenizer):
    model = support.tiny_model("llama")
    before = model.config.to_dict(), model.generation_config.to_dict(), torch.get_rng_state().tolist()
    rehearse_export(model, tokenizer)
    assert before == (model.config.to_dict(), model.generation_config.to_dict(), torch.get_rng_state().tolist())
    assert model.training


def share_a_layer(model):
    model.model.layers[1].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: setattr(model.generation_config, "num_return_sequences", 2), "generation config.*num_return"),
        (lambda model: setattr(model.config, "note", object()), "model cannot be saved.*JSON"),
        (lambda model: model.model.layers.pop(1), r"config asks for model\.layers\.1\."),
        (lambda model: setattr(model.config, "intermediate_size", 50), r"\[50, 32\], and the model's is \[48, 32\]"),
        (lambda model: setattr(model.config, "hidden_act", "relu"), "would not be this one: the logits differ"),
        (share_a_layer, "model cannot be saved.*shared tensors"),
    ],
)
def test_a_model_that_cannot_be_exported_is_refused_before_anything_is_written(spoil, message, settings, base):
    model = AutoModelForCausalLM.from_pretrained(base)
    spoil(model)
    with pytest.raises(hf_clm.UserError, match=message):
        hf_clm.train(support.without(settings, "model_name_or_path"), model=model, fast=False)
    assert not list(Path("out").glob("*.json"))


def test_a_model_in_a_compiled_wrapper_is_refused():
    with pytest.raises(hf_clm.UserError, match="Pass the model itself"):
        rehearse_export(torch.compile(support.tiny_model("llama"), backend="eager"), None)


def test_a_tokenizer_that_cannot_be_saved_is_refused(text_base):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(text_base)
    tokenizer.init_kwargs["hook"] = object()
    with pytest.raises(hf_clm.UserError, match="tokenizer cannot be saved"):
        rehearse_export(support.tiny_model("llama"), tokenizer)
