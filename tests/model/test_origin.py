"""Exports know what a model was before training, though nothing of that is stored on the model."""

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import hf_clm
from tests import support


@pytest.mark.parametrize("use_cache", [True, False])
def test_exports_and_the_model_keep_its_own_use_cache(use_cache, settings, base):
    model = AutoModelForCausalLM.from_pretrained(base, use_cache=use_cache)
    hf_clm.train(support.without(settings, "model_name_or_path"), model=model, num_train_epochs=1, fast=False)
    assert model.config.use_cache is use_cache
    for folder in ("out", "out/epoch-1", "out/checkpoint-6"):
        assert support.read(folder, "config.json")["use_cache"] is use_cache


def test_a_second_run_knows_that_the_first_grew_the_embeddings(text_settings, base, text_base, tokenizer):
    text_settings |= {"tokenizer_name": text_base, "max_steps": 1, "fast": False}
    first = hf_clm.train(text_settings, model_name_or_path=base, lora_r=2)
    hf_clm.train(support.without(text_settings, "model_name_or_path"), model=first.model, output_dir="second")
    saved = load_file("second/adapter/adapter_model.safetensors")
    assert len(saved["base_model.model.model.embed_tokens.weight"]) == len(tokenizer)
