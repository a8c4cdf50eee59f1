"""The option freeze."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import set_seed

import hf_clm
from hf_clm.config.settings import from_python
from hf_clm.job.preparing import prepare_job
from hf_clm.model.freezing import freeze
from tests import support
from tests.model.adapters import assert_exports_agree, assert_same, load, logits, plain_steps, saved_base, short_run


@pytest.mark.parametrize(
    ("patterns", "is_frozen"),
    [
        (["layers.1"], lambda name: name.startswith("model.layers.1.")),
        (["model.layers.[0-2]"], lambda name: name.split(".")[2:3] in (["0"], ["1"], ["2"])),
        (["*norm*,lm_head"], lambda name: "norm" in name or name == "lm_head.weight"),
        (["norm"], lambda name: name == "model.norm.weight"),
        (["layers.*.mlp", "model.embed_tokens.weight"], lambda name: "mlp" in name or "embed" in name),
    ],
)
def test_what_a_pattern_matches(patterns, is_frozen):
    model = support.tiny_model("llama", num_hidden_layers=11)
    freeze(model, patterns)
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad != is_frozen(name), name


@pytest.mark.slow_after_first
@pytest.mark.parametrize("more", [{}, {"activation_checkpointing": True}])
def test_frozen_weights_stay_as_they_are_and_the_rest_train_as_in_a_plain_loop(more, capsys):
    run = short_run(saved_base("llama", tie_word_embeddings=True))
    trainer = hf_clm.train(run, freeze=["lm_head", "layers.0"], **more)

    plain = load("base")
    plain.model.embed_tokens.requires_grad_(False)
    plain.model.layers[0].requires_grad_(False)
    assert_same(load("out"), logits(plain_steps(plain)))
    before, after = support.weights("base"), support.weights("out")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name, value in plain.named_parameters() if value.requires_grad}
    assert len(trainer.optimizer.state) == len(changed)
    said = capsys.readouterr().out
    frozen = sum(value.numel() for value in plain.parameters() if not value.requires_grad)
    assert "frozen for both" in said and f"lm_head, layers.0; {frozen:,} parameters" in said


@pytest.mark.slow
def test_it_freezes_parts_of_adapters(capsys):
    trainer = hf_clm.train(short_run(saved_base("llama")), lora_r=2, freeze=["lora_A", "layers.0", "embed_tokens"])

    base = load("base")
    set_seed(42)
    plain = get_peft_model(base, LoraConfig(r=2, lora_alpha=4, target_modules="all-linear"))
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_("layers.1" in name and "lora_B" in name)
    assert_same(trainer.model, logits(plain_steps(plain)))
    assert_exports_agree(trainer.model)
    assert "embed_tokens has no effect" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"freeze": ["embed_token"]}, "matches 'embed_token'. Did you mean 'embed_tokens'"),
        ({"freeze": ["layer.0"]}, "Did you mean 'layers.0'"),
        ({"freeze": ["wte"]}, "The names look like model.layers"),
        ({"freeze": ["model", "lm_head"]}, "nothing to train"),
        ({"freeze": ["layers"], "lora_r": 2}, "nothing to train"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(given, error, settings):
    with pytest.raises(hf_clm.UserError, match=error):
        prepare_job(from_python(settings, given, ()))
