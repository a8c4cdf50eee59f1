"""hf-clm eval --worst."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import hf_clm
from hf_clm.cli import main
from hf_clm.system import sweep_record
from tests import support
from tests.commands.test_eval import scores
from tests.commands.test_inspect_run import with_gaps

ROWS = support.id_rows(14, 3, 40, seed=2)


def token_losses(model, ids):
    ids = torch.tensor(ids)
    with torch.no_grad():
        return F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none").tolist()


def in_pieces(model, rows):
    return [
        [loss for start in range(0, len(row), 16) for loss in token_losses(model, row[start : start + 16])]
        for row in rows
    ]


def truncated(model, rows):
    return [token_losses(model, row[:16]) for row in rows]


def in_windows(model, rows):
    losses = truncated(model, rows)
    for row, of_row in zip(rows, losses, strict=True):
        for start in range(8, len(row) - 8, 8):
            of_row += token_losses(model, row[start : start + 16])[7:]
    return losses


def joined(model, rows):
    tokens = [(number, token) for number, row in enumerate(rows) for token in (row if row[-1] == 2 else [*row, 2])]
    losses = [[] for _ in rows]
    for start in range(0, len(tokens), 16):
        numbers, ids = zip(*tokens[start : start + 16], strict=True)
        for number, loss in zip(numbers[1:], token_losses(model, ids), strict=True):
            losses[number].append(loss)
    return losses


def assert_worst(found, model, oracle, count):
    losses = oracle(AutoModelForCausalLM.from_pretrained(model).eval(), ROWS)
    lines = Path("a.jsonl").read_text().split("\n")
    expected = [
        (sum(of_row) / len(of_row), len(of_row), lines.index(json.dumps({"input_ids": row})) + 1)
        for row, of_row in zip(ROWS, losses, strict=True)
    ]
    assert [(each["loss"], each["targets"], each["row"]) for each in found["worst"]] == [
        (pytest.approx(loss, abs=1e-5), targets, line) for loss, targets, line in sorted(expected, reverse=True)[:count]
    ]


@pytest.mark.parametrize(
    ("flags", "oracle"),
    [
        ("", in_pieces),
        ("--packing whole --too_long truncate", truncated),
        ("--packing true", joined),
        ("--stride 8 --fast false", in_windows),
    ],
)
def test_a_documents_loss_is_that_of_all_its_tokens(flags, oracle, base, capsys):
    data = ["--validation_file", with_gaps("a.jsonl", ROWS), "--block_size", "16", *flags.split()]
    found = scores(capsys, base, *data, "--worst", "99")
    assert_worst(found, base, oracle, count=99)
    assert found["eval/tokens"] == sum(each["targets"] for each in found["worst"])


@pytest.mark.slow
def test_on_two_processes(base):
    source = f"""
from hf_clm.cli import main
flags = "--validation_file a.jsonl --block_size 16 --per_device_eval_batch_size 3 --worst 5 --use_cpu --json"
sys.exit(main(["eval", {base!r}, *flags.split()]))
"""
    with_gaps("a.jsonl", ROWS)
    (printed,) = [line for line in support.forked({}, 2, support.script(source)).splitlines() if line.startswith("{")]
    assert_worst(json.loads(printed), base, in_pieces, count=5)


def test_a_runs_latest_model_from_another_directory(settings, base, capsys, monkeypatch, tmp_path):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    shutil.copytree(base, "base")
    settings |= {"model_name_or_path": "base", "validation_file": with_gaps("a.jsonl", ROWS), "output_dir": "out"}
    hf_clm.train(settings, lora_r=2, block_size=16, num_train_epochs=1)
    monkeypatch.chdir(tmp_path)
    found = scores(capsys, "project/out", "--worst", "4")
    assert {each["file"] for each in found["worst"]} == {str(tmp_path / "project/a.jsonl")}
    shutil.copy("project/a.jsonl", "a.jsonl")
    assert_worst(found, "project/out", in_pieces, count=4)

    for flags in (["--validation_file", '{"mine": "a.jsonl"}'], ["--validation_file.mine", "a.jsonl"]):
        named = scores(capsys, "project/out/epoch-1", "--worst", "4", *flags)
        assert {(each["eval_set"], each["file"]) for each in named["worst"]} == {("mine", str(tmp_path / "a.jsonl"))}


def test_what_only_looks_like_a_run_is_named(settings, capsys):
    hf_clm.train(settings, max_steps=1)
    Path("rates").mkdir()
    sweep_record.write(Path("rates"), sweep_record.SweepRecord("eval/loss", greater_is_better=False, keys=[]))
    errors = {"out/checkpoint-9": "The run holds checkpoint-1", "rates": "Give one of its trials"}
    for command, flag in [("eval", "--worst"), ("inspect", "--step")]:
        for path, error in errors.items():
            assert main([command, path, flag, "1"]) == 2
            assert error in capsys.readouterr().err
    assert main(["eval", "otu", "--worst", "1"]) == 2
    assert "otu is no run folder" in capsys.readouterr().err


def test_chats_of_several_sets_are_listed_by_their_answers(text_base, capsys):
    def chat(answer):
        return {"messages": [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": answer}]}

    support.write_jsonl("a.jsonl", [{"messages": [{"role": "user", "content": "no answer"}]}, chat("a\x1b[2J\ndog")])
    support.write_jsonl("b.jsonl", [chat("the bird")])
    flags = ["--chat_template", "chatml", "--assistant_only_loss", "--use_cpu", "--worst", "5"]
    assert main(["eval", text_base, "--validation_file", '{"one": "a.jsonl", "two": "b.jsonl"}', *flags]) == 0
    listed = {line.split(maxsplit=2)[2] for line in capsys.readouterr().out.splitlines()[-2:]}
    assert listed == {
        "one  a.jsonl, line 2  a\\x1b[2J↵dog<|endoftext|>",
        "two  b.jsonl, line 1  the bird<|endoftext|>",
    }
    assert main(["eval", text_base, "--validation_file", "a.jsonl", "--worst", "0"]) == 2
