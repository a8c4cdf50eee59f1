"""hf-clm check, without --measure."""

from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from hf_clm.commands import check
from hf_clm.system.device import Device
from tests import support
from tests.commands.test_cli import command


def remedies(output):
    return [line.split() for line in output.partition("would make it fit:\n")[2].splitlines()]


def test_it_loads_no_weights_and_writes_nothing(settings, capsys, monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    assert command("check", settings, "--world_size", "4", "--seed", "7", "--hub_token", "hf_secret") == 0
    output = capsys.readouterr().out
    assert "7  (--seed)" in output
    assert "(run.json, line 1)" in output
    assert "2 per device × 1 accumulated × 4 processes" in output
    for word in ("checkpoints", "activations", "ready"):
        assert word in output
    assert "hf_secret" not in output
    assert not Path("out").exists()


def test_the_processes_must_divide_the_global_batch(settings):
    assert command("check", settings, "--world_size", "3") == 2


@pytest.mark.slow
def test_it_names_flags_that_make_a_run_fit(settings, capsys):
    large = support.without(settings, "model_name_or_path", "global_batch_size")
    large |= {"model_type": "llama", "config_overrides": "num_hidden_layers=4"}
    limits = ["--world_size", "8", "--device_memory", "12"]
    assert command("check", large, *limits) == 0
    remedy = remedies(capsys.readouterr().out)[0]
    assert "--fsdp" in remedy
    assert command("check", large, *limits, *remedy) == 0
    assert "ready" in capsys.readouterr().out


@pytest.fixture
def too_large(settings):
    """A model of 1.1B parameters, of which only the config is there."""
    sizes = {"hidden_size": 4096, "intermediate_size": 40_000, "num_attention_heads": 32, "head_dim": 128}
    support.tiny_config("llama", **sizes).save_pretrained("large")
    Path("large/model.safetensors").write_bytes(Path(settings["model_name_or_path"], "model.safetensors").read_bytes())
    return {**settings, "model_name_or_path": "large"}


@pytest.mark.slow
@pytest.mark.parametrize("given", [{}, {"lora_r": 2, "load_in_8bit": True}], ids=["all weights", "8 bits"])
def test_it_offers_4_bits_where_nothing_else_fits_on_one_device(given, too_large, capsys, monkeypatch):
    monkeypatch.setattr(Device, "runtime_memory", lambda *_: 0)
    limits = ["--device_memory", "1.8"]
    assert command("check", too_large | given, *limits) == 0
    remedy = remedies(capsys.readouterr().out)[-1]
    assert "--load_in_4bit" in remedy
    assert command("check", too_large | given, *limits, *remedy) == 0
    assert "ready" in capsys.readouterr().out


@pytest.mark.slow
def test_it_warns_of_a_merge_that_the_host_cannot_hold(too_large, capsys, monkeypatch):
    monkeypatch.setattr(Device, "runtime_memory", lambda *_: 0)
    monkeypatch.setattr(check, "host_memory", lambda: 6 * 2**30)
    qlora = {**too_large, "lora_r": 2, "load_in_4bit": True}
    assert command("check", qlora) == 0
    output = capsys.readouterr()
    assert "while merging" in output.out and "Set export_dtype: bfloat16" in output.out + output.err
    assert command("check", qlora, "--export_dtype", "bfloat16") == 0
    output = capsys.readouterr()
    assert "merging the adapters" not in output.out + output.err
