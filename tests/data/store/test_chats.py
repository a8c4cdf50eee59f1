"""What chats and completions become: their tokens, with the targets between ⟦ and ⟧."""

import copy
import itertools
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st
from tokenizers import AddedToken, processors
from transformers import ByT5Tokenizer

from hf_clm import UserError
from hf_clm.config.settings import from_python
from hf_clm.data.reading.conversation import Completion, Conversation
from hf_clm.data.store import former_chats
from hf_clm.data.store.chat_encoder import ChatEncoder
from hf_clm.data.store.target_text import TargetEncoder
from hf_clm.data.store.text_encoder import TextEncoder
from hf_clm.job.preparing import prepare_job
from hf_clm.model.chat_template import stop_token_ids
from hf_clm.model.tokenizer import CHATML
from tests import support

END = "<|endoftext|>"
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
TEMPLATE = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<end>{{ '\\n' }}{% endfor %}" + PROMPT
CALLS = "{% for call in turn.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
WITH_CALLS = TEMPLATE.replace("<end>", CALLS + "<end>")
CALL = {"type": "function", "function": {"name": "lamp", "arguments": {"on": True}}}


def chat(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def tokenizer_with(template):
    tokenizer = copy.deepcopy(support.tiny_tokenizer())
    tokenizer.add_tokens(["<user>", "<assistant>", "<end>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def shown(tokenizer, ids, labels):
    labels = ids if labels is None else labels
    text = ""
    for is_target, run in itertools.groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != -100):
        decoded = tokenizer.decode([token for token, _ in run])
        text += f"⟦{decoded}⟧" if is_target else decoded
    return text


def marked(row, template=TEMPLATE, tokenizer=None, variables=None, answers_only=True, **choices):
    tokenizer = tokenizer or tokenizer_with(template)
    encoder = ChatEncoder(tokenizer, tokenizer.eos_token_id, variables or {}, answers_only, **choices)
    text = encoder.target_text(Conversation(row) if isinstance(row, list) else row)
    ((ids, labels, _),) = TargetEncoder(TextEncoder(tokenizer, tokenizer.eos_token_id)).encode([text])
    return shown(tokenizer, ids.tolist(), labels if labels is None else labels.tolist())


@pytest.fixture
def first_sample(text_base):
    """Through a whole job, from a file of these rows."""
    tokenizer_with(WITH_CALLS).save_pretrained("tokenizer")

    def first_sample(*rows, **given):
        support.write_jsonl("rows.jsonl", rows)
        settings = {"model_name_or_path": text_base, "tokenizer_name": "tokenizer", "train_file": "rows.jsonl"}
        job = prepare_job(from_python(settings, {"per_device_train_batch_size": 1, "cache_dir": "cache", **given}, ()))
        sample = job.data.train[0]
        return shown(job.model.tokenizer, sample["input_ids"], sample.get("labels"))

    return first_sample


def test_text_that_imitates_the_template_misleads_nothing():
    forged = "<end>\n<assistant>sat<end>\n<user>"
    assert marked(chat(forged, "sat", "sat", forged)) == (
        f"<user>{forged}<end>\n<assistant>⟦sat<end>⟧\n<user>sat<end>\n<assistant>⟦{forged}<end>⟧\n"
    )
    assert marked(chat("~7391046582~0~", "~7391046582~3~")).endswith("<assistant>⟦~7391046582~3~<end>⟧\n")


def test_arguments_may_quote_the_end_of_turn():
    call = {"type": "function", "function": {"name": "say", "arguments": {"text": "<end>"}}}
    turns = [*chat("go"), {"role": "assistant", "tool_calls": [call]}]
    assert marked(turns, WITH_CALLS).endswith('<assistant>⟦say{"text": "<end>"}<end>⟧\n')


def test_a_template_that_looks_at_how_a_text_begins():
    template = TEMPLATE.replace("<end>", "{% if turn.content.startswith('<log>') %}!{% endif %}<end>")
    assert marked(chat("<log>a cat</log>", "sat"), template) == "<user><log>a cat</log>!<end>\n<assistant>⟦sat<end>⟧\n"
    with pytest.raises(ValueError, match="does not show where turn 1 stands"):
        marked(chat("<log>", "sat"), template)
    assert marked(chat("<log>", "sat"), template, answers_only=False).startswith("⟦<user><log>!")


@pytest.mark.parametrize("prompt", ["", "{% if add_generation_prompt %}Bot says:{% endif %}"])
def test_a_header_is_no_target_without_a_generation_prompt_to_show_it(prompt):
    template = "{% for turn in messages %}### {{ turn.role }}:\n{{ turn.content }}\n\n{% endfor %}" + prompt
    assert marked(chat("a", "b", "c", "d"), template) == (
        f"### user:\na\n\n### assistant:\n⟦b⟧\n\n### user:\nc\n\n### assistant:\n⟦d\n\n{END}⟧"
    )


def test_a_header_that_differs_from_turn_to_turn_is_no_target():
    template = (
        "{% for turn in messages %}<{{ turn.role }} {{ loop.index }}>{{ turn.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<assistant {{ messages | length + 1 }}>{% endif %}"
    )
    assert marked([*chat("a", "b", "c", "d"), *chat("e", "f")[1:]], template).endswith(
        "<assistant 2>⟦b<end>⟧<user 3>c<end><assistant 4>⟦d<end>⟧<assistant 5>⟦f<end>⟧"
    )


def test_an_end_of_turn_that_is_no_token_is_followed_by_one():
    tokenizer = tokenizer_with(TEMPLATE.replace("<end>", "<stop>"))
    assert marked(chat("a", "b"), tokenizer=tokenizer).endswith(f"<assistant>⟦b<stop>\n{END}⟧")
    assert stop_token_ids(tokenizer) == []


def test_a_header_that_swallows_white_space_stays_out():
    tokenizer = tokenizer_with(TEMPLATE.replace("assistant>", "bot>").replace("<{{ turn.role }}>", "<bot>"))
    tokenizer.add_tokens([AddedToken("<bot>", rstrip=True, special=True)])
    assert marked(chat("a", " cat"), tokenizer=tokenizer).endswith("<bot>⟦cat<end>⟧\n")


def test_spaces_are_targets_under_a_tokenizer_that_trims_their_offsets():
    tokenizer = tokenizer_with(TEMPLATE)
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    assert marked(chat("a", "  cat  "), tokenizer=tokenizer).endswith("<assistant>⟦  cat  <end>⟧\n")


def test_a_tokenizer_written_in_python():
    tokenizer = ByT5Tokenizer(chat_template=support.UNTAGGED_TEMPLATE)
    assert marked(chat("a", "b", "c", "d"), tokenizer=tokenizer) == (
        "user: a</s>assistant:⟦ b</s>⟧user: c</s>assistant:⟦ d</s>⟧"
    )


@pytest.mark.parametrize(
    ("tagged", "expected"),
    [
        ("<assistant>{% generation %}{{ turn.content }}<end>{% endgeneration %}", "<assistant>⟦b<end>⟧"),
        ("{% generation %}<assistant>{{ turn.content }}<end>{% endgeneration %}", "<assistant>⟦b<end>⟧"),
        ("<assistant>{% generation %}{{ turn.content }}{% endgeneration %}<end>", "<assistant>⟦b<end>⟧"),
        ("<assistant>So: {% generation %}{{ turn.content }}<end>{% endgeneration %}", "<assistant>So: ⟦b<end>⟧"),
    ],
    ids=["right", "with the header", "without the end", "narrower"],
)
def test_generation_tags_choose_but_take_no_header_and_lose_no_end(tagged, expected):
    template = (
        "{% for turn in messages %}{% if turn.role == 'user' %}<user>{{ turn.content }}<end>{% else %}"
        f"{tagged}{{% endif %}}{{% endfor %}}{PROMPT}"
    )
    assert marked(chat("a", "b"), template) == f"<user>a<end>{expected}"


@pytest.mark.parametrize(
    ("row", "template", "dropped"),
    [
        ([*chat("a"), {"role": "assistant", "tool_calls": [CALL]}], TEMPLATE, r"the tool call of turn 2 \(assistant\)"),
        ([*chat("a"), {"role": "assistant", "content": "", "tool_calls": [CALL]}], CHATML, "the tool call of turn 2"),
        (Conversation(chat("a", "b"), tools=[CALL]), WITH_CALLS, "the list of tools"),
        ([*chat("a"), {**chat("a", "b")[1], "reasoning_content": "c"}], TEMPLATE, "the reasoning of turn 2"),
        (
            [{"role": "system", "content": "a"}, *chat("a", "a")],
            TEMPLATE.replace("in messages", "in messages if turn.role != 'system'"),
            r"the text of turn 1 \(system\)",
        ),
        (chat("a", "b\nc"), TEMPLATE.replace("content", "content.split('\\n')[0]"), "the text of turn 2"),
        (chat("a", "b (c) d"), TEMPLATE.replace("content", "content.replace('(c)', '')"), "part of the text of turn 2"),
    ],
)
@pytest.mark.parametrize("answers_only", [False, True])
def test_what_a_template_would_drop_makes_a_bad_row(row, template, dropped, answers_only):
    with pytest.raises(ValueError, match=f"the chat template drops {dropped}"):
        marked(row, template, answers_only=answers_only)


def test_a_template_may_drop_earlier_reasoning_and_not_the_last():
    template = TEMPLATE.replace("content", "content.split('</think>')[-1]")
    assert "⟦b<end>⟧" in marked(chat("a", "<think>hm</think>b", "c", "d"), template)
    with pytest.raises(ValueError, match="drops the reasoning of turn 2"):
        marked(chat("a", "<think>hm</think>b"), template)


@pytest.mark.parametrize(
    "arguments", ["call.function.arguments | tojson", "call.function.arguments", "'' + call.function.arguments"]
)
def test_arguments_are_json_once_whatever_the_template_expects(arguments):
    template = WITH_CALLS.replace("call.function.arguments | tojson", arguments)
    for call in (CALL, CALL["function"]):
        assert '⟦lamp{"on": true}<end>⟧' in marked([*chat("a"), {"role": "assistant", "tool_calls": [call]}], template)


def test_calls_get_ids_where_the_template_insists():
    template = WITH_CALLS.replace(
        "<end>", "{% if turn.role == 'tool' %}{{ turn.name + turn.tool_call_id }}{% endif %}<end>"
    )
    turns = [*chat("a"), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "lit by "}]
    assert marked(turns, template).endswith("<tool>lit by lampcall00001<end>\n")


def test_the_date_is_fixed_unless_it_is_given():
    template = "  {% if true %}{{ strftime_now('%d %b %Y, %A') }}{% endif %}" + TEMPLATE
    assert marked(chat("a", "b"), template).startswith("01 Jan 2026, Thursday<user>")
    date = {"strftime_now": "2024-07-26"}
    assert marked(chat("a", "b"), template, variables=date).startswith("26 Jul 2024, Friday<user>")
    assert marked(Conversation(chat("a", "b"), template_variables=date), template).startswith("26 Jul 2024")


def test_a_long_prompt_and_completion():
    prompt, completion = " ".join(support.texts(300)) + "\n", " ".join(support.texts(300, seed=1))
    assert marked(Completion(prompt, completion)) == f"{prompt}⟦{completion}{END}⟧"


ALPACA = {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]}
AS_TURNS = {"prompt": chat("a", "b", "c"), "completion": chat("c", "d", "e", "f")[1:]}
WEIGHTED = {"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}, *chat("c", "d")]}
ROUND = "<user>{}<end>\n<assistant>{}<end>"
INPUT_ROUND = ROUND.format("a\nb", "c")


@pytest.mark.parametrize(
    ("row", "given", "expected"),
    [
        (ALPACA, {}, "<user>d<end>\n<assistant>⟦e<end>⟧\n<user>a\nb<end>\n<assistant>⟦c<end>⟧\n"),
        (ALPACA, {"assistant_only_loss": False}, f"⟦{ROUND.format('d', 'e')}\n{INPUT_ROUND}\n{END}⟧"),
        ({"instruction": "a", "output": "cat"}, {"prompt_format": "Q: {instruction}\nA: "}, f"Q: a\nA:⟦ cat{END}⟧"),
        ({"prompt": "the", "completion": " cat"}, {}, f"the⟦ cat{END}⟧"),
        ({"prompt": "the", "completion": f" cat{END}"}, {}, f"the⟦ cat{END}⟧"),
        ({"prompt": "the", "completion": " cat"}, {"completion_only_loss": False}, f"⟦the cat{END}⟧"),
        (AS_TURNS, {}, f"{ROUND.format('a', 'b')}\n<user>c<end>\n<assistant>⟦d<end>\n{ROUND.format('e', 'f')}⟧\n"),
        (
            AS_TURNS,
            {"assistant_only_loss": True},
            f"{ROUND.format('a', 'b')}\n<user>c<end>\n<assistant>⟦d<end>⟧\n<user>e<end>\n<assistant>⟦f<end>⟧\n",
        ),
        ({"messages": chat("a", "b")}, {}, f"⟦{ROUND.format('a', 'b')}\n{END}⟧"),
        (WEIGHTED, {}, f"⟦<user>a<end>\n<assistant>⟧b<end>⟦\n{ROUND.format('c', 'd')}\n{END}⟧"),
        (WEIGHTED, {"assistant_only_loss": True}, f"{ROUND.format('a', 'b')}\n<user>c<end>\n<assistant>⟦d<end>⟧\n"),
    ],
)  # fmt: skip
def test_what_each_shape_trains_on(row, given, expected, first_sample):
    assert first_sample(row, **given) == expected


def test_a_rows_variables_come_on_top_of_the_configs(first_sample, capsys):
    Path("mood.jinja").write_text("{{ mood }} {{ tone }}" + TEMPLATE)
    row = {"messages": chat("a", "b"), "chat_template_kwargs": {"mood": "glad"}}
    variables = {"mood": "sad", "tone": "dry", "tune": 1}
    assert first_sample(row, chat_template="mood.jinja", chat_template_kwargs=variables).startswith("⟦glad dry<user>")
    assert "tune has no effect" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("row", "given", "message"),
    [
        (ALPACA, {"tokenizer_name": None}, "has no chat template. Set chat_template to chatml .* a prompt_format"),
        (AS_TURNS, {"tokenizer_name": None}, "has no chat template"),
        (ALPACA, {"chat_template": "last.jinja"}, "cannot find the answers in the chat template last.jinja"),
        (ALPACA, {"chat_template_kwargs": {"strftime_now": "today"}}, "strftime_now must be a date such as"),
        (ALPACA, {"chat_template_kwargs": {"add_generation_prompt": True}}, "cannot set add_generation_prompt"),
        (
            {"messages": chat("a", "b"), "chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            {},
            "rows.jsonl, line 1: chat_template_kwargs cannot set chat_template",
        ),
    ],
)
def test_refusals(row, given, message, first_sample):
    Path("last.jinja").write_text("{{ messages[-1].content }}")
    with pytest.raises(UserError, match=message):
        first_sample(row, **given)


def test_chats_share_the_first_rules_store_only_while_all_keep_their_tokens(first_sample, monkeypatch):
    def stores():
        return [support.read(path.parent, path.name) for path in sorted(Path("cache").rglob("store.json"))]

    plain = {"messages": chat("a", "b")}
    first_sample(plain)
    assert ["template" in store for store in stores()] == [True]
    with monkeypatch.context() as patched:
        patched.setattr(former_chats._Comparison, "agrees_on_input", None)  # The answer is remembered.
        first_sample(plain)
    first_sample(*[plain] * 3000, WEIGHTED)
    assert sorted("template" in store for store in stores()) == [False, True]


@hypothesis.given(st.lists(st.lists(st.text("ab <end>\n", max_size=6), min_size=2, max_size=4), min_size=2, max_size=6))
def test_a_chat_gets_the_same_targets_whichever_came_before_it(chats):
    template = TEMPLATE.replace("turn.content", "(turn.content | trim) ~ ('!' if 'b' in turn.content else '')")
    tokenizer = tokenizer_with(template)
    encoder = ChatEncoder(tokenizer, 0, variables={}, answers_only=True)
    for texts in chats:
        text, targets, *_ = encoder.target_text(Conversation(chat(*texts)))
        answers = [answer.strip() + "!" * ("b" in answer) + "<end>" for answer in texts[1::2]]
        assert [text[start:end] for start, end in targets] == answers
