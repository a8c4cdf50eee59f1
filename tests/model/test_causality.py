"""A model in which a position sees a later one is refused, and no other is."""

import copy
import re
from pathlib import Path

import pytest
import torch

import hf_clm
from hf_clm.cli import main
from hf_clm.model.causality import require_causal
from hf_clm.system.device import cpu
from tests import support


@pytest.mark.parametrize("mode", [{}, {"fast": False}, {"do_train": False, "do_eval": True}])
def test_bert_is_refused(mode, settings):
    support.tiny_model("bert").save_pretrained("bert")
    with pytest.raises(hf_clm.UserError, match=r"not causal.*config_overrides: \{is_decoder: true\}"):
        hf_clm.train(settings, model_name_or_path="bert", **mode)
    assert not list(Path("out").glob("*.json"))


def test_eval_refuses_it_too_and_the_named_fix_works(settings, capsys):
    support.tiny_model("bert").save_pretrained("bert")
    command = ["eval", "bert", "--validation_file", settings["validation_file"]]
    assert main(command) == 2 and "not causal" in capsys.readouterr().err
    assert main([*command, "--config_overrides", "is_decoder=true"]) == 0


@pytest.mark.parametrize(
    ("kind", "change", "fix"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention: false"),
        ("llama", {"is_causal": False}, "is_causal: true"),
        ("roberta", {"pad_token_id": 1}, "is_decoder: true"),
    ],
)
def test_other_bidirectional_configs(kind, change, fix):
    with pytest.raises(hf_clm.UserError, match=re.escape(fix)):
        require_causal(support.tiny_model(kind, **change).bfloat16(), cpu())


def following(hidden):
    return torch.nn.functional.pad(hidden[:, 1:], (0, 0, 0, 1))


LEAKS = {
    "faint": lambda layer, hidden: hidden + 1e-5 * following(hidden),
    "without a gradient": lambda layer, hidden: hidden + 0.1 * following(hidden).detach(),
    "in training only": lambda layer, hidden: hidden - layer.training * hidden.mean(1, keepdim=True),
    "within pairs": lambda layer, hidden: hidden + hidden.unflatten(1, (-1, 2)).flip(2).flatten(1, 2),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_leak_is_found_by_experiment(leak):
    model = support.tiny_model("llama")
    model.model.norm.register_forward_hook(lambda layer, _, hidden: LEAKS[leak](layer, hidden))
    with pytest.raises(hf_clm.UserError, match="not causal"):
        require_causal(model, cpu())


def test_a_leak_that_only_padded_batches_have():
    def open_the_mask(_, arguments, keywords):
        if keywords["attention_mask"] is not None:
            keywords["attention_mask"] = torch.ones_like(keywords["attention_mask"])
        return arguments, keywords

    model = support.tiny_model("llama")
    model.model.layers[0].self_attn.register_forward_pre_hook(open_the_mask, with_kwargs=True)
    with pytest.raises(hf_clm.UserError, match="not causal"):
        require_causal(model, cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mixtral", {"router_jitter_noise": 0.1, "output_router_logits": True}),
        ("mamba", {}),
        ("rwkv", {}),
        ("gpt2", {"resid_pdrop": 0.5, "attn_pdrop": 0.5}),
        ("bert", {"is_decoder": True}),
    ],
)
def test_a_causal_model_passes_and_is_left_as_it_was(kind, changes, dtype, capsys):
    model = support.tiny_model(kind, **changes).to(dtype).train()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    require_causal(model, cpu())
    assert "could not check" not in "".join(capsys.readouterr())
    assert support.distance(before, model.state_dict()) == 0 and torch.equal(random_state, torch.get_rng_state())
    assert model.training and all(parameter.grad is None for parameter in model.parameters())


def test_check_refuses_it_too(settings, capsys):
    support.tiny_model("bert").save_pretrained("bert")
    assert main(["check", support.command({**settings, "model_name_or_path": "bert"})[-1]]) == 2
    assert "is_decoder: true" in capsys.readouterr().err
