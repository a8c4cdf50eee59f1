"""too_long, packing: whole and samples without a target, in whole runs."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, TrainerCallback

import hf_clm
from hf_clm import UserError
from hf_clm.checkpoints.state import run_state
from hf_clm.cli import main
from hf_clm.data.sampling import pooled_source
from hf_clm.evaluation import metrics
from tests import support
from tests.support import distance, logged, read, without, write_jsonl

BLOCK_SIZE = 16
# Plain descent shows a gradient's scale, which Adam would hide.
DESCENT = {"optim": "sgd", "lr_scheduler_type": "constant", "learning_rate": 0.5, "max_grad_norm": 0, "weight_decay": 0}


def answered(count, shortest=4, longest=24, answer=3, seed=0):
    """Rows of which only the last tokens are trained on."""
    rows = support.id_rows(count, shortest, longest, seed)
    return [{"input_ids": ids, "labels": [-100] * (len(ids) - answer) + ids[-answer:]} for ids in rows]


def pieces(rows, too_long):
    for row in rows:
        length = len(row["input_ids"])
        starts = {"split": range(0, length, BLOCK_SIZE), "truncate": [0], "drop": [0] * (length <= BLOCK_SIZE)}
        for start in starts[too_long]:
            yield {name: values[start : start + BLOCK_SIZE] for name, values in row.items()}


def mean_loss(model, rows):
    """Each row on its own."""
    total = targets = 0
    for row in rows:
        labels = torch.tensor(row["labels"][1:], dtype=torch.long)
        total += F.cross_entropy(model(torch.tensor([row["input_ids"]])).logits[0, :-1], labels, reduction="sum")
        targets += int((labels != -100).sum())
    return total / max(1, targets)


def chats(lengths):
    turns = [
        [{"role": "user", "content": "the cat " * length}, {"role": "assistant", "content": "sat"}]
        for length in lengths
    ]
    return [{"messages": messages} for messages in turns]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("too_long", "more"),
    [
        ("truncate", {}),
        ("split", {}),
        ("drop", {"fast": False}),
        ("truncate", {"attn_implementation": "eager"}),
    ],
)
def test_whole_blocks_give_the_loss_and_gradient_of_each_row_alone(too_long, more, settings, base):
    # Half of the rows are trained on from their first token, which the row before must not predict.
    rows = answered(20) + [{"input_ids": ids, "labels": ids} for ids in support.id_rows(20, 2, 9, seed=5)]
    file = write_jsonl("rows.jsonl", rows)
    settings |= {"train_file": file, "validation_file": file, "block_size": BLOCK_SIZE, "num_train_epochs": 1}
    settings |= {**DESCENT, "global_batch_size": 64, "dataloader_drop_last": False, "eval_on_start": True}
    trainer = hf_clm.train(settings, packing="whole", too_long=too_long, **more)

    model = AutoModelForCausalLM.from_pretrained(base)
    kept = [piece for piece in pieces(rows, too_long) if set(piece["labels"][1:]) - {-100}]
    loss = mean_loss(model, kept)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert len(trainer.train_dataset) < len(kept) and len({len(row["input_ids"]) for row in trainer.train_dataset}) > 1
    assert logged("out", "train/loss") == pytest.approx([loss.item()], abs=1e-5)
    assert logged("out", "eval/loss")[0] == pytest.approx(loss.item(), abs=1e-5)
    assert distance("out", model.state_dict()) < 1e-6 < distance("out", base)
    (source,) = read("out", "ledger.json")["train"]["sources"]
    tokens = sum(len(piece["input_ids"]) for piece in kept)
    assert logged("out", "train/tokens") == [tokens]
    assert source["tokens"] == tokens + source.get("tokens_lost", 0) + source.get("tokens_without_target", 0)
    assert source["fill"] == tokens / (BLOCK_SIZE * source["samples"])


class TokensSeen(TrainerCallback):
    """The ids that each training pass gave to the model."""

    def __init__(self):
        self.passes = []

    def on_train_begin(self, args, state, control, model, **kwargs):
        model.get_input_embeddings().register_forward_pre_hook(self.record)

    def record(self, module, inputs):
        if module.training:
            self.passes.append(inputs[0].flatten().tolist())


@pytest.fixture
def split_settings(settings):
    """Each row gives three pieces of prompt, all of the id 7, and then one with the answer. A step has two."""
    rows = [
        {"input_ids": [7] * 48 + ids, "labels": [-100] * 48 + ids} for ids in ([10, 11, 12], [20, 21], [30, 31, 32])
    ]
    settings |= {"train_file": write_jsonl("rows.jsonl", rows), "block_size": BLOCK_SIZE, "num_train_epochs": 1}
    settings |= {"global_batch_size": 2, "per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
    return without(settings, "validation_file") | {"lr_scheduler_type": "constant", "cycle_beta1": False}


def plain_loop_on_split_rows(base, file):
    model = AutoModelForCausalLM.from_pretrained(base)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.01)
    samples = list(pieces(support.lines(".", file), "split"))
    for start in range(0, len(samples), 2):
        mean_loss(model, samples[start : start + 2]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("more", "passes"),
    [({}, 6), ({"fast": False, "per_device_train_batch_size": 2}, 6), ({"streaming": True, "max_steps": 6}, 6)],
)
def test_a_piece_without_a_target_keeps_its_place_and_is_not_computed(more, passes, split_settings, base, capsys):
    seen = TokensSeen()
    trainer = hf_clm.train(split_settings | more, callbacks=[seen])
    assert len(seen.passes) == passes and not any(7 in ids for ids in seen.passes)
    assert distance("out", plain_loop_on_split_rows(base, "rows.jsonl")) < 1e-6
    assert logged("out", "train/tokens") == [32, 51, 83, 101, 133, 152]
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(losses) == 3 and all(map(math.isfinite, losses))
    train = read("out", "ledger.json")["train"]
    assert train["samples_not_computed"] == train["sources"][0]["samples_without_target"] == 9
    assert "9 samples, left out of the passes" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("backend", [{}, {"deepspeed": support.zero(3)}], ids=["ddp", "zero3"])
def test_ranks_and_steps_without_a_target_on_two_processes(backend, split_settings, base):
    support.forked(split_settings | backend, 2)
    assert distance("out", plain_loop_on_split_rows(base, "rows.jsonl")) < 1e-5
    assert read("out", "ledger.json")["train"]["samples_not_computed"] == 9


class BegunWithoutTheKey(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        run_state(state).pop("samples_without_target", None)


@pytest.mark.slow
def test_a_run_that_began_by_computing_them_goes_on_so_for_the_sake_of_its_dropout(split_settings):
    support.tiny_model("gpt2", resid_pdrop=0.3).save_pretrained("gpt2")
    split_settings |= {"model_name_or_path": "gpt2", "save_steps": 2, "save_total_limit": 9}
    hf_clm.train(split_settings, output_dir="old", callbacks=[BegunWithoutTheKey()])
    hf_clm.train(split_settings, output_dir="new")
    assert distance("old", "new") > 1e-4
    for run in ("old", "new"):
        hf_clm.train(split_settings, output_dir=f"{run}-resumed", resume_from_checkpoint=f"{run}/checkpoint-2")
        assert distance(run, f"{run}-resumed") == 0


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_a_mixture_of_whole_blocks_resumes_on_two_processes(streaming, settings):
    mix = [{"path": write_jsonl(f"{seed}.jsonl", answered(60, seed=seed)), "weight": seed} for seed in (1, 2)]
    settings |= {"train_file": mix, "packing": "whole", "too_long": "truncate", "block_size": BLOCK_SIZE}
    settings |= {"streaming": streaming, "max_steps": 6, "save_steps": 3} | (
        {"shuffle_buffer": 10} if streaming else {}
    )
    hf_clm.train(settings, output_dir="one")
    support.forked({**settings, "resume_from_checkpoint": "one/checkpoint-3"}, 2)
    assert distance("out", "one") < 1e-5
    assert logged("out", "eval/loss") == pytest.approx(logged("one", "eval/loss"), abs=1e-5)
    sources = read("out", "ledger.json")["train"]["sources"]
    assert sources == read("one", "ledger.json")["train"]["sources"]
    too_long = [sum(len(row["input_ids"]) > BLOCK_SIZE for row in answered(60, seed=seed)) for seed in (1, 2)]
    assert [source["rows_cut"] for source in sources] == too_long


@pytest.mark.slow
def test_too_long_is_part_of_the_identity_unless_it_splits(settings):
    settings |= {"block_size": BLOCK_SIZE, "max_steps": 1, "cache_dir": "cache"}
    identities = []
    for number, change in enumerate([{}, {"too_long": "split"}, {"too_long": "drop"}, {"packing": "whole"}]):
        hf_clm.train(settings, **change, run_name=str(number))
        identities.append(read(f"out/{number}", "run.json")["identity"])
    assert identities[0] == identities[1] and "too_long" not in identities[0]
    assert identities[2] == identities[0] | {"too_long": "drop"}
    assert identities[3] == identities[0] | {"packing": "whole"}
    assert len(list(Path("cache").rglob("*.arrow"))) == 2  # The training and the evaluation file, once each.
    for run_name, change in (("0", {"too_long": "drop"}), ("2", {})):
        with pytest.raises(UserError, match="too_long"):
            hf_clm.train(settings, **change, run_name=run_name)


def prepared(settings, capsys, command="prepare"):
    Path("run.json").write_text(json.dumps(settings))
    assert main([command, "run.json"]) == 0
    return capsys.readouterr()


@pytest.fixture
def chat_settings(text_settings):
    file = write_jsonl("chats.jsonl", chats([1] * 10 + [30] * 2))
    chosen = {"train_file": file, "chat_template": "chatml", "assistant_only_loss": True, "block_size": 64}
    return without(text_settings, "validation_file") | chosen


def test_messages_are_split_with_a_warning_that_counts_the_damage(chat_settings, capsys):
    warning = prepared(chat_settings, capsys).err
    assert "cuts 2 of 12 chats into 4 pieces. Of those, 2 lack the chat's start" in warning
    assert "2 have no target" in warning and "set too_long to truncate or drop" in warning
    assert "warning" not in prepared(chat_settings | {"too_long": "split"}, capsys).err

    write_jsonl("chats.jsonl", chats([1] * 12))
    prepared(chat_settings, capsys)
    length = read("out", "ledger.json")["train"]["tokens"] // 12
    # Each block's end falls one token later into a chat than the one before.
    warning = prepared(chat_settings | {"packing": True, "block_size": length + 1}, capsys).err
    assert "cuts 11 of 12 chats. Of the blocks, 11 may begin mid-turn" in warning
    assert "Set packing: whole" in warning


@pytest.mark.parametrize(
    "row_of",
    [
        lambda asked, told: {"prompt": asked, "completion": told},
        lambda asked, told: {"instruction": asked, "output": told},
        lambda asked, told: {"conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": told}]},
    ],
    ids=["prompt", "instruction", "conversations"],
)
def test_the_other_shapes_are_truncated(row_of, chat_settings, capsys):
    write_jsonl("chats.jsonl", [row_of("the cat", " sat" * words) for words in [1] * 10 + [90]])
    output = prepared(without(chat_settings, "assistant_only_loss"), capsys)
    assert "1 of 11 rows truncated to 64" in output.out and "warning" not in output.err
    assert read("out", "ledger.json")["train"]["sources"][0]["too_long"] == "truncate"


def test_the_plan_shows_the_targets_the_fill_and_the_losses(settings, capsys):
    rows = answered(6, 8, 8, answer=2) + answered(2, 20, 20, answer=8) + answered(1, 30, 30, answer=5)
    settings = without(settings, "validation_file") | {"train_file": write_jsonl("rows.jsonl", rows)}
    settings |= {"block_size": BLOCK_SIZE, "packing": "whole", "too_long": "truncate", "global_batch_size": 2}
    plan = prepared(settings, capsys).out
    assert "packed whole into blocks of 16, 100.0% full" in plan and "25.0% of the tokens are targets" in plan
    assert "3 of 9 rows truncated to 16: 22 tokens lost, 13 of them targets" in plan
    assert "1 sample skipped for having no target" in plan
    assert "no row is longer than 30 (too_long: truncate)" in prepared(settings | {"block_size": 30}, capsys).out

    plan = prepared(settings | {"streaming": True, "max_steps": 2}, capsys, "check").out
    assert "about 25.0% of the tokens are targets (an estimate from the first" in plan
    assert "3 of the first 9 rows truncated to 16: 22 tokens lost" in plan


def test_held_out_rows_are_fitted_and_counted_too(settings, capsys):
    settings = without(settings, "validation_file") | {"validation_split_percentage": 30, "too_long": "drop"}
    prepared(settings | {"block_size": 12}, capsys)
    ledger = read("out", "ledger.json")
    (train,), (held,) = ledger["train"]["sources"], ledger["eval"]["sources"]
    assert train["rows_cut"] + held["rows_cut"] == sum(len(row) > 12 for row in support.id_rows(50))
    assert held["samples"] == held["documents"] - held["rows_cut"] < 15


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("too_long", "message"),
    [
        ("drop", "no row is left, since too_long: drop removes the 8 rows longer than block_size 16"),
        ("truncate", "every row is truncated to block_size 16 before its first"),
        ("split", "no sample has a target at block_size 16"),
    ],
)
def test_data_without_any_target_is_refused(too_long, message, streaming, settings):
    file = write_jsonl("long.jsonl", answered(8, 17, 17, answer=1))
    settings |= {"block_size": BLOCK_SIZE, "too_long": too_long, "max_steps": 2, "streaming": streaming}
    for key in ("train_file", "validation_file"):
        with pytest.raises(UserError, match=f"long.jsonl: .*{message}"):
            hf_clm.train(settings | {key: file})


class GivenOnce(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


@pytest.mark.slow
def test_an_iterable_is_packed_as_its_file_and_not_searched_to_its_end_for_a_sample(settings, monkeypatch):
    rows = answered(60)
    settings = without(settings, "train_file", "validation_file") | {"streaming": True, "max_steps": 2}
    settings |= {"packing": "whole", "too_long": "drop", "block_size": BLOCK_SIZE}
    hf_clm.train(settings, train_dataset=GivenOnce(rows))
    hf_clm.train(settings, train_file=write_jsonl("rows.jsonl", rows), output_dir="file")
    assert distance("out", "file") == 0

    monkeypatch.setattr(pooled_source, "_MOST_ROWS_BEFORE_A_SAMPLE", 10)
    all_too_long = GivenOnce(answered(1, 20, 20) * 100_000)
    with pytest.raises(UserError, match="no row is left"):
        hf_clm.train(settings, train_dataset=all_too_long, output_dir="endless")
    assert next(all_too_long.rows, None)


def test_a_metric_gets_each_row_of_a_block_on_its_own(settings, monkeypatch):
    fed = []
    monkeypatch.setattr(metrics, "load_modules", lambda names: dict.fromkeys(names))
    monkeypatch.setattr(metrics, "feed", lambda module, rows, tokenizer: fed.extend(true.tolist() for _, true in rows))
    monkeypatch.setattr(metrics, "results_of", lambda name, module: {})
    rows = answered(9, longest=12)
    settings |= {"validation_file": write_jsonl("held.jsonl", rows), "packing": "whole", "block_size": 24}
    hf_clm.train(settings, eval_metrics=["exact"], max_steps=1)
    assert sorted(fed) == sorted(row["input_ids"][-3:] for row in rows)


def test_the_report_tells_of_long_rows_and_opens_a_ledger_that_does_not(settings):
    hf_clm.train(settings, too_long="drop", block_size=12, max_steps=1)
    dropped = sum(len(row) > 12 for row in support.id_rows(50))
    assert f"(too_long: drop): {dropped}." in Path("out/report.html").read_text()
    shutil.copytree(next(support.ROOT.glob("tests/release/stopped-by-5deee84/runs/*")), "old")
    assert main(["report", "old"]) == 0
    assert "files left out" in Path("old/report.html").read_text()


@pytest.mark.slow
def test_eval_scores_rows_as_too_long_leaves_them(base, capsys):
    rows = answered(12, longest=40)
    model = AutoModelForCausalLM.from_pretrained(base)
    command = ["eval", base, "--validation_file", write_jsonl("rows.jsonl", rows), "--block_size", "16", "--json"]
    for too_long, packing in (("split", "false"), ("truncate", "false"), ("drop", "whole")):
        assert main([*command, "--too_long", too_long, "--packing", packing]) == 0
        loss = json.loads(capsys.readouterr().out)["eval/loss"]
        assert loss == pytest.approx(mean_loss(model, pieces(rows, too_long)).item(), abs=1e-5)

    assert main([*command, "--stride", "8", "--packing", "whole"]) == 0
    assert json.loads(capsys.readouterr().out)["eval/tokens"] == 3 * len(rows)
    assert main([*command, "--stride", "8", "--too_long", "drop"]) != 0
    assert "takes no too_long: drop" in capsys.readouterr().err
