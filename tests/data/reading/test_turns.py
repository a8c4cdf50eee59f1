"""What one row becomes, or why it is bad."""

import copy
import json

import numpy as np
import pytest

from hf_clm.data.reading.conversation import Completion, Conversation
from hf_clm.data.reading.rows import Reading, Rows

ASK = {"role": "user", "content": "Plural of goose?"}
ANSWER = {"role": "assistant", "content": "Geese."}
SYSTEM = {"role": "system", "content": "Be brief."}
LAMP = {"name": "lamp", "arguments": {"on": True}}
NESTED_LAMP = {"type": "function", "function": LAMP}
TOOL = {"name": "lamp", "parameters": {"type": "object"}}
WRAPPED_TOOL = {"type": "function", "function": TOOL}
ALPACA = {"instruction": "Plural of goose?", "output": "Geese."}


def rows_of(row, columns=None, **options):
    rows = Rows(Reading(columns=tuple((columns or {}).items()), **options))
    rows.add(1, row)
    return rows


def value_of(row, **options):
    rows = rows_of(row, **options)
    assert not rows.bad
    return rows.values[0]


def chat(*turns, **columns):
    return {"messages": list(turns), **columns}


def answer(**keys):
    return {"role": "assistant", **keys}


def part(kind, **keys):
    return {"type": kind, **keys}


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ({"from": "human", "value": "a"}, {"role": "user", "content": "a"}),
        ({"from": " GPT", "value": "Geese.", "role": None, "content": None}, ANSWER),
        (answer(content="", value="Geese."), ANSWER),
        ({"role": "model", "value": "Geese."}, ANSWER),
        ({"from": "observation", "value": "12"}, {"role": "tool", "content": "12"}),
        ({"role": "function", "name": "f", "content": "12"}, {"role": "tool", "name": "f", "content": "12"}),
        ({"role": "narrator", "content": "a"}, {"role": "narrator", "content": "a"}),
        ({"from": "ipython", "value": "a"}, {"role": "ipython", "content": "a"}),
        (answer(content=42), answer(content="42")),
        (answer(content=[part("text", text="Gee", image=None), part("output_text", value="se"), "."]), ANSWER),
        (answer(content=part("text", text="Geese.")), ANSWER),
        (answer(content=None, refusal="Geese."), ANSWER),
        (answer(content=[part("thinking", thinking="Hm."), "Geese."]), ANSWER | {"reasoning_content": "Hm."}),
        (answer(content=None, thinking=[part("text", text="Hm.")]), answer(reasoning_content="Hm.")),
        (ANSWER | {"reasoning": "Hm.", "reasoning_content": "Hm."}, ANSWER | {"reasoning_content": "Hm."}),
        (ANSWER | {"reasoning": "", "tool_calls": []}, ANSWER),
        *[(ANSWER | {"weight": weight}, ANSWER | {"weight": 0}) for weight in (0, 0.0, "0", False, np.float32(0))],
        *[(ANSWER | {"weight": weight}, ANSWER) for weight in (1, 1.0, "1", True, None, float("nan"))],
        (answer(tool_calls=np.array([LAMP, LAMP])), answer(tool_calls=[LAMP, LAMP])),
        (answer(tool_calls=[LAMP | {"function": None}]), answer(tool_calls=[LAMP])),
        (answer(content=None, tool_calls=[LAMP]), answer(tool_calls=[LAMP])),
        (answer(content="", tool_calls=json.dumps([NESTED_LAMP])), answer(content="", tool_calls=[NESTED_LAMP])),
        (answer(tool_calls=[{"name": "lamp", "args": {"on": True}}]), answer(tool_calls=[LAMP])),
        (answer(tool_calls=[{"name": "f", "arguments": ""}]), answer(tool_calls=[{"name": "f", "arguments": {}}])),
        (
            answer(tool_calls=[{"id": "c1", "function": {"name": "lamp", "arguments": '{"on": true}'}}]),
            answer(tool_calls=[{"id": "c1", "function": LAMP}]),
        ),
        (answer(function_call={"name": "lamp", "arguments": '{"on": true}'}), answer(tool_calls=[NESTED_LAMP])),
        ({"from": "function_call", "value": json.dumps(LAMP)}, answer(tool_calls=[NESTED_LAMP])),
        ({"from": "function_call", "value": json.dumps([LAMP, LAMP])}, answer(tool_calls=[NESTED_LAMP] * 2)),
        ({"role": "tool", "content": {"in": "Tromsø"}}, {"role": "tool", "content": '{"in": "Tromsø"}'}),
        ({"role": "tool", "content": [part("text", text="rain")]}, {"role": "tool", "content": "rain"}),
        (
            {"role": "tool", "content": [part("video", views=3)]},
            {"role": "tool", "content": '[{"type": "video", "views": 3}]'},
        ),
        ({"role": "tool", "content": None}, {"role": "tool", "content": ""}),
    ],
    ids=str,
)
def test_a_turn_takes_the_one_form(turn, expected):
    row = chat(ASK, turn)
    before = repr(row)
    assert value_of(row).turns == [ASK, expected]
    assert repr(row) == before


def test_sharegpts_words_and_calls_are_one_turn():
    call = {"from": "function_call", "value": json.dumps(LAMP)}
    turns = value_of({"conversations": [ASK, ANSWER, call, call, call | {"weight": 0}]}).turns
    assert turns == [ASK, ANSWER | {"tool_calls": [NESTED_LAMP] * 2}, answer(tool_calls=[NESTED_LAMP], weight=0)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"conversations": [ASK], "system": "Be brief."}, Conversation([SYSTEM, ASK])),
        ({"conversations": [SYSTEM, ASK], "system": "Be brief."}, Conversation([SYSTEM, ASK])),
        (chat(ASK, system="Be brief."), Conversation([ASK], is_plain=True)),
        (chat(ASK, images=[], image=None, video=""), Conversation([ASK], is_plain=True)),
        (chat(ASK, tools=json.dumps([TOOL])), Conversation([ASK], tools=[WRAPPED_TOOL])),
        (chat(ASK, tools=[{"type": "function", **TOOL}]), Conversation([ASK], tools=[WRAPPED_TOOL])),
        (chat(ASK, tools=[TOOL | {"parameters": '{"type": "object"}'}]), Conversation([ASK], tools=[WRAPPED_TOOL])),
        (chat(ASK, functions=[TOOL]), Conversation([ASK], tools=[WRAPPED_TOOL])),
        (chat(ASK, chat_template_kwargs='{"a": 1, "b": null}'), Conversation([ASK], template_variables={"a": 1})),
        ({"messages": np.array([ASK, ANSWER])}, Conversation([ASK, ANSWER])),
        (ALPACA | {"input": " ", "system": None, "history": "[]"}, Conversation([ASK, ANSWER])),
        (ALPACA | {"input": float("nan")}, Conversation([ASK, ANSWER])),
        (
            {"instruction": "Add one.", "input": 0, "output": 1},
            Conversation([{"role": "user", "content": "Add one.\n0"}, answer(content="1")]),
        ),
        (ALPACA | {"history": [("Plural of goose?", "Geese.")]}, Conversation([ASK, ANSWER] * 2)),
        (ALPACA | {"history": [ASK, ANSWER], "system": "Be brief."}, Conversation([SYSTEM, *[ASK, ANSWER] * 2])),
        ({"instruction": "", "output": ""}, Conversation([])),
        ({"prompt": "1 + 1 =", "completion": 2}, Completion("1 + 1 =", "2")),
        ({"prompt": '[{"from": "Oslo"}]', "completion": "a"}, Completion('[{"from": "Oslo"}]', "a")),
        ({"prompt": "Write a chat.", "completion": json.dumps([ASK])}, Completion("Write a chat.", json.dumps([ASK]))),
        ({"prompt": [ASK], "completion": "Geese."}, Conversation([ASK, ANSWER], prompt_turns=1)),
        (
            {"prompt": "Plural of goose?", "completion": [ANSWER], "system": "Be brief."},
            Conversation([SYSTEM, ASK, ANSWER], prompt_turns=2),
        ),
    ],
    ids=str,
)
def test_a_row_with_its_other_columns(row, expected):
    assert value_of(row) == expected


def test_parts_that_are_nested_too_deeply_in_json_text_are_a_bad_row():
    parts = '[{"text": ' * 600 + '"a"' + "}]" * 600
    assert rows_of({"conversations": f'[{{"role": "user", "content": {parts}}}]'}).bad


def test_a_python_function_is_a_tool():
    def lamp(on: bool):
        """Switch the lamp.

        Args:
            on: Whether it shines.
        """

    (tool,) = value_of(chat(ASK, tools=[lamp])).tools
    assert tool["function"]["parameters"]["required"] == ["on"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (chat({"from": "Alice", "value": "a"}), 'from "Alice", who may be the user or the assistant'),
        (chat(ASK, answer(content=None)), "in turn 2, a message's content must be a string, not null"),
        (chat({"role": "tool", "result": "rain"}), "content must be a string, not null"),
        (chat(answer(content={"a": 1})), "content must be a string"),
        (chat(answer(content=["a", part("image_url", image_url={"url": "a.png"})])), 'a part of type "image_url"'),
        (chat(answer(content=[part("input_audio")])), "only text can be trained on"),
        (chat(answer(content=[{"image": "a.png"}])), "only text can be trained on"),
        (chat({"role": "tool", "content": [part("image", data="AAAA")]}), "only text can be trained on"),
        (chat(answer(content=[part("text", words="a")])), "has none"),
        (chat(answer(content=[part("text", text="a", value="b")])), "two texts"),
        (chat(ASK | {"images": ["a.png"]}), "only text can be trained on"),
        (chat(ASK, images=["a.png"]), "put {images: null} in columns"),
        (ALPACA | {"Audio": "a.wav"}, "the row has Audio"),
        (chat(ANSWER | {"weight": 0.5}), "weight must be 0 or 1, not 0.5"),
        (chat(ANSWER | {"reasoning": "a", "thinking": "b"}), "one would be lost"),
        (chat(answer(tool_calls=[{"name": "f", "arguments": "{on"}])), "not valid JSON"),
        (chat(answer(tool_calls=[{"name": "f", "arguments": "[1]"}])), "must be an object"),
        (chat(answer(tool_calls=[{"name": "f", "params": {"a": 1}}])), 'not under "params"'),
        (chat(answer(tool_calls=[{"arguments": {}}])), "each tool call must be"),
        (chat(ASK | {"tool_calls": [LAMP]}), "only the assistant can"),
        (chat(ASK, tools=[{"type": "web_search"}]), "each tool must be"),
        (chat(ASK, chat_template_kwargs=[1]), "must be an object"),
        (chat(answer(content="\ud800")), "not valid UTF-8"),
        ({"conversations": str([ASK])}, "Write it with json.dumps"),
        ({"prompt": str([ASK]), "completion": "a"}, "Write it with json.dumps"),
        ({"conversations": [SYSTEM, ASK], "system": "Be long."}, "different system prompts"),
        ({"prompt": "a", "completion": "b", "system": "c"}, "system would be lost"),
        ({"prompt": [ASK], "completion": []}, "completion has no turns"),
        (ALPACA | {"output": None}, "output must be a string, not null"),
        (ALPACA | {"history": [["a", "b", "c"]]}, "must be a pair"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "{prompt: prompt, completion: chosen}"),
        ({"conversations": [ASK], "chosen": ANSWER, "rejected": ANSWER}, "preference training"),
        ({"Query": "a", "response": "b"}, "as in {instruction: Query, output: response}"),
    ],
    ids=ascii,
)
def test_a_bad_row_says_why(row, reason):
    ((_, found),) = rows_of(row).bad
    assert reason in found


@pytest.mark.parametrize(
    ("row", "is_plain"),
    [
        (chat({"content": "a", "weight": None, "role": "user"}, ANSWER), True),
        (chat(ASK, {"tool_calls": [LAMP], "role": "assistant"}, {"name": "f", "role": "tool", "content": "a"}), True),
        (chat(ASK, tools=json.dumps([WRAPPED_TOOL])), True),
        (chat(ASK, tools=[]), True),
        (chat(ASK, tools=""), False),
        (chat(ASK, Tools=[WRAPPED_TOOL]), False),
        (chat(ASK, tools=[TOOL]), False),
        (chat(ASK, chat_template_kwargs={"a": 1}), False),
        (chat(ANSWER | {"weight": 0}), False),
        (chat(ANSWER | {"weight": 1}), False),
        (chat(answer(reasoning_content="a")), False),
        (chat({"role": "system"}), False),
        (chat({"role": "human", "content": "a"}), False),
        (chat(answer(content=["a"])), False),
        ({"messages": json.dumps([ASK])}, False),
        ({"conversations": [ASK]}, False),
    ],
    ids=str,
)
def test_a_plain_row_has_its_raw_turns(row, is_plain):
    conversation = value_of(copy.deepcopy(row))
    assert conversation.is_plain == is_plain
    if is_plain:
        raw_turns, _ = value_of(row, raw_turns=True)
        assert json.dumps(conversation.turns) == json.dumps(raw_turns)


@pytest.mark.parametrize(
    ("prompt_format", "more", "prompt"),
    [
        (r"Q: {instruction}\nA:", {}, "Q: Plural of goose?\nA:"),
        (r"{{{instruction}}} \\nabla", {}, r"{Plural of goose?} \nabla"),
        ("{instruction}|", {"input": r"{output}\n"}, "Plural of goose?\n{output}\\n|"),
        ("{input}|{instruction}|{system}", {"input": "a"}, "a|Plural of goose?|"),
        ("{school year} {instruction}", {"School Year": 3, "text": "a"}, "3 Plural of goose?"),
    ],
)
def test_prompt_format_fills_in_the_columns(prompt_format, more, prompt):
    assert value_of(ALPACA | more, prompt_format=prompt_format) == Completion(prompt, "Geese.")


@pytest.mark.parametrize("field", ["instruction", "question"])
def test_a_field_has_our_name_or_the_rows(field):
    columns = {"instruction": "question", "output": "answer"}
    value = value_of({"question": "a", "answer": "b"}, columns=columns, prompt_format=f"<{{{field}}}>")
    assert value == Completion("<a>", "b")


@pytest.mark.parametrize("more", [{"system": "a"}, {"history": [["a", "b"]]}, {"tools": [TOOL]}], ids=str)
def test_what_prompt_format_leaves_out_is_a_bad_row_unless_it_is_given_up(more):
    (column,) = more
    ((_, reason),) = rows_of(ALPACA | more, prompt_format="{instruction}").bad
    assert f"prompt_format leaves out {column}" in reason
    value = value_of(ALPACA | more, prompt_format="{instruction}", columns={column: None})
    assert value == Completion("Plural of goose?", "Geese.")


def test_a_name_that_is_given_to_another_column_is_read_once():
    row = {"input": "Plural of goose?", "target": "Geese."}
    assert value_of(row, columns={"instruction": "input", "output": "target"}) == Conversation([ASK, ANSWER])
