"""hf-clm eval, of a model and of a run."""

import json
import math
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
from tests.checkpoints.test_resume import flip, killed
from tests.evaluation import task_files


def scores(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *arguments, "--json", "--use_cpu"]) == 0
    return json.loads(capsys.readouterr().out)


def epochs_losses(found):
    return [found["models"][name]["eval/loss"] for name in ("epoch-1", "epoch-2")]


@pytest.mark.parametrize("stride", [5, 16])
def test_a_stride_scores_each_token_once(stride, text_base, tokenizer, capsys):
    text = " ".join(support.texts(3))
    Path("a.txt").write_text(text)
    ids = torch.tensor([[*tokenizer(text)["input_ids"], tokenizer.eos_token_id]])
    model = AutoModelForCausalLM.from_pretrained(text_base)
    loss_sum = 0
    tokens = 0
    scored_up_to = 0
    for start in range(0, ids.shape[1], stride):
        window = ids[:, start : start + 16]
        is_scored_already = torch.arange(start, start + window.shape[1]) < scored_up_to
        labels = window.masked_fill(is_scored_already, -100)
        new_tokens = int((labels[:, 1:] != -100).sum())
        if new_tokens:
            loss_sum += model(window, labels=labels).loss.item() * new_tokens
            tokens += new_tokens
        scored_up_to = start + 16

    found = scores(capsys, text_base, "--validation_file", "a.txt", "--block_size", "16", "--stride", str(stride))
    assert found["eval/tokens"] == tokens
    assert found["eval/perplexity"] == pytest.approx(math.exp(loss_sum / tokens), rel=1e-5)
    assert not Path("runs").exists()


@pytest.mark.slow_after_first
@pytest.mark.parametrize("given", [{}, {"lora_r": 2}], ids=str)
def test_the_epochs_of_a_run_are_compared(given, settings, capsys):
    hf_clm.train(settings, **given)
    found = scores(capsys, "out")
    assert epochs_losses(found) == pytest.approx(support.logged("out", "eval/loss"), abs=1e-5)
    assert found["eval/loss"] == found["models"]["final"]["eval/loss"]
    assert found["best"] in ("epoch-2", "final")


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
    assert main(["eval", "out"]) == 2
    assert "has saved no model yet" in capsys.readouterr().err


def test_a_checkpoint_is_scored_without_its_optimizer_but_not_if_it_is_damaged(settings, capsys):
    killed(settings, 3, save_steps=1, save_only_model=True)
    flip(Path("out/checkpoint-3/model.safetensors"))
    assert list(scores(capsys, "out")["models"]) == ["checkpoint-2"]


def test_a_run_is_not_scored_on_data_that_it_was_trained_on(settings, capsys):
    settings = {**support.without(settings, "validation_file"), "max_steps": 1}
    hf_clm.train(settings)
    assert main(["eval", "out"]) == 2
    assert "names no evaluation files" in capsys.readouterr().err
    hf_clm.train(settings, output_dir="held", validation_split_percentage=20)
    assert [scores(capsys, "held")["eval/loss"]] == pytest.approx(support.logged("held", "eval/loss"))


def test_adapters_are_scored_on_the_base_as_the_run_built_it(settings, capsys):
    hf_clm.train(settings, lora_r=2, config_overrides={"rms_norm_eps": 0.1})
    assert epochs_losses(scores(capsys, "out")) == pytest.approx(support.logged("out", "eval/loss"), abs=1e-5)


@pytest.mark.slow
def test_a_runs_models_are_compared_on_tasks_that_the_user_names(text_settings, capsys):
    task = task_files.write("prose")
    settings = support.without(text_settings, "validation_file") | {"validation_split_percentage": 0}
    hf_clm.train(settings, eval_tasks=[task], eval_tasks_limit=3, num_train_epochs=2, lora_r=2)
    assert main(["inspect", "out", "--step", "1"]) == 0
    Path(settings["train_file"]).unlink()

    found = scores(capsys, "out", "--eval_tasks", task, "--metric_for_best_model", "eval/prose/bits_per_byte")
    by_epoch = [found["models"][name]["eval/prose/bits_per_byte"] for name in ("epoch-1", "epoch-2")]
    assert by_epoch == pytest.approx(support.logged("out", "eval/prose/bits_per_byte"), rel=1e-4)
    assert found["eval/prose/examples"] == 3 and "eval/loss" not in found
    assert by_epoch[1] < by_epoch[0] and found["best"] != "epoch-1"

    held = ["--validation_file", text_settings["validation_file"]]
    assert {"eval/loss", "eval/prose/examples"} <= scores(capsys, "out/epoch-1", *held, "--eval_tasks", task).keys()
    assert "eval/prose/examples" not in scores(capsys, "out/epoch-1", *held)
    for flags, message in [(["--eval_tasks", task, "--worst", "2"], "only tasks"), ([], "--eval_tasks")]:
        assert main(["eval", "out", *flags]) == 2
        assert message in capsys.readouterr().err
