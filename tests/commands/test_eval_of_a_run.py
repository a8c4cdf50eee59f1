import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_clm
from hf_clm.cli import main
from tests import support
from tests.callbacks.test_stop_signal import Send


def scores(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *arguments, "--json", "--use_cpu"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_final_model_is_scored_as_its_run_read_the_data(text_settings, tokenizer, capsys):
    texts = support.texts(6, seed=1)
    for name, rows in (("a.jsonl", support.texts(20)), ("b.jsonl", texts)):
        support.write_jsonl(name, [{"body": text, "text": "not this column"} for text in rows])
    reading = {"train_file": "a.jsonl", "validation_file": "b.jsonl", "text_column": "body", "block_size": 16}
    hf_clm.train(text_settings, **reading, max_steps=2, save_strategy="no")
    Path("a.jsonl").unlink()
    before = support.contents(".")

    ids = [token for text in texts for token in (*tokenizer(text)["input_ids"], tokenizer.eos_token_id)]

    def expected(size):
        blocks = [ids[start : start + size] for start in range(0, len(ids) - 1, size)]
        return pytest.approx(support.mean_loss("out", blocks), abs=1e-5)

    assert scores(capsys, "out")["eval/loss"] == expected(16)
    assert scores(capsys, "out", "--validation_file", "b.jsonl")["eval/loss"] == expected(16)
    assert scores(capsys, "out", "--block_size", "8")["eval/loss"] == expected(8)
    assert support.contents(".") == before


@pytest.mark.parametrize("given", [{}, {"lora_r": 2}], ids=str)
def test_a_run_with_only_checkpoints_is_scored_by_its_newest(given, settings, capsys):
    with pytest.raises(SystemExit):
        hf_clm.train(settings, **given, save_steps=1, callbacks=[Send(2, signal.SIGTERM)])
    model = AutoModelForCausalLM.from_pretrained("out/checkpoint-2", dtype=torch.float32)
    found = scores(capsys, "out")
    assert list(found["models"]) == ["checkpoint-2"]
    assert found["eval/loss"] == pytest.approx(support.mean_loss(model, support.id_rows(7, seed=1)), abs=1e-5)
    assert scores(capsys, "out/checkpoint-2")["eval/loss"] == found["eval/loss"]

    for checkpoint in Path("out").glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    assert main(["eval", "out"]) == 2 and "has saved no model yet" in capsys.readouterr().err


def test_a_run_is_not_scored_on_data_that_it_was_trained_on(settings, capsys):
    settings = {**support.without(settings, "validation_file"), "max_steps": 1}
    hf_clm.train(settings)
    assert main(["eval", "out"]) == 2 and "names no evaluation files" in capsys.readouterr().err
    hf_clm.train(settings, output_dir="held", validation_split_percentage=20)
    assert [scores(capsys, "held")["eval/loss"]] == pytest.approx(support.logged("held", "eval/loss"))


def test_adapters_are_scored_on_the_base_as_the_run_built_it(settings, capsys):
    hf_clm.train(settings, lora_r=2, config_overrides={"rms_norm_eps": 0.1})
    found = scores(capsys, "out")["models"]
    assert [found[name]["eval/loss"] for name in ("epoch-1", "epoch-2")] == pytest.approx(
        support.logged("out", "eval/loss"), abs=1e-5
    )
