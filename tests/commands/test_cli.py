"""The command itself, its errors, and what a run reports beside its losses."""

import json
import re
import sys
from pathlib import Path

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
        assert error.count("hf-clm: error:") == 1, error
        assert re.search(message, error), error
    assert support.contents("out") == before


def test_help_puts_the_common_keys_first(capsys):
    assert main(["train", "--help"]) == 0
    flags = re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE)
    assert {"model_name_or_path", "train_file", "learning_rate"} <= set(flags[:12])
    assert "dataloader_pin_memory" in flags


def test_help_and_version_import_nothing_heavy():
    source = """
import sys
from hf_clm.cli import main
main(["--help"])
main(["--version"])
assert "torch" not in sys.modules
"""
    assert f"hf-clm {hf_clm.__version__}" in support.finish([sys.executable, "-c", source])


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
    assert logged("out", "eval/hits") == logged("out", "eval/accuracy")
    assert logged("out", "eval/seen") == logged("out", "eval/tokens")


def test_samples_leave_the_random_state_alone(text_settings):
    text_settings |= {"config_overrides": "attention_dropout=0.3", "eval_steps": 2}
    hf_clm.train(text_settings, output_dir="quiet")
    hf_clm.train(text_settings, sample_prompts=["the cat", "", "dog " * 100])
    assert support.distance("out", "quiet") == 0
    assert len(support.lines("out", "samples.jsonl")) == 3 * len(logged("out", "eval/loss"))
