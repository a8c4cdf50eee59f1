"""add_tokens and eos_token: the tokenizer, the rows that the tokens start with, and what trains and saves them."""

import copy

import peft
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, TrainerCallback, set_seed

import hf_clm
from hf_clm.config.settings import from_python
from hf_clm.job.preparing import prepare_job
from tests import support
from tests.model.adapters import assert_exports_agree, assert_same, load, logits, plain_steps, saved_base, short_run

NEW = ["<call>", "birdlog"]
SIZE = len(support.tiny_tokenizer())
ROWS = [[*row[:3], SIZE, *row[3:6], SIZE + 1, *row[6:]] for row in support.id_rows(8, shortest=8, longest=8)]
IDS = torch.tensor([[1, SIZE, 7, SIZE + 1, 11, 3]])
TIED = {"tie_word_embeddings": True}
MODELS = {
    "tied": ("llama", TIED),
    "a head with a bias": ("phi", {}),
    "spare rows": ("llama", {"vocab_size": SIZE + 8}),
    "one spare row": ("gpt2", {"vocab_size": SIZE + 1}),
}


def run_on(kind, changes):
    changes = {"vocab_size": SIZE, "eos_token_id": 0, "bos_token_id": 0} | changes
    return short_run(saved_base(kind, tokenizer=support.tiny_tokenizer(), **changes), ROWS) | {"add_tokens": NEW}


@torch.no_grad()
def started_by_hand():
    model = load("base")
    model.resize_token_embeddings(max(SIZE + 2, model.config.vocab_size))
    head = model.get_output_embeddings()
    for token_id, text in enumerate(NEW, start=SIZE):
        pieces = support.tiny_tokenizer().encode(text)
        assert len(pieces) > 1
        for table in (model.get_input_embeddings().weight, head.weight, head.bias):
            if table is not None:
                table[token_id] = sum(table[piece] for piece in pieces) / len(pieces)
    return model


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", MODELS)
def test_full_training_starts_from_the_mean_of_the_pieces(name):
    hf_clm.train(run_on(*MODELS[name]))
    assert_same(load("out"), logits(plain_steps(started_by_hand(), ROWS), IDS), IDS)


@pytest.mark.slow_after_first
@pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")
@pytest.mark.parametrize("name", MODELS)
def test_lora_trains_their_rows_alone_and_saves_no_others(name, capsys):
    trainer = hf_clm.train(run_on(*MODELS[name]), lora_r=2)

    start = started_by_hand()
    indices = [SIZE, SIZE + 1]
    if not start.config.tie_word_embeddings:
        indices = {"embed_tokens": indices, "lm_head": indices}
    set_seed(42)
    config = LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", trainable_token_indices=indices)
    assert_same(trainer.model, logits(plain_steps(get_peft_model(copy.deepcopy(start), config), ROWS), IDS), IDS)
    assert_exports_agree(trainer.model, ids=IDS)

    merged = load("out")
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(merged, layer)().weight - getattr(start, layer)().weight).abs().amax(dim=1) > 1e-6
        assert moved.nonzero().flatten().tolist() == [SIZE, SIZE + 1]
    assert merged.config.tie_word_embeddings == start.config.tie_word_embeddings
    assert all(value.ndim == 1 or max(value.shape) < SIZE for value in peft.load_peft_weights("out/adapter").values())
    said = capsys.readouterr().out
    assert "'<call>', 'birdlog'" in said and "in the rows of single tokens" in said


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("changes", "adapters"),
    [
        (TIED, {"lora_r": 2, "lora_modules_to_save": ["embed_tokens", "lm_head"]}),
        (TIED, {"lora_r": 2, "lora_modules_to_save": ["embed_tokens"]}),
        ({}, {"lora_r": 2, "lora_modules_to_save": ["lm_head"]}),
        (TIED, {"lora_r": 2, "lora_target_modules": ["embed_tokens"]}),
        ({}, {"lora_r": 2, "lora_target_modules": ["lm_head"]}),
        (TIED, {"peft_config": {"peft_type": "lora", "target_modules": ["lm_head"], "ensure_weight_tying": True}}),
        ({}, {"peft_config": {"peft_type": "trainable_tokens"}}),
        (TIED, {"peft_config": {"peft_type": "lora", "trainable_token_indices": [7]}}),
    ],
)
def test_beside_other_adapters_on_the_embeddings_they_train_and_load_again(changes, adapters):
    trainer = hf_clm.train(run_on("llama", changes), **adapters)
    assert_exports_agree(trainer.model, ids=IDS)
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        moved = getattr(load("out"), layer)().weight - getattr(started_by_hand(), layer)().weight
        assert moved[SIZE:].abs().amax(dim=1).min() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tied", "a head with a bias"])
def test_an_adapter_with_new_tokens_is_continued_and_stays_small(name, capsys):
    run = run_on(*MODELS[name]) | {"lora_r": 2}
    hf_clm.train(run, output_dir="first")
    trainer = hf_clm.train(run, adapter_name_or_path="first/adapter")

    start = peft.AutoPeftModelForCausalLM.from_pretrained("first/adapter", is_trainable=True)
    assert_same(trainer.model, logits(plain_steps(start, ROWS), IDS), IDS)
    assert_exports_agree(trainer.model, ids=IDS)
    assert peft.load_peft_weights("out/adapter").keys() == peft.load_peft_weights("first/adapter").keys()
    assert "has already: '<call>', 'birdlog'." in capsys.readouterr().out
    with pytest.raises(hf_clm.UserError, match="no rows for '<more>'"):
        hf_clm.train(run, adapter_name_or_path="first", add_tokens=["<more>"], output_dir="third")

    merged_first = hf_clm.train(run, model_name_or_path="first/adapter", add_tokens=["<more>"], output_dir="third")
    assert_exports_agree(merged_first.model, "third", ids=IDS)


def test_the_saved_tokenizer_keeps_them_whole_and_decodes_them(capsys):
    run = run_on("llama", {}) | {"add_tokens": ["<call>", " cat", "<end>"], "eos_token": "<end>", "max_steps": 1}
    run["train_file"] = support.write_jsonl("texts.jsonl", [{"text": "the<call>log"}] * 8)
    trainer = hf_clm.train(run, packing=False)

    saved = AutoTokenizer.from_pretrained("out")
    ids = list(trainer.train_dataset[0]["input_ids"])
    assert ids == [*saved.encode("the"), SIZE, *saved.encode("log"), SIZE + 1] == saved.encode("the<call>log<end>")
    assert saved.decode(ids, skip_special_tokens=True) == "the<call>log"
    assert saved.eos_token_id == SIZE + 1 == load("out").config.eos_token_id
    assert "has already: ' cat'." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"eos_token": "<|endoftext>"}, r"no token '<\|endoftext>'.*add_tokens.*Did you mean '<\|endoftext\|>'"),
        ({"add_tokens": ["<a>", "<a>"]}, "lists '<a>' 2 times"),
        ({"add_tokens": [""]}, "empty entry"),
        ({"add_tokens": ["naïve"]}, "would decode 'naïve' as"),
        ({"lora_r": 2, "lora_modules_to_save": ["lm_head"]}, "Add embed_tokens to the modules to save"),
        ({"peft_config": {"peft_type": "ia3"}}, "Add embed_tokens and lm_head to the modules to save"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(given, error):
    with pytest.raises(hf_clm.UserError, match=error):
        prepare_job(from_python(run_on("llama", TIED), given, ()))


class RunsOutOfMemoryOnce(TrainerCallback):
    has_failed = False

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1 and not self.has_failed:
            self.has_failed = True
            raise torch.OutOfMemoryError("out of memory")


@pytest.mark.slow
def test_objects_from_python_survive_a_retry_and_a_second_run(tokenizer):
    run = support.without(run_on("llama", TIED), "model_name_or_path")
    model = load("base")
    trainer = hf_clm.train(run, model=model, tokenizer=tokenizer, callbacks=[RunsOutOfMemoryOnce()])
    by_hand = plain_steps(started_by_hand(), ROWS)
    assert_same(model, logits(by_hand, IDS), IDS)
    assert (len(tokenizer), len(trainer.processing_class)) == (SIZE, SIZE + 2)

    hf_clm.train(run, model=model, tokenizer=tokenizer, output_dir="second")
    assert_same(model, logits(plain_steps(by_hand, ROWS), IDS), IDS)


def test_a_model_that_has_adapters_already_is_refused():
    run = support.without(run_on("llama", {}), "model_name_or_path")
    with pytest.raises(hf_clm.UserError, match="Pass its base as model"):
        hf_clm.train(run, model=get_peft_model(load("base"), LoraConfig()))
