import copy
import json

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

import hf_clm
from hf_clm import UserError
from hf_clm.config.arguments import ModelArguments
from hf_clm.config.settings import from_python
from hf_clm.model import overrides
from hf_clm.model.loading import load_config
from hf_clm.system import console
from tests import support
from tests.checkpoints.test_resume import killed

LINEAR = {"rope_type": "linear", "factor": 2.0}
THETA = {"rope_type": "default", "rope_theta": 5e5}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 16.0, "original_max_position_embeddings": 16}
SLIDING = {"sliding_attention": LINEAR}
LAYERED = {"full_attention": {**THETA}, "sliding_attention": {**THETA, "rope_theta": 3e3}}


def flat(mapping, prefix=""):
    entries = {}
    for key, value in mapping.items():
        entries |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + str(key): value}
    return entries


def changed_by(overrides, config):
    """Each entry of the saved config that differs, without the prefix rope_parameters. A removed one is None."""
    config.save_pretrained("model")
    overrides = copy.deepcopy(overrides)  # a config writes into the mappings that it is given
    before = flat(AutoConfig.from_pretrained("model").to_dict())
    after = flat(load_config(ModelArguments(config_name="model", config_overrides=overrides)).to_dict())
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return {key.removeprefix("rope_parameters."): after.get(key) for key in keys}


@pytest.mark.parametrize(
    ("kind", "own", "overrides", "expected"),
    [
        ("llama", THETA, {"rope_scaling": LINEAR}, LINEAR),
        ("llama", THETA, {"rope_parameters": LINEAR}, LINEAR),
        ("llama", THETA, f"rope_scaling={json.dumps(LINEAR)},rope_theta=1e6", {**LINEAR, "rope_theta": 1e6}),
        ("llama", THETA, {"rope_scaling": {"type": "linear", "factor": 2.0}}, {**LINEAR, "type": "linear"}),
        ("llama", THETA | YARN, {"rope_theta": 1e4}, {"rope_theta": 1e4}),
        ("llama", THETA | YARN, {"rope_scaling": {"factor": 8.0}}, {"factor": 8.0}),
        ("llama", THETA | YARN, {"rope_scaling": LINEAR}, dict.fromkeys(YARN) | LINEAR),
        ("llama", THETA | YARN, "rope_scaling=none", dict.fromkeys(YARN) | {"rope_type": "default"}),
        ("phi", {**THETA, "partial_rotary_factor": 0.25}, {"rope_scaling": LINEAR}, LINEAR),
        ("phi", THETA, {"partial_rotary_factor": 1.0}, {"partial_rotary_factor": 1.0}),
        ("gpt_neox", THETA, {"rotary_pct": 0.5}, {"partial_rotary_factor": 0.5}),
        ("gpt_neox", THETA, {"rotary_emb_base": 10000}, {"rope_theta": 10000}),
        ("gemma3_text", LAYERED, {"rope_scaling": LINEAR}, flat({"full_attention": LINEAR})),
        ("gemma3_text", LAYERED, {"rope_theta": 2e6}, {"full_attention.rope_theta": 2e6}),
        ("gemma3_text", LAYERED, {"rope_local_base_freq": 5e3}, {"sliding_attention.rope_theta": 5e3}),
        ("gemma3_text", LAYERED, {"rope_parameters": SLIDING}, flat(SLIDING)),
    ],
    ids=str,
)  # fmt: skip
def test_a_rotary_override_changes_nothing_else(kind, own, overrides, expected):
    assert changed_by(overrides, support.tiny_config(kind, rope_parameters=copy.deepcopy(own))) == expected


def test_an_inner_config_keeps_its_other_values():
    text = support.tiny_config("gemma3_text", rope_parameters=copy.deepcopy(LAYERED))
    config = AutoConfig.for_model("gemma3", text_config=text.to_dict())
    assert changed_by({"text_config": {"sliding_window": 7}}, config) == {"text_config.sliding_window": 7}


def test_a_model_without_attention():
    assert changed_by({"num_hidden_layers": 2}, AutoConfig.for_model("mamba2")) == {"num_hidden_layers": 2}


def test_a_value_that_the_config_derives_itself_gets_a_notice(capsys):
    assert changed_by({"sliding_window": 8}, support.tiny_config("qwen2", use_sliding_window=False)) == {}
    assert "sliding_window has no effect: qwen2 sets it to None itself" in capsys.readouterr().out


def test_the_kinds_of_layers_follow_unless_they_are_the_models_own():
    full, sliding = "full_attention", "sliding_attention"
    own = support.tiny_config("gemma2", num_hidden_layers=3, layer_types=[full, full, sliding])
    assert changed_by({"num_hidden_layers": 2}, own) == {"num_hidden_layers": 2, "layer_types": [full, full]}
    derived = support.tiny_config("qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=2)
    assert changed_by({"max_window_layers": 1}, derived) == {"max_window_layers": 1, "layer_types": [full, sliding]}


@pytest.mark.parametrize("key", ["n_ctx", "gradient_checkpointing", "torchscript", "max_length"])
def test_keys_of_transformers_4_get_a_notice(key, capsys):
    console.forget_notes()
    assert changed_by(f"{key}=1,n_layer=1", support.tiny_config("gpt2")) == {"n_layer": 1}
    assert f"note: config_overrides: {key} " in capsys.readouterr().out


def test_gradient_checkpointing_in_the_config_still_turns_it_on(settings):
    assert from_python(settings, {"config_overrides": "gradient_checkpointing=True"}, []).get(
        "activation_checkpointing"
    )


def test_the_model_is_the_one_that_an_edited_config_json_gives(base):
    config = load_config(ModelArguments(config_name=base, config_overrides={"rope_scaling": LINEAR, "rope_theta": 50}))
    plain = support.tiny_model("llama", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    assert AutoModelForCausalLM.from_config(config).model.rotary_emb.inv_freq.equal(plain.model.rotary_emb.inv_freq / 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_scaling": {"rope_type": "liner", "factor": 2.0}}, "Did you mean 'linear'"),
        ({"rope_scaling": {"factor": 2.0}}, "needs a type"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": 2}, "must be a mapping"),
        ({"rope_theta": "large"}, "rope_theta must be a number"),
        ({"rotary_pct": 0.5}, "llama has no setting 'rotary_pct'"),
        ({"hiden_size": 8}, "Did you mean 'hidden_size'"),
        ("hidden_size=8,16", "must look like"),
    ],
    ids=str,
)
def test_refusals(overrides, message, base):
    with pytest.raises(UserError, match=message):
        load_config(ModelArguments(config_name=base, config_overrides=overrides))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("folder", ["out", None])
def test_a_run_that_began_with_the_lost_theta_continues_with_it(folder, settings, monkeypatch, capsys):
    support.tiny_model("llama", rope_parameters=THETA).save_pretrained("theta")
    settings |= {"model_name_or_path": "theta", "config_overrides": {"rope_scaling": LINEAR}, "output_dir": folder}
    with monkeypatch.context() as patch:
        patch.setattr(overrides, "with_overrides", overrides.as_first_released)
        killed(settings, 8)
    config = hf_clm.train(settings).model.config
    output = capsys.readouterr().out
    assert config.rope_parameters["rope_theta"] == 10_000
    assert "resuming after step 6" in output and "rope_theta was 10000.0 and is now 500000.0" in output
    assert hf_clm.train(settings, run_name="new", max_steps=1).model.config.rope_parameters["rope_theta"] == 5e5
