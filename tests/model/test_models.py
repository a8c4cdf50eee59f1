from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

import hf_clm
from hf_clm.config.arguments import ModelArguments
from hf_clm.model.loading import load_config
from hf_clm.optim.muon import MuonWithAdamW
from tests import support
from tests.support import distance, logged


@pytest.mark.parametrize("start", ["type", "config"])
def test_values_derived_from_overridden_ones_follow(start, base):
    origin = {"model_type": "llama"} if start == "type" else {"config_name": base}
    config = load_config(
        ModelArguments(
            **origin, config_overrides="hidden_size=64,num_attention_heads=2,rope_theta=5e2,tie_word_embeddings=True"
        )
    )
    assert (config.head_dim, config.rope_parameters["rope_theta"], config.tie_word_embeddings) == (32, 500, True)


def test_a_larger_tokenizer_grows_the_embeddings(text_settings, base, text_base, tokenizer, capsys):
    hf_clm.train(text_settings, model_name_or_path=base, tokenizer_name=text_base, learning_rate=0)
    assert f"grow from 97 to {len(tokenizer)}" in capsys.readouterr().out
    grown, before = (support.weights(folder)["model.embed_tokens.weight"] for folder in ("out", base))
    assert len(grown) == len(tokenizer) and torch.equal(grown[:97], before)
    assert pipeline("text-generation", "out/epoch-1")("the cat", max_new_tokens=3)[0]["generated_text"].startswith(
        "the cat"
    )


@pytest.mark.parametrize(("kind", "targets"), [("llama", ["q_proj", "v_proj"]), ("gpt2", None)])
def test_lora(kind, targets, settings):
    from peft import PeftModel

    support.tiny_model(kind).save_pretrained("base")
    settings |= {
        "model_name_or_path": "base",
        "lora_r": 2,
        "lora_alpha": 8,
        "lora_target_modules": targets,
        "learning_rate": 1e-2,
    }
    assert hf_clm.train(settings).tuning.objective.head
    hf_clm.train(settings, output_dir="plain", fast=False)
    assert distance("out", "plain") < 1e-4
    held, losses = support.id_rows(7, seed=1), logged("out", "eval/loss")
    for folder, loss in zip(("out/epoch-1", "out/adapter"), losses, strict=True):
        assert not Path(folder, "model.safetensors").exists()
        assert support.mean_loss(
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), folder), held
        ) == pytest.approx(loss, abs=1e-5)
    assert support.mean_loss("out", held) == pytest.approx(losses[-1], abs=1e-5)
    assert losses[-1] < support.mean_loss("base", held)
    changed = [
        name
        for name, weight in support.weights("out").items()
        if not torch.equal(weight, support.weights("base")[name])
    ]
    assert len(changed) == (4 if targets else 8)


def test_muon_is_torchs_muon_on_the_blocks_and_adamw_on_the_rest():
    ours, theirs = support.tiny_model("llama"), support.tiny_model("llama")
    hidden = [p for name, p in theirs.named_parameters() if "proj" in name]
    rest = [p for name, p in theirs.named_parameters() if "proj" not in name]
    pair = (
        torch.optim.Muon(hidden, 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, weight_decay=0.1),
    )
    for model, optimizers in ((ours, [MuonWithAdamW(ours, dict(ours.named_parameters()), 0.1, 0.01)]), (theirs, pair)):
        for row in support.id_rows(3):
            support.summed_loss(model, [row]).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert distance(ours.state_dict(), theirs.state_dict()) == 0
