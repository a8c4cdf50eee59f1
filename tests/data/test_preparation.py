"""Data options in whole runs."""

import json
import math
from pathlib import Path

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_clm
from hf_clm import UserError
from hf_clm.cli import main
from tests import support
from tests.support import distance, logged, read, without, write_jsonl

END_OF_TEXT = 2  # In the tiny model that has no tokenizer.
CHATS = [
    {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]}
    for a, b in [("the cat", "sat"), ("a dog", "ran")] * 8
]


def test_packed_text_is_all_counted_and_all_scored(text_settings, tokenizer):
    hf_clm.train(text_settings)
    held = [token for text in support.texts(6, seed=1) for token in (*tokenizer(text)["input_ids"], 0)]
    assert len(held) % 32 > 1
    blocks = [held[at : at + 32] for at in range(0, len(held), 32)]
    loss = support.mean_loss("out", blocks)
    assert logged("out", "eval/loss") == pytest.approx([loss], abs=1e-5)
    spelled = sum(len(tokenizer.convert_ids_to_tokens(token)) for block in blocks for token in block[1:] if token)
    bits = loss * (len(held) - len(blocks)) / math.log(2)  # A block's first token is not predicted.
    assert logged("out", "eval/bits_per_byte") == pytest.approx([bits / spelled], rel=1e-5)
    ledger = read("out", "ledger.json")
    assert ledger["eval"]["tokens"] == len(held)
    left_over = ledger["train"]["left_over_tokens_by_epoch"][0]
    assert ledger["train"]["tokens"] == logged("out", "train/tokens")[-1] + left_over
    assert AutoTokenizer.from_pretrained("out/epoch-1").get_vocab() == tokenizer.get_vocab()


def test_another_block_size_or_packing_tokenizes_nothing_again(text_settings):
    changes = [{}, {"block_size": 16}, {"packing": False}, {"packing": True, "isolate_documents": True}]
    for number, change in enumerate(changes):
        hf_clm.train(text_settings, **change, cache_dir="cache", max_steps=1, run_name=str(number))
        assert len(list(Path("cache").rglob("*.arrow"))) == 2


def test_isolated_evaluation_is_that_of_each_document_alone(settings):
    hf_clm.train(settings, packing=True, isolate_documents=True, block_size=64, global_batch_size=2, max_eval_samples=1)
    room = 64
    in_first_block = []
    for row in support.id_rows(7, seed=1):
        document = row if row[-1] == END_OF_TEXT else [*row, END_OF_TEXT]
        in_first_block.append(document[:room])
        room -= len(in_first_block[-1])
    alone = [document for document in in_first_block if len(document) > 1]
    assert logged("out", "eval/loss")[-1] == pytest.approx(support.mean_loss("out", alone), abs=1e-5)


def test_a_long_row_is_split_and_not_cut_short(settings):
    hf_clm.train(settings, train_file=write_jsonl("long.jsonl", support.id_rows(4, 100, 100)), num_train_epochs=1)
    assert logged("out", "train/tokens") == [400]


def test_mixing_named_sets_and_overlap(text_settings, capsys):
    small = write_jsonl("small.jsonl", [{"text": text} for text in support.texts(4, seed=1)])
    mix = [
        {"path": text_settings["train_file"], "weight": 1, "name": "web"},
        {"path": small, "weight": 1, "name": "own"},
    ]
    hf_clm.train(text_settings, train_file=mix, validation_file={"a": small, "a_b": text_settings["validation_file"]})
    output = capsys.readouterr()
    assert "50.0% of the tokens; read" in output.out and "4 of the 6 evaluation documents" in output.err
    last = support.lines("out")[-1]
    assert last["eval/loss"] == pytest.approx(
        sum(last[f"eval/{n}/loss"] * last[f"eval/{n}/tokens"] for n in ("a", "a_b")) / last["eval/tokens"]
    )


def test_five_percent_is_held_out_only_when_evaluation_is_asked_for(text_settings):
    given_and_held_out = [
        ({}, 0),
        ({"eval_steps": 5}, 2),
        ({"do_train": True, "do_eval": True}, 2),
        ({"validation_split_percentage": 25}, 10),
    ]
    for seed, (given, held_out) in enumerate(given_and_held_out):
        hf_clm.train(without(text_settings, "validation_file"), **given, run_name=str(seed), seed=seed, max_steps=1)
        ledger = read(f"out/{seed}", "ledger.json")
        assert ledger["train"]["documents"] == 40 - held_out
        assert ledger["eval"]["documents"] == held_out
    assert read("out/1", "ledger.json")["eval"] == read("out/2", "ledger.json")["eval"]


@pytest.mark.parametrize("streaming", [False, True])
def test_dataset_name(streaming, text_settings):
    for split, key in (("train", "train_file"), ("validation", "validation_file")):
        datasets.Dataset.from_json(text_settings[key]).to_parquet(f"set/{split}.parquet")
    given = {"streaming": streaming, "max_steps": 9, "shuffle_buffer": 20, "save_steps": 4}
    hf_clm.train(text_settings, output_dir="files", **given)
    named = {
        **without(text_settings, "train_file", "validation_file"),
        "dataset_name": str(Path("set").absolute()),
        **given,
    }
    hf_clm.train(named)
    hf_clm.train(named, output_dir="resumed", resume_from_checkpoint="out/checkpoint-8")
    assert distance("out", "files") == distance("resumed", "files") == 0
    assert logged("out", "eval/loss") == logged("files", "eval/loss")
    assert read("out", "ledger.json")["train"]["documents"] == 40


@pytest.mark.slow
def test_streaming_rows_of_unequal_length_on_two_processes(settings):
    mix = [{"path": settings["train_file"], "weight": 2}, {"path": settings["validation_file"], "weight": 1}]
    settings |= {"streaming": True, "max_steps": 10, "shuffle_buffer": 12, "train_file": mix, "save_steps": 5}
    hf_clm.train(settings, output_dir="one")
    support.forked({**settings, "resume_from_checkpoint": "one/checkpoint-5"}, 2)
    assert distance("out", "one") < 1e-5


def test_assistant_only_loss(text_settings, tokenizer):
    chats = write_jsonl("chats.jsonl", CHATS)
    text_settings |= {"train_file": chats, "validation_file": chats, "block_size": 64}
    with pytest.raises(UserError, match="has no chat template"):
        hf_clm.train(text_settings)
    hf_clm.train(text_settings, chat_template="chatml", assistant_only_loss=True, sample_prompts=["the cat"])
    model = AutoModelForCausalLM.from_pretrained("out")
    saved = AutoTokenizer.from_pretrained("out")
    total = count = 0
    for chat in CHATS:
        prompt = saved.apply_chat_template(chat["messages"][:1], add_generation_prompt=True)["input_ids"]
        answer = [*tokenizer(chat["messages"][1]["content"])["input_ids"], 0]
        labels = [-100] * len(prompt) + answer
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([labels])).loss
        total += loss.item() * len(answer)
        count += len(answer)
    assert logged("out", "eval/loss") == pytest.approx([total / count], abs=1e-5)


def test_a_tokenizer_trained_on_the_corpus(text_settings):
    scratch = {
        **without(text_settings, "model_name_or_path"),
        "model_type": "gpt2",
        "train_tokenizer_vocab_size": 280,
        "config_overrides": "n_layer=1,n_embd=16,n_head=2",
    }
    hf_clm.train(scratch, cache_dir="one")
    hf_clm.train(scratch, cache_dir="another", output_dir="again")
    saved = AutoTokenizer.from_pretrained("out")
    config = read("out", "config.json")
    assert len(saved) == config["vocab_size"] == 280 and config["eos_token_id"] == saved.eos_token_id
    assert saved.decode(saved("naïve 😀")["input_ids"]) == "naïve 😀"
    assert distance("out", "again") == 0


def test_prepare_loads_no_weights(text_settings, capsys, monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    Path("run.json").write_text(json.dumps(text_settings))
    assert main(["prepare", "run.json", "--cache_dir", "cache"]) == 0
    assert support.texts(1)[0][:20] in capsys.readouterr().out
    assert read("out", "ledger.json")["train"]["documents"] == 40
    monkeypatch.undo()
