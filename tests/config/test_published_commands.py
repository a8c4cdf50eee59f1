"""Command lines and launchers as people use them elsewhere."""

import json
from pathlib import Path

import pytest

import hf_clm
from hf_clm import ClmTrainingArguments, UserError
from hf_clm.config.settings import from_command_line, from_python
from hf_clm.job.preparing import prepare_job
from tests import support

RUN = {"model_name_or_path": "m", "seed": 7, "config_overrides": {"a": 1, "b": 2, "c": 3, "d": 4}}


@pytest.fixture
def files():
    Path("run.json").write_text(json.dumps(RUN))
    Path("run.yaml").write_text("model_name_or_path: m\nseed: 7\n")
    support.write_jsonl("rows.jsonl", [[1, 2]])
    support.write_jsonl("lines.json", [{"text": "a", "id": 1, "seed": 1}] * 2)
    support.write_jsonl("one.json", [{"text": "a"}])
    Path("array.json").write_text('[{"text": "a"}]')
    Path("notes.yaml").write_text("title: a\nbody: b\n")


@pytest.mark.parametrize("file", ["run.json", "run.yaml"])
@pytest.mark.parametrize("data", [[], ["lines.json"], ["one.json", "array.json", "notes.yaml"]], ids=str)
def test_the_settings_file_may_follow_a_list_of_data(file, data, files):
    given = from_command_line(["--train_file", "rows.jsonl", *data, file]).given
    assert given["seed"] == 7 and given["train_file"] == (["rows.jsonl", *data] if data else "rows.jsonl")


@pytest.mark.parametrize("flag", ["report_to", "sample_prompts", "optim_target_modules", "label_names"])
def test_the_settings_file_may_follow_any_other_list(flag, files):
    word = "labels" if flag == "label_names" else "none"
    given = from_command_line(["--train_file=rows.jsonl", f"--{flag}", word, "run.json"]).given
    assert given["seed"] == 7 and given[flag] in (word, [word])


def test_a_mistake_in_such_a_file_is_its_own(files):
    Path("run.json").write_text('{"seed": 7\n"bf16": true}')
    with pytest.raises(UserError, match=r"run\.json, line 2.*malformed JSON"):
        from_command_line(["--train_file", "rows.jsonl", "run.json"])
    with pytest.raises(UserError, match=r"only one settings file.*run\.yaml, run\.json"):
        from_command_line(["run.yaml", "--train_file", "rows.jsonl", "run.json"])


@pytest.mark.parametrize("strategy", [[], ["--save_strategy", "steps", "--eval_strategy", "steps"]], ids=str)
def test_minus_one_turns_an_interval_off(strategy, settings):
    off = [
        word for key in ("save_steps", "eval_steps", "logging_steps", "num_train_epochs") for word in (f"--{key}", "-1")
    ]
    file = support.command({**settings, "max_steps": 8})[-1]
    hf_clm.train(from_command_line([file, *off, *strategy]).given)
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-6", "checkpoint-8"]
    steps = {
        key: [line["optimizer_step"] for line in support.lines("out") if key in line]
        for key in ("train/loss", "eval/loss")
    }
    assert steps == {"train/loss": [8], "eval/loss": [8] if strategy else [6, 8]}


def test_the_best_model_needs_checkpoints():
    with pytest.raises(UserError, match="load_best_model_at_end needs checkpoints"):
        ClmTrainingArguments(load_best_model_at_end=True, eval_steps=2, save_steps=-1)


def test_the_launchers_precision_is_the_runs(settings, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    support.give_the_cpu(monkeypatch, fp16=True)
    trainer = hf_clm.train(settings, max_steps=1)
    # Clipping inside AdamW would see the gradients before loss scaling is undone.
    assert trainer.args.fp16 and not trainer.tuning.clips_in_step
    assert ClmTrainingArguments(bf16=True, use_cpu=True).mixed_precision == "bf16"
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert ClmTrainingArguments(use_cpu=True).bf16


def test_the_launchers_precision_leaves_a_stored_runs_identity(settings, monkeypatch):
    before = prepare_job(from_python(settings, {}, [])).identity
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert prepare_job(from_python(settings, {}, [])).identity == before
