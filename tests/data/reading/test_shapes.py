"""Each shape of row reads the same from every kind of source, and the user learns how its columns were chosen."""

import csv
import dataclasses
import gzip
import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from hf_clm import UserError
from hf_clm.config.arguments import DataArguments
from hf_clm.config.settings import from_python
from hf_clm.data.reading.conversation import Completion, Conversation
from hf_clm.data.reading.discovery import as_inputs, discover
from hf_clm.data.reading.formats import json_array, json_lines
from hf_clm.data.reading.row_size import MAX_ROW_BYTES, is_too_long
from hf_clm.data.reading.rows import Reading
from tests.support import write_jsonl

ASK = {"role": "user", "content": "the cat"}
ANSWER = {"role": "assistant", "content": "sat"}
ALPACA = {"instruction": "the cat", "output": "sat"}
SHAREGPT = {"conversations": [{"from": "human", "value": "the cat"}, {"from": "gpt", "value": "sat"}]}
CHAT = Conversation([ASK, ANSWER])
QUESTIONS = {"instruction": "question", "output": "answer"}
LONG_ROW_BYTES = 1 << 16


@pytest.fixture(autouse=True)
def short_long_rows(monkeypatch):
    for reader in (json_array, json_lines):
        monkeypatch.setattr(reader, "LONG_ROW_BYTES", LONG_ROW_BYTES)


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "say", "arguments": arguments}}]}


SHAPES = {
    "messages": [
        {"messages": [ASK, ANSWER | {"weight": 0}]},
        {"messages": [ASK, calling({"to": "é", "text": "a"})], "chat_template_kwargs": {"a": 1}},
        {"messages": [ASK, calling({"loud": True})], "chat_template_kwargs": {"b": False}},
    ],
    "parts": [{"messages": [{"role": "user", "content": [{"type": "text", key: "a"}]}]} for key in ("text", "value")],
    "sharegpt": [
        SHAREGPT,
        SHAREGPT | {"system": "a", "tools": [{"name": "say", "parameters": {"to": {"type": "string"}}}]},
        {"conversations": [{"from": "function_call", "value": '{"name": "f"}'}], "tools": [{"name": "f"}]},
    ],
    "both": [{"messages": [ASK, ANSWER, ASK]}, SHAREGPT],
    "alpaca": [ALPACA, ALPACA | {"input": 'a, "b"\nc', "system": "é", "history": [["a", "b"]]}],
    "numbers": [{"instruction": "one", "output": 1}],
    "texts": [{"prompt": "[the cat]", "completion": " sat"}],
    "turns": [{"prompt": [ASK], "completion": [ANSWER]}, {"prompt": [ASK], "completion": [calling({"a": 1})]}],
    "renamed": [{"question": "a", "answer": "b"}, {"question": "a", "answer": "b", "before": [["c", "d"]]}],
    "formatted": [ALPACA | {"topic": "a"}, ALPACA | {"topic": "b", "input": "c"}],
}
OPTIONS = {
    "renamed": {"columns": QUESTIONS | {"history": "before"}},
    "formatted": {"prompt_format": "{topic}: {instruction}"},
}


def sources_of(train, **options):
    if isinstance(train, str):
        return discover(DataArguments(train_file=train, **options), hub={}, evaluate=True)
    return discover(DataArguments(**options), hub={}, evaluate=True, train_set=as_inputs(train))


def source_of(train, **options):
    (source,) = sources_of(train, **options).train
    return source


def values_of(source):
    values = []
    reading = dataclasses.replace(source.reading, chunk_bytes=LONG_ROW_BYTES)
    for data_input in source.inputs:
        for chunk in data_input.chunks(reading, cursor=None):
            rows = chunk.parse()
            assert not rows.bad
            values += rows.values
    return values


def names_of(rows):
    return list(dict.fromkeys(name for row in rows for name in row))


def table_of(rows):
    return pa.table({name: [row.get(name) for row in rows] for name in names_of(rows)})


def with_json_text(rows):
    return [
        {name: value if isinstance(value, str) else json.dumps(value) for name, value in row.items()} for row in rows
    ]


def as_file(rows, name, is_long=False):
    if is_long:
        rows = [row | {"padding": "x" * (3 * LONG_ROW_BYTES)} for row in rows]
    if name.endswith(".json"):
        Path(name).write_text(json.dumps(rows, indent=1))
    elif name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(Path(write_jsonl("plain.jsonl", rows)).read_bytes()))
    elif name.endswith((".csv", ".tsv")):
        with open(name, "w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, names_of(rows), delimiter="," if name.endswith(".csv") else "\t")
            writer.writeheader()
            writer.writerows(with_json_text(rows))
    elif name.endswith(".parquet"):
        pq.write_table(table_of(rows), name)
    elif name.endswith(".arrow"):
        pyarrow.feather.write_feather(table_of(rows), name)
    else:
        write_jsonl(name, rows)
    return name


class Iterable:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


FORMS = {
    "array": lambda rows: as_file(rows, "a.json"),
    "long lines": lambda rows: as_file(rows, "a.jsonl", is_long=True),
    "long array": lambda rows: as_file(rows, "a.json", is_long=True),
    "gzip": lambda rows: as_file(rows, "a.jsonl.gz"),
    "CSV": lambda rows: as_file(rows, "a.csv"),
    "TSV": lambda rows: as_file(rows, "a.tsv"),
    "Parquet": lambda rows: as_file(rows, "a.parquet"),
    "JSON text in Parquet": lambda rows: as_file(with_json_text(rows), "a.parquet"),
    "Arrow": lambda rows: as_file(rows, "a.arrow"),
    "generator": lambda rows: (row for row in rows),
    "iterable": Iterable,
    "Dataset": lambda rows: datasets.Dataset(table_of(rows)),
    "IterableDataset": lambda rows: datasets.Dataset(table_of(rows)).to_iterable_dataset(),
}


def comparable(values):
    """As text, since the order of keys reaches the tokens. Only a turn's own keys may come in any order."""
    texts = []
    for value in values:
        if isinstance(value, Conversation):
            value = value._replace(turns=[sorted(turn.items()) for turn in value.turns], is_plain=False)
        texts.append(repr(value))
    return texts


@pytest.mark.parametrize("form", FORMS)
def test_every_shape_reads_as_it_does_from_json_lines(form):
    for shape, rows in SHAPES.items():
        options = OPTIONS.get(shape, {})
        expected = source_of(as_file(rows, "expected.jsonl"), **options)
        source = source_of(FORMS[form](rows), **options)
        assert len(values_of(expected)) == len(rows)
        assert comparable(values_of(source)) == comparable(values_of(expected)), shape
        assert source.is_new_shape == expected.is_new_shape == (shape not in ("messages", "parts", "both")), shape


@pytest.mark.parametrize("shape", SHAPES)
def test_a_recorded_object_gives_the_same_values(shape):
    source = source_of(Iterable(SHAPES[shape]), **OPTIONS.get(shape, {}))
    (chunk,) = source.inputs[0].recorded(source.reading, Path("cache")).chunks(source.reading, cursor=None)
    assert repr(chunk.parse().values) == repr(values_of(source))


def test_a_long_row_keeps_all_of_its_nested_columns():
    history = [["the cat", "sat"]] * (LONG_ROW_BYTES // 4)
    source = source_of(
        as_file([{"question": "the cat", "answer": "sat", "Before": history}], "a.jsonl"), **OPTIONS["renamed"]
    )
    assert values_of(source)[0].turns == [ASK, ANSWER] * (len(history) + 1)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_columns_renames_ids_too(name):
    rows = [{"tokens": [1, 2], "targets": [-100, 2], "labels": [7, 7]}]
    source = source_of(as_file(rows, name), columns={"input_ids": "tokens", "labels": "targets"})
    parsed = next(source.inputs[0].chunks(source.reading, cursor=None)).parse()
    ids, labels = (parsed.table.ids, parsed.table.labels) if parsed.table else parsed.values[0][:2]
    assert (ids.tolist(), labels.tolist()) == ([1, 2], [-100, 2])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("row", "kind", "note"),
    [
        (ALPACA | {"text": "a"}, "text", "set columns to {instruction: instruction, output: output}"),
        ({"messages": [ASK], "prompt": "a", "completion": "b"}, "messages", "also have prompt with completion"),
        ({"messages": [ASK], "system": "a"}, "messages", "{messages: messages, system: system}"),
        (ALPACA | {"context": "a"}, "instruction", "{instruction: instruction, output: output, input: context}"),
        ({"prompt": "a", "completion": "b", "label": False}, "prompt", "every completion is trained on"),
        ({"input_ids": [1, 2], "assistant_masks": [0, 1]}, "input_ids", "assistant_masks is not read"),
        ({"messages": [ASK], "prompt": "a", "id": 1}, "messages", None),
        (ALPACA | {"system": None}, "instruction", None),
    ],
    ids=str,
)
def test_a_note_names_the_columns_that_are_left_aside(name, row, kind, note):
    source = source_of(as_file([row], name))
    assert source.reading.kind == kind
    assert [note in text for text in source.notes] == ([True] if note else [])


def test_columns_chooses_the_shape():
    source = source_of([ALPACA | {"text": "a"}], columns={"instruction": "instruction", "output": "output"})
    assert (values_of(source), source.notes) == ([CHAT], [])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"question": "a", "answers": "b"}], {"columns": QUESTIONS}, "no column 'answer'.*Did you mean 'answers'"),
        (
            [{"question": "a", "answer": "b", "context": "c"}],
            {"columns": QUESTIONS | {"input": "contxt"}},
            "'contxt', which no row has. Did you mean 'context'",
        ),
        ([ALPACA | {"topic": "a"}], {"prompt_format": "{topik} {instruction}"}, "Did you mean 'topic'"),
        ([ALPACA], {"prompt_format": "{input}"}, "leaves out the column instruction"),
        ([ALPACA], {"prompt_format": "{instruction} {output}"}, "follows it anyway"),
        ([{"prompt": [ASK], "completion": [ANSWER]}], {"prompt_format": "{prompt}"}, "holds turns"),
        ([SHAREGPT], {"prompt_format": "{instruction}"}, "needs rows with an instruction or a prompt"),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_setting_that_fits_no_row_is_refused_even_if_bad_rows_are_skipped(name, rows, options, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        source_of(as_file(rows, name), skip_bad_rows=True, **options)


def test_a_column_that_is_not_found_early_in_a_long_source_gets_a_note():
    rows = [{"question": "a", "answer": "b"}] * 30_000
    source = source_of(rows, columns=QUESTIONS | {"input": "context"})
    assert source.notes == ["columns names the column 'context', which none of the first 20,000 rows has."]


def test_a_setting_may_serve_only_some_sources():
    Path("held.txt").write_text("the cat")
    train = as_file([{"question": "a", "answer": "b"}], "a.jsonl")
    sources = sources_of(train, validation_file="held.txt", columns=QUESTIONS, prompt_format="<{instruction}>")
    assert values_of(sources.train[0]) == [Completion("<a>", "b")]
    assert sources.evaluation[0].reading.shape_rules() == {}
    assert len(sources.evaluation[0].notes) == 2


def test_leaving_out_a_column_of_chats_keeps_the_token_store_of_text():
    assert source_of([{"text": "a", "images": ["a.png"]}], columns={"images": None}).reading == Reading("text")


def test_each_source_of_a_mixture_may_name_its_own_columns():
    entries = [
        {"path": as_file([{"question": "the cat", "answer": "sat"}], "a.jsonl")},
        {"path": as_file([{"dialogue": [ASK, ANSWER]}], "b.jsonl"), "columns": {"messages": "dialogue"}},
        {"path": as_file([ALPACA], "c.jsonl"), "columns": {}},
    ]
    sources = discover(DataArguments(train_file=entries, columns=QUESTIONS), hub={}, evaluate=False)
    assert [values_of(source) for source in sources.train] == [[CHAT]] * 3


def test_stray_files_are_left_out_of_a_folder_of_instructions():
    Path("data").mkdir()
    as_file([{"year": 1}], "data/a.csv")
    Path("data/b.txt").write_text("the dog")
    as_file([ALPACA], "data/c.jsonl")
    as_file([ALPACA], "data/d.csv")
    source = source_of("data")
    assert values_of(source) == [CHAT, CHAT]
    assert source.left_out == {"data/a.csv": "has no instruction", "data/b.txt": "has no instruction"}
    with pytest.raises(UserError, match=r"c\.jsonl, line 1: there is no column 'question'"):
        source_of("data", columns=QUESTIONS)


def test_a_spreadsheets_empty_row_is_counted():
    Path("a.csv").write_text("instruction,output\nthe cat,sat\n,\n")
    source = source_of("a.csv")
    rows = next(source.inputs[0].chunks(source.reading, cursor=None)).parse()
    assert (rows.values, rows.bad, rows.skipped) == ([CHAT], [], {"empty": 1})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"instruction": "a", "output": "b", "output": "c"}'),
        ("a.json", '[{"instruction": "a", "output": "b", "output": "c"}]'),
        ("a.csv", "instruction,output,output\na,b,c"),
    ],
)
def test_a_repeated_column_is_refused(name, content):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=r"'output' occurs twice|two columns are named 'output'"):
        values_of(source_of(name))


def test_an_image_in_a_table_is_a_bad_row():
    source = source_of(as_file([ALPACA, ALPACA | {"image": b"\x89PNG"}], "a.parquet"))
    ((number, reason),) = next(source.inputs[0].chunks(source.reading, cursor=None)).parse().bad
    assert number == 2
    assert "only text can be trained on" in reason


def test_the_limit_on_a_rows_length_counts_all_of_its_texts():
    piece = "x" * (MAX_ROW_BYTES // 64)
    assert not is_too_long(Conversation([{"content": piece}] * 64))
    assert is_too_long(Conversation([{"content": piece}] * 64, tools=[{"function": {"name": "f"}}]))


def test_a_trained_tokenizer_gets_every_text():
    texts = list(source_of([{"conversations": [ASK, calling({"to": "é"}) | {"reasoning": "hm"}]}]).texts(100))
    assert texts == ["the cat", "hm", '{"name": "say", "arguments": {"to": "é"}}']
    assert list(source_of([ALPACA], prompt_format="{instruction} ").texts(100)) == ["the cat sat"]


def test_only_the_settings_that_are_given_name_a_trained_tokenizer():
    assert str(Reading("text")) == "Reading(kind='text', text_column=None, text_split='file', chunk_bytes=2097152)"
    readings = [Reading(), Reading(columns=(("text", "a"),)), Reading(prompt_format="{a}")]
    assert len({str(reading) for reading in readings}) == 3


def test_a_stored_run_can_have_its_raw_turns():
    Path("data").mkdir()
    turn = {"role": "human", "content": ["a"]}
    as_file([{"messages": [turn], "chat_template_kwargs": {"a": 1}}], "data/a.parquet")
    as_file([SHAREGPT], "data/b.csv")
    source = source_of("data")
    assert len(values_of(source)) == 2
    for former in (source.as_last_released(), source.as_first_released()):
        assert values_of(former) == [([turn], None)]
        assert former.left_out == {"data/b.csv": "has no messages"}
        assert not former.reading.restores_json


def test_a_row_of_an_array_is_not_plain_where_its_raw_turns_have_other_orders_of_keys():
    rows = [{"id": 1, "messages": [calling(dict.fromkeys(keys, 1))]} for keys in (["to", "text"], ["text", "to"])]
    source = source_of(as_file(rows, "a.json"))
    pairs = zip(values_of(source), values_of(source.as_last_released()), strict=True)
    assert [(chat.is_plain, repr(chat.turns) == repr(raw)) for chat, (raw, _) in pairs] == [
        (False, False),
        (True, True),
    ]


@pytest.mark.parametrize("row", [{"text": "a"}, {"input_ids": [1]}, ALPACA, SHAREGPT], ids=str)
def test_other_sources_have_no_former_reading(row):
    source = source_of(as_file([row], "a.jsonl"))
    assert source.as_last_released() == source


def test_a_stored_run_that_skipped_its_instructions_goes_on_skipping_them():
    name = as_file([ALPACA, {"text": "a"}], "a.jsonl")
    source = source_of(name, skip_bad_rows=True)
    assert source.reading.kind == "instruction"
    assert source.as_last_released().reading == Reading("text", skip_bad_rows=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"columns": {"instructon": "a"}}, "unknown key 'instructon'. Did you mean 'instruction'"),
        ({"columns": {"question": "instruction"}}, "as in {instruction: question}"),
        ({"columns": {"instruction": "a"}}, "output is missing"),
        ({"columns": {"input": "a"}}, "instruction and output"),
        ({"columns": {"instruction": "a", "completion": "b"}}, "is no column of rows with"),
        ({"columns": {"instruction": "a", "output": "a"}}, "named twice"),
        ({"columns": {"text": None}}, "cannot be left out"),
        ({"columns": {"text": ["a", "b"]}}, "the name of one column"),
        ({"columns": {"text": "a"}, "text_column": "a"}, "Keep one of them"),
        (
            {"train_file": [{"path": "a.jsonl", "columns": {"prompt": "a"}}]},
            "entry 1: columns: .*completion is missing",
        ),
        ({"prompt_format": "Q:"}, "has no field"),
        ({"prompt_format": "{history}{instruction}"}, "Use a chat template"),
        ({"prompt_format": "{instruction}", "columns": {"messages": "a"}}, "columns chooses others"),
        ({"prompt_format": "{instruction}", "text_column": "a"}, "text_column chooses others"),
        *[({"prompt_format": text}, "is no field") for text in ("{a.b}", "{a[0]}", "{a!r}", "{a:9}", "{}", "{a", "a}")],
    ],
    ids=str,
)
def test_a_mistake_in_the_settings_is_named(given, message):
    settings = {"model_type": "gpt2", "train_file": as_file([ALPACA], "a.jsonl"), **given}
    with pytest.raises(UserError, match=message):
        from_python(None, settings, set())
