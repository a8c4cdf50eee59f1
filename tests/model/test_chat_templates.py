"""Real models' chat templates, read from the installed TRL. Its twins with {% generation %} tags are the oracle."""

import importlib.util
import itertools
import re
from functools import cache
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_clm.data.reading.conversation import Conversation
from hf_clm.data.store.chat_encoder import ChatEncoder
from hf_clm.data.store.target_text import TargetEncoder
from hf_clm.data.store.text_encoder import TextEncoder
from hf_clm.model.chat_template import stop_token_ids
from hf_clm.model.chat_template.rendering import FIXED_DATE, has_generation_tags

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
END = "</s>"
READ_ONLY_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tell it", "parameters": PARAMETERS}}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(*cities):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    return assistant("", tool_calls=[{"id": f"abcdefgh{number}", **call} for number, call in enumerate(calls)])


def result(text, number=0):
    return {"role": "tool", "content": text, "tool_call_id": f"abcdefgh{number}", "name": "weather"}


# Texts that begin with Yes must be targets, and those with No must not. The quoted "Yes-1" stands within a No.
CHATS = {
    "two rounds": Conversation([user("No-1"), assistant("Yes-1"), user("No-2 Yes-1 No-3"), assistant("Yes-2 東京")]),
    "system": Conversation([{"role": "system", "content": "No-1"}, user(" No-2\n"), assistant("\nYes-1 ")]),
    "reasoning": Conversation(
        [user("No-1"), assistant("Yes-2", reasoning_content="Yes-1")], template_variables={"enable_thinking": True}
    ),
    "inline reasoning": Conversation([user("No-1"), assistant("<think>\nYes-1\n</think>\n\nYes-2")]),
    "call": Conversation([user("No-1"), calling("Yes-1"), result("No-2"), assistant("Yes-2")]),
    "two calls": Conversation(
        [user("No-1"), calling("Yes-1", "Yes-2"), result("No-2"), result("No-3", 1), assistant("Yes-3")], TOOLS
    ),
    "last is a call": Conversation([user("No-1"), calling("Yes-1")]),
    "two answers": Conversation([user("No-1"), assistant("Yes-1"), assistant("Yes-2")]),
}
# The others cannot write such a chat, or would drop part of it.
TEMPLATES_THAT_TAKE = {
    "two rounds": 108,
    "system": 106,
    "reasoning": 50,
    "inline reasoning": 102,
    "call": 77,
    "two calls": 69,
    "last is a call": 80,
    "two answers": 102,
}


@cache
def tokenizer_for(name):
    """A token for each byte, and one for each of the template's tags."""
    source = (FOLDER / f"{name}.jinja").read_text()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(re.findall(r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]", source))))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=END, chat_template=source)


@cache
def encoded(name, case):
    """The ids and labels, or the refusal."""
    tokenizer = tokenizer_for(name)
    try:
        text = encoder_for(name).target_text(CHATS[case])
    except ValueError as error:
        return str(error)
    ((ids, labels, _),) = TargetEncoder(TextEncoder(tokenizer, tokenizer.eos_token_id)).encode([text])
    return ids.tolist(), labels.tolist()


@cache
def encoder_for(name):
    return ChatEncoder(tokenizer_for(name), tokenizer_for(name).eos_token_id, variables={}, answers_only=True)


def applied(name, case, source):
    """What transformers makes of the chat, or None if the template rejects it."""
    chat = CHATS[case]
    turns = chat.turns
    if name in READ_ONLY_PARTS:
        turns = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    try:
        return tokenizer_for(name).apply_chat_template(
            turns,
            tools=chat.tools,
            chat_template=source,
            return_assistant_tokens_mask=has_generation_tags(source),
            **(chat.template_variables or {}),
        )
    except Exception:
        return None


def stretches(tokenizer, ids, labels, are_targets):
    runs = itertools.groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != -100)
    return [tokenizer.decode([token for token, _ in run]) for is_target, run in runs if is_target == are_targets]


def accepted(case):
    return [name for name in NAMES if not isinstance(encoded(name, case), str)]


@pytest.fixture
def _on_the_fixed_date(monkeypatch):
    from transformers.utils import chat_template_utils

    class Stopped(chat_template_utils.datetime):
        @classmethod
        def now(cls):
            return cls.fromisoformat(FIXED_DATE)

    monkeypatch.setattr(chat_template_utils, "datetime", Stopped)


@pytest.mark.slow
@pytest.mark.usefixtures("_on_the_fixed_date")
def test_every_template_is_right_or_refuses():
    """One test, so that one process compiles the templates."""
    assert len(NAMES) == 108
    assert {case: len(accepted(case)) for case in CHATS} == TEMPLATES_THAT_TAKE
    compared = 0
    for name, case in itertools.product(NAMES, CHATS):
        if isinstance(encoded(name, case), str):
            assert encoded(name, case).startswith("the chat template "), (name, case)
            continue
        check_tokens(name, case)
        check_targets(name, case)
        compared += check_against_the_twin(name, case)
    assert compared > 450


def check_tokens(name, case):
    ids, _ = encoded(name, case)
    tokenizer = tokenizer_for(name)
    own = applied(name, case, tokenizer.chat_template)
    if name.startswith("deepseek") and "call" in case and not name.startswith("deepseekv4"):
        # These need the arguments as text, or a null content, which transformers would remove.
        assert '{"city": "Yes-1"}' in tokenizer.decode(ids), (name, case)
    elif name.startswith("glm"):  # Only the next role's token ends their turns.
        assert ids == [*own["input_ids"], tokenizer.eos_token_id], (name, case)
    else:
        assert ids == own["input_ids"], (name, case)


def check_targets(name, case):
    ids, labels = encoded(name, case)
    tokenizer = tokenizer_for(name)
    targets = stretches(tokenizer, ids, labels, are_targets=True)
    trained = "".join(targets)
    wanted = re.findall(r"Yes-\d", str([turn for turn in CHATS[case].turns if turn["role"] == "assistant"]))
    assert sorted(re.findall(r"Yes-\d", trained)) == sorted(wanted) and "No-" not in trained, (name, case)

    stops = tuple(tokenizer.convert_ids_to_tokens([*stop_token_ids(tokenizer), tokenizer.eos_token_id]))
    answers = targets[-1:] if name.startswith("glm") and case == "two answers" else targets
    assert all(answer.rstrip().endswith(stops) for answer in answers), (name, case, targets)
    if case == "two rounds":
        # Muse addresses the user, which is the model's own choice.
        assert not re.search(
            "assistant|user|chatbot|>model|INST", re.sub(r"to=user|<\|user\|>|</\w+>", "", trained), re.I
        )


def check_against_the_twin(name, case):
    """Returns whether there is a twin that renders the same text."""
    ids, labels = encoded(name, case)
    tokenizer = tokenizer_for(name)
    twin = FOLDER / f"{name}_training.jinja"
    source = twin.read_text() if twin.exists() else tokenizer.chat_template
    oracle = applied(name, case, source) if has_generation_tags(source) else None
    if oracle is None or oracle["input_ids"] != ids:
        return False
    places = range(len(ids))
    differing = [ids[place] for place in places if (labels[place] != -100) != oracle["assistant_masks"][place]]
    difference = "".join(tokenizer.decode(differing).split())
    if name.startswith(("laguna", "qwen3_5_nothink")):  # These twins leave the answer's reasoning out, and we do not.
        difference = re.sub("</?think>|Yes-1", "", difference)
    assert not difference, (name, case)
    return True
