"""Token files in whole runs and commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import hf_clm
from hf_clm import UserError
from hf_clm.cli import main
from hf_clm.data.token_files import survey
from tests import support
from tests.checkpoints.test_resume import killed
from tests.data.token_files import files
from tests.data.token_files.files import joined, prepared
from tests.support import distance, logged, read, without, write_jsonl

ROWS = files.documents(60)
HELD = files.documents(6, seed=1)


@pytest.fixture
def settings(settings):
    return without(settings, "validation_file") | {"train_file": files.megatron("d/a", ROWS), "block_size": 16}


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(survey, "_MOST_BYTES_READ_WHOLE", 0)
    monkeypatch.setattr(survey, "_STRETCHES", 2)
    monkeypatch.setattr(survey, "_STRETCH_BYTES", 16)


def printed_json(capsys, *arguments):
    capsys.readouterr()
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


WAYS_OF_CUTTING = [
    {"packing": True},
    {"packing": False},
    {"packing": "whole"},
    {"packing": True, "isolate_documents": True},
    {"packing": True, "too_long": "drop"},
    {"packing": False, "too_long": "truncate"},
    {"packing": True, "validation_split_percentage": 20},
    {"packing": False, "validation_split_percentage": 20, "max_train_samples": 9},
]


@pytest.mark.parametrize("options", WAYS_OF_CUTTING, ids=str)
def test_the_samples_are_those_of_the_same_ids_as_rows(options, as_if_large):
    def contents(samples):
        return [{key: value.tolist() for key, value in samples[index].items()} for index in range(len(samples))]

    paths = [files.megatron("a", ROWS[:20]), files.flat("b.bin", ROWS[20:45]), files.llm_c("c.bin", ROWS[45:])]
    ours = prepared(paths, token_dtype="uint16", block_size=16, **options)
    of_rows = prepared(write_jsonl("rows.jsonl", ROWS), block_size=16, **options)
    assert contents(ours.train) == contents(of_rows.train)
    assert contents(ours.eval_dataset or []) == contents(of_rows.eval_dataset or [])
    for key in ("tokens", "samples", "rows_cut", "tokens_lost", "held_out_tokens"):
        assert files.entry_of(ours).get(key) == files.entry_of(of_rows).get(key)


def test_evaluation_documents_that_are_also_trained_on_are_counted():
    data = prepared(files.megatron("a", ROWS), validation_file=files.npy("b.npy", joined(HELD + ROWS[:3])))
    assert data.ledger["eval"]["sources"][0]["also_in_train"] == 3


@pytest.mark.slow
def test_a_mixture_trains_to_the_weights_of_the_same_ids_as_rows(settings):
    other = write_jsonl("other.jsonl", support.id_rows(20, seed=3))
    settings |= {"packing": True, "max_steps": 5}

    def train(folder, first, second, held):
        mixture = [{"path": first, "weight": 2}, second | {"weight": 1}, {"path": other, "weight": 1}]
        hf_clm.train(settings, output_dir=folder, train_file=mixture, validation_file=held)

    flat = {"path": files.flat("b.bin", ROWS[:30], "uint32"), "token_dtype": "uint32"}
    train("files", "d/a", flat, files.llm_c("held.bin", HELD))
    as_rows = {"path": write_jsonl("b.jsonl", ROWS[:30])}
    train("rows", write_jsonl("a.jsonl", ROWS), as_rows, write_jsonl("held.jsonl", HELD))
    assert distance("files", "rows") == 0
    assert logged("files", "eval/loss") == logged("rows", "eval/loss")


@pytest.mark.slow
def test_a_run_continues_on_moved_files_but_not_on_changed_ones(settings):
    settings |= {"save_steps": 2, "num_train_epochs": 1}
    before = support.contents("d")
    hf_clm.train(settings, output_dir="straight", cache_dir="cache")
    assert support.contents("d") == before and not list(Path("cache").rglob("*.arrow"))
    assert read("straight", "ledger.json")["train"]["tokens"] == len(joined(ROWS))

    killed(settings, 3)
    shutil.copytree("d", "copy", copy_function=shutil.copyfile)
    files.megatron("d/a", [[*ROWS[0][:-2], 96, files.END], *ROWS[1:]])
    with pytest.raises(UserError, match="training data"):
        hf_clm.train(settings)
    hf_clm.train(settings, train_file="copy/a.idx")
    assert distance("out", "straight") == 0


@pytest.mark.slow
def test_two_processes_with_workers_resume_to_the_same_weights(settings):
    settings |= {"save_steps": 2, "num_train_epochs": 1, "isolate_documents": True}
    hf_clm.train(settings, output_dir="straight")
    killed(settings, 3)
    support.forked(settings | {"dataloader_num_workers": 1}, processes=2)
    assert distance("out", "straight") < 1e-5


@pytest.mark.slow_after_first
@pytest.mark.parametrize("workers", [0, 1])
def test_a_wrong_id_that_the_spot_check_misses_stops_the_run_before_it_is_trained_on(workers, settings, as_if_large):
    ids = joined(ROWS)
    ids[8 * 16 * 2 + 5] = 97
    settings |= {"train_file": files.npy("a.npy", ids), "train_sampling_strategy": "sequential"}
    with pytest.raises(UserError, match=r"^a\.npy, token 262 \(at byte 2216\): token id 97 is outside"):
        hf_clm.train(settings, dataloader_num_workers=workers)
    assert len(logged("out", "train/loss")) == 2


def test_one_that_it_finds_is_reported_before_the_weights_load(settings, as_if_large, monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    files.megatron("d/a", [*ROWS, [5, 97]])
    with pytest.raises(UserError, match="in document 61: token id 97 is outside"):
        hf_clm.train(settings)


@pytest.mark.slow
def test_inspect_eval_and_check(settings, capsys):
    settings |= {"validation_file": files.flat("held.bin", HELD), "token_dtype": "uint16", "packing": False}
    hf_clm.train(settings, max_steps=2, block_size=32)

    for sample in printed_json(capsys, "inspect", "out", "--step", "2")["samples"]:
        (row,) = sample["rows"]
        assert (row["file"], row["unit"]) == ("d/a.bin", "document") and sample["input_ids"] == ROWS[row["row"] - 1]

    scores = printed_json(capsys, "eval", "out", "--worst", "1", "--use_cpu")
    assert scores["eval/loss"] == pytest.approx(support.mean_loss("out", HELD), abs=1e-5)
    losses = [support.mean_loss("out", [row]) for row in HELD]
    assert (scores["worst"][0]["file"], scores["worst"][0]["row"]) == ("held.bin", np.argmax(losses) + 1)
    # The run's token_dtype says nothing about another file.
    other = printed_json(capsys, "eval", "out", "--validation_file", files.npy("b.npy", joined(HELD)), "--use_cpu")
    assert other["eval/loss"] == scores["eval/loss"]

    Path("run.json").write_text(json.dumps(settings | {"output_dir": "checked"}))
    assert main(["check", "run.json"]) == 0
    assert "1 token file (Megatron, uint16), read in place" in capsys.readouterr().out


@pytest.mark.slow
def test_a_branch_that_isolates_documents_goes_on_with_unseen_tokens(settings, as_if_large, capsys):
    settings |= {"train_file": files.llm_c("a.bin", ROWS), "save_steps": 2}
    hf_clm.train(settings, max_steps=2)
    hf_clm.train(settings, output_dir="branch", branch_from="out/checkpoint-2", max_steps=4, isolate_documents=True)
    indices = []
    for folder, step in (("out", 1), ("out", 2), ("branch", 3), ("branch", 4)):
        indices += [each["index"] for each in printed_json(capsys, "inspect", folder, "--step", str(step))["samples"]]
    assert len(set(indices)) == 32


def test_another_end_of_text_id_is_other_data_only_where_documents_count():
    files.llm_c("a.bin", ROWS)
    other = support.tiny_config("llama", eos_token_id=5)
    assert prepared("a.bin").identity == prepared("a.bin", config=other).identity
    assert prepared("a.bin", packing=False).identity != prepared("a.bin", packing=False, config=other).identity


def test_there_is_nothing_to_prepare(settings, capsys):
    Path("run.json").write_text(json.dumps(settings))
    assert main(["prepare", "run.json"]) == 0
    assert f"{len(joined(ROWS))} tokens in 60 documents" in capsys.readouterr().out
    assert main(["prepare", "run.json", "--to", "corpus"]) == 2
    assert "d/a is tokens already" in capsys.readouterr().err and not Path("corpus").exists()
