"""A run must agree with the tokenizer and the options that made its corpus."""

import json
import shutil
from pathlib import Path

import pytest

from hf_clm.errors import UserError
from hf_clm.model.tokenizer import CHATML, from_bpe, train_bpe
from tests import support
from tests.data.prepared import corpora
from tests.data.prepared.corpora import facts_of, job_of, on_corpus, prepared


def from_scratch(run):
    tiny = {"n_layer": 1, "n_embd": 16, "n_head": 2}
    return support.without(run, "model_name_or_path") | {"model_type": "gpt2", "config_overrides": tiny}


def edited(folder, to, change):
    shutil.copytree(folder, to)
    stored = support.read(to, "tokenizer.json")
    change(stored)
    Path(to, "tokenizer.json").write_text(json.dumps(stored))
    return to


def test_another_tokenizer_is_refused_with_how_it_differs(run, text_base):
    prepared(run)
    from_bpe(train_bpe(support.texts(50, seed=5), 280)).save_pretrained("smaller")

    def swap(stored):
        vocabulary = stored["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]

    differences = {
        "smaller": "has 300 tokens, and this one 280",
        edited(text_base, "swapped", swap): r"token \d+ is 'a' in the corpus's, and 'b' in this one",
        edited(text_base, "unmerged", lambda stored: stored["model"]["merges"].pop()): "differ in their merges",
        edited(text_base, "lower", lambda stored: stored.update(normalizer={"type": "Lowercase"})): "their normalizer",
    }
    for name, how in differences.items():
        with pytest.raises(UserError, match=f"another tokenizer than that of {name}: .*{how}.*corpus/tokenizer"):
            job_of(on_corpus(run) | {"tokenizer_name": name})
    with pytest.raises(UserError, match="lacks '<new>'"):
        job_of(on_corpus(run) | {"add_tokens": ["<new>"]})


def test_the_same_tokenizer_is_accepted_under_any_name(run, text_base):
    prepared(run)
    expected = facts_of(run)[1]
    rewritten = edited(text_base, "rewritten", lambda stored: stored["pre_tokenizer"].update(trim_offsets=False))
    for name in ("corpus/tokenizer", rewritten):
        assert facts_of(on_corpus(run) | {"tokenizer_name": name})[1] == expected


def test_the_error_names_the_options_that_make_the_tokenizer_fit(run):
    changes = {"add_tokens": ["<end>"], "eos_token": "<end>"}
    prepared(run | changes)
    assert facts_of(on_corpus(run | changes)) == facts_of(run | changes)
    with pytest.raises(UserError, match=r'Set add_tokens: \["<end>"\]'):
        job_of(on_corpus(run))
    with pytest.raises(UserError, match='Set eos_token: "<end>"'):
        job_of(on_corpus(run) | {"add_tokens": ["<end>"]})


@pytest.mark.parametrize("key", ["tokenizer_name", "train_tokenizer_vocab_size"])
def test_a_model_from_scratch_takes_the_corpuss_tokenizer(run, text_base, key):
    run = from_scratch(run)
    made_with = {key: text_base if key == "tokenizer_name" else 2000}
    prepared(run | made_with)
    ours, theirs = job_of(on_corpus(run)), job_of(run | made_with)
    assert ours.model.tokenizer.get_vocab() == theirs.model.tokenizer.get_vocab()
    assert ours.model.config.to_dict() == theirs.model.config.to_dict()
    assert ours.data.identity == theirs.data.identity
    with pytest.raises(UserError, match="train_tokenizer_vocab_size is 290, but corpus was prepared with"):
        job_of(on_corpus(run) | {"train_tokenizer_vocab_size": 290})


def test_the_chat_template_is_the_corpuss(run):
    run |= {"train_file": support.write_jsonl("chats.jsonl", corpora.chats(8)), "block_size": 64}
    prepared(run | {"chat_template": "chatml", "assistant_only_loss": True})
    job = job_of(on_corpus(run))
    assert job.model.tokenizer.chat_template == CHATML
    assert job.data.trains_on_chats
    assert job.data.ledger["train"]["sources"][0]["trained_on"] == "the answers"

    Path("other.jinja").write_text(CHATML + " ")
    differing = {
        "chat_template": "other.jinja",
        "assistant_only_loss": False,
        "chat_template_kwargs": {"enable_thinking": False},
        "text_column": "turns",
        "recipe": "trl",
    }
    for key, value in differing.items():
        with pytest.raises(UserError, match=f"{key} .* corpus was prepared .* Remove {key}"):
            job_of(on_corpus(run) | {key: value})


def test_only_training_data_replaces_a_models_own_template(run, text_base, capsys):
    run |= {"train_file": support.write_jsonl("chats.jsonl", corpora.chats(8)), "block_size": 64}
    prepared(run | {"chat_template": "chatml"})
    shutil.copytree(text_base, "chat-model")
    Path("chat-model/chat_template.jinja").write_text(CHATML + " ")
    run["model_name_or_path"] = "chat-model"
    assert job_of(on_corpus(run)).model.tokenizer.chat_template == CHATML
    assert "takes the chat template of corpus" in "".join(capsys.readouterr())
    with pytest.raises(UserError, match="another chat template than the model's"):
        job_of(run | {"validation_file": "corpus"})


def test_options_that_would_make_other_tokens_are_refused_by_name(run):
    run["train_file"] = support.write_jsonl("rows.jsonl", [*corpora.instructions(8), {"instruction": 1}])
    prepared(run | {"prompt_format": "Q: {instruction}", "skip_bad_rows": True})
    assert job_of(on_corpus(run)).data.ledger["train"]["skipped_by_reason"] == {"bad_row": 1}
    differing = {
        "prompt_format": "{instruction}",
        "completion_only_loss": False,
        "columns": {"instruction": "question", "output": "answer"},
        "skip_bad_rows": False,
    }
    for key, value in differing.items():
        with pytest.raises(UserError, match=f"{key} is .* corpus was prepared .* Remove {key}"):
            job_of(on_corpus(run) | {key: value})


def test_a_column_may_be_meant_for_another_source(run):
    prepared(run)
    support.write_jsonl("held.jsonl", [{"body": text} for text in support.texts(3)])
    job = job_of(on_corpus(run) | {"validation_file": "held.jsonl", "text_column": "body"})
    assert job.data.ledger["eval"]["documents"] == 3
