"""A tiny chat model that learns a few answers by heart. Its template does not end a turn with end-of-text."""

import contextlib
import copy
from pathlib import Path

import pytest

import hf_clm
from tests import support

END_OF_TURN = "<end>"
TEMPLATE = (
    "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
ANSWERS = {"cat": "the cat sat", "dog": "a dog ran over the log", "bird": "\x1b[2J 東京"}


def tokenizer(template=TEMPLATE):
    made = copy.deepcopy(support.tiny_tokenizer())
    made.add_tokens(["<system>", "<user>", "<assistant>", END_OF_TURN], special_tokens=True)
    made.chat_template = template
    return made


def chat(*messages):
    turns = []
    for message in messages:
        turns += [{"role": "user", "content": message}, {"role": "assistant", "content": ANSWERS[message]}]
    return {"messages": turns}


def settings(rows=None, template=TEMPLATE):
    """It writes the base model and the rows to the working folder."""
    made = tokenizer(template)
    made.save_pretrained("base")
    support.tiny_model("llama", vocab_size=len(made), eos_token_id=0, bos_token_id=0).save_pretrained("base")
    rows = rows or [chat(first, second) for first in ANSWERS for second in ANSWERS]
    return {
        "model_name_or_path": str(Path("base").absolute()), "train_file": support.write_jsonl("rows.jsonl", rows),
        "output_dir": "out", "per_device_train_batch_size": 1, "eval_strategy": "no", "use_cpu": True,
    }  # fmt: skip


@pytest.fixture(scope="session")
def chat_run(tmp_path_factory):
    """The folder of a run that has learnt ANSWERS."""
    folder = tmp_path_factory.mktemp("chat-run")
    rows = [chat(first, second) for first in ANSWERS for second in ANSWERS] * 80
    with contextlib.chdir(folder):
        hf_clm.train(
            settings(rows),
            per_device_train_batch_size=9,
            num_train_epochs=1,
            learning_rate=2e-2,
            sample_prompts=["cat"],
        )
    return folder / "out"
