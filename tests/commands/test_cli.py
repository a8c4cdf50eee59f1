import json
import math
import re
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_clm
from hf_clm.cli import main
from tests import support
from tests.support import logged


def command(name, settings, *flags):
    Path("run.json").write_text(json.dumps(settings))
    return main([name, "run.json", *flags])


def test_bad_input_is_one_message_and_touches_nothing(settings, capsys):
    hf_clm.train(settings, max_steps=1)
    before = support.contents("out")
    Path("empty.jsonl").write_text("\n")
    Path("text.txt").write_text("some text")
    for flags, message in [
        ("--train_file row.jsonl", "no such file or folder: row.jsonl. Did you mean 'rows.jsonl'"),
        ("--lerning_rate 1", "Did you mean 'learning_rate'"),
        ("--seed x --max_steps 1.5 --train_file no", "3 problems"),
        ("--train_file empty.jsonl", "the data set is empty"),
        ("--global_batch_size 64", "fewer than one global batch of 64"),
        (
            "--config_overrides vocab_size=50",
            r"rows.jsonl, line \d+: token id \d+ is outside the model's vocabulary of 50",
        ),
        ("--block_size 65", "longer than the model's context of 64"),
        ("--model_name_or_path nobody/nothing", "cannot find 'nobody/nothing'"),
        ("--seed 1", "holds a different run"),
        ("--train_file text.txt", "needs a tokenizer"),
        ("--config_overrides hiden_size=1", "Did you mean 'hidden_size'"),
        ("--config_overrides hidden_size=16 --run_name x", "do not fit the config"),
        ("--fsdp", "needs a launcher"),
        ("--metric_for_best_model f1", "never computed"),
        ("--lora_r 2 --lora_target_modules q --run_name x", "no layer 'q'.*q_proj"),
        ("--resume_from_checkpoint nowhere", "is not a checkpoint"),
        ("--output_dir text.txt", "cannot write"),
    ]:
        capsys.readouterr()
        assert command("train", settings, *flags.split()) == 2, flags
        error = capsys.readouterr().err
        assert error.count("hf-clm: error:") == 1 and re.search(message, error), error
    assert support.contents("out") == before


def test_help_puts_the_common_keys_first(capsys):
    assert main(["train", "--help"]) == 0
    flags = re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE)
    assert {"model_name_or_path", "train_file", "learning_rate"} <= set(flags[:12]) and "dataloader_pin_memory" in flags


def test_help_and_version_import_nothing_heavy():
    source = "import sys; from hf_clm.cli import main; main(['--help']); main(['--version'])"
    source += "; assert 'torch' not in sys.modules"
    assert f"hf-clm {hf_clm.__version__}" in support.finish([sys.executable, "-c", source])


def test_check_loads_no_weights_and_writes_nothing(settings, capsys, monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    assert command("check", settings, "--world_size", "4", "--seed", "7", "--hub_token", "hf_secret") == 0
    output = capsys.readouterr().out
    for part in (
        "7  (--seed)",
        "(run.json, line 1)",
        "2 per device × 1 accumulated × 4 processes",
        "checkpoints",
        "activations",
        "ready",
    ):
        assert part in output
    assert "hf_secret" not in output and not Path("out").exists()
    assert command("check", settings, "--world_size", "3") == 2


@pytest.mark.slow
def test_check_names_flags_that_make_a_run_fit(settings, capsys):
    large = {
        **support.without(settings, "model_name_or_path"),
        "model_type": "llama",
        "config_overrides": "num_hidden_layers=4",
    }
    limits = "--world_size", "8", "--device_memory", "12"
    assert command("check", support.without(large, "global_batch_size"), *limits) == 0
    remedy = capsys.readouterr().out.partition("would make it fit:\n")[2].splitlines()[0].split()
    assert "--fsdp" in remedy
    assert command("check", support.without(large, "global_batch_size"), *limits, *remedy) == 0
    assert "ready" in capsys.readouterr().out


def scores(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *arguments, "--json", "--use_cpu"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("stride", [5, 16])
def test_eval_with_a_stride(stride, text_base, tokenizer, capsys):
    Path("a.txt").write_text(text := " ".join(support.texts(3)))
    ids, model = torch.tensor([[*tokenizer(text)["input_ids"], 0]]), AutoModelForCausalLM.from_pretrained(text_base)
    total = count = reached = 0
    for start in range(0, ids.shape[1], stride):
        window = ids[:, start : start + 16]
        labels = window.masked_fill(torch.arange(start, start + window.shape[1]) < reached, -100)
        if scored := int((labels[:, 1:] != -100).sum()):
            total, count = total + model(window, labels=labels).loss.item() * scored, count + scored
        reached = start + 16
    found = scores(capsys, text_base, "--validation_file", "a.txt", "--block_size", "16", "--stride", str(stride))
    assert found["eval/tokens"] == count and found["eval/perplexity"] == pytest.approx(
        math.exp(total / count), rel=1e-5
    )
    assert not Path("runs").exists()


@pytest.mark.slow_after_first
@pytest.mark.parametrize("given", [{}, {"lora_r": 2}], ids=str)
def test_eval_compares_the_epochs_of_a_run(given, settings, capsys):
    hf_clm.train(settings, **given)
    found = scores(capsys, "out")
    assert [found["models"][f"epoch-{n}"]["eval/loss"] for n in (1, 2)] == pytest.approx(
        logged("out", "eval/loss"), abs=1e-5
    )
    assert found["eval/loss"] == found["models"]["final"]["eval/loss"] and found["best"] in ("epoch-2", "final")


def test_further_metrics(settings):
    Path("hits").mkdir()
    Path("hits/hits.py").write_text("""
import datasets
import evaluate
class Hits(evaluate.Metric):
    def _info(self):
        ids = datasets.Value("int32")
        return evaluate.MetricInfo("", "", datasets.Features({"predictions": ids, "references": ids}))
    def _compute(self, predictions, references):
        return {"hits": sum(p == r for p, r in zip(predictions, references)) / len(references), "seen": len(references)}
""")
    hf_clm.train(settings, eval_metrics=["hits"], learning_rate=0.02)
    assert logged("out", "eval/hits") == logged("out", "eval/accuracy") and logged("out", "eval/seen") == logged(
        "out", "eval/tokens"
    )


def test_samples_leave_the_random_state_alone(text_settings):
    text_settings |= {"config_overrides": "attention_dropout=0.3", "eval_steps": 2}
    hf_clm.train(text_settings, output_dir="quiet")
    hf_clm.train(text_settings, sample_prompts=["the cat", "", "dog " * 100])
    assert support.distance("out", "quiet") == 0
    assert len(support.lines("out", "samples.jsonl")) == 3 * len(logged("out", "eval/loss"))


@pytest.mark.charts
def test_the_report_keeps_text_as_text_and_shows_what_differs(text_settings):
    trap = "<script>alert(1)</script>"
    hf_clm.train(text_settings, run_name="<img src=x>", sample_prompts=[trap])
    hf_clm.train(text_settings, run_name="b", learning_rate=0.0123)
    with open("out/b/metrics.jsonl", "a") as file:
        file.write('{"optimizer_step": 99, "train/loss": null}\n{"optimizer_st')
    assert main(["report", "out/<img src=x>", "out/b"]) == 0
    for page in (Path("report.html").read_text(), Path("out/<img src=x>/report.html").read_text()):
        assert (
            "&lt;script&gt;" in page
            and not re.search(r"<script|<img|src=\"|href=\"http", page)
            and page.count("<svg") == 5
        )
    differing = Path("report.html").read_text().partition("Settings that differ")[2]
    assert "0.0123" in differing and "block_size" not in differing
    assert main(["report", "out"]) == 2


@pytest.mark.charts
def test_the_report_of_a_long_run_is_small():
    support.write_jsonl(
        "long/metrics.jsonl",
        ({"optimizer_step": n, "train/loss": 5 + math.sin(n), "eval/loss": 1 / (n + 1)} for n in range(50_000)),
    )
    assert main(["report", "long"]) == 0
    assert Path("long/report.html").stat().st_size < 200_000
