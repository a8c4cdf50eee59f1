"""hf-clm check, without --measure."""

from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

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
