"""The same rows give the same tokens from every kind of source, and only the rows that were asked for."""

import json
import os
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import IterableDataset
from transformers import AutoTokenizer

import hf_clm
from hf_clm import UserError
from hf_clm.config.settings import from_python
from hf_clm.data.reading import files
from hf_clm.job.preparing import prepare_job
from hf_clm.job.request import Objects
from tests import support
from tests.data.loading import documents_of
from tests.support import id_rows, write_jsonl

TEMPLATE = "{{ tools | tojson }}{% for message in messages %}{{ message | tojson }}{% endfor %}"
ROWS = [[1 + number // 90, 3 + number % 90, 5] for number in range(2500)]


def call(arguments, **more):
    calls = [{"function": {"name": "find", "arguments": arguments}}]
    function = {"name": "find", "parameters": {key: {"type": "any"} for key in arguments}}
    tools = [{"type": "function", "function": function}]
    answer = {"role": "assistant", **more, "tool_calls": calls}
    return {"messages": [{"role": "user", "content": "the cat"}, answer], "tools": tools}


CALLS = [call({"mat": "red"}, content=""), call({"tree": {"tall": True}}), call({"tree": {"age": 3}}, content="a")]


def job(base, train=None, **given):
    objects = Objects(train_dataset=train)
    given = {
        "model_name_or_path": base,
        "use_cpu": True,
        "per_device_train_batch_size": 1,
        "cache_dir": "cache",
        **given,
    }
    return prepare_job(from_python(None, given, objects.replaced_keys()), objects)


def documents(base, train=None, **given):
    return documents_of(job(base, train, **given).data.train.corpus)


def streamed(stream, start, count):
    rows = stream.starting_at(start)
    return [next(rows)["input_ids"].tolist() for _ in range(count)]


def save_table(table, name):
    if name.endswith("parquet"):
        pq.write_table(table, name)
    else:
        with (pa.ipc.new_file if name.endswith("feather") else pa.ipc.new_stream)(name, table.schema) as file:
            file.write_table(table)
    return {"train_file": name}


def loaded(**options):
    return datasets.load_dataset("json", data_files="calls.jsonl", split="train", cache_dir="loaded", **options)


SOURCES = {
    "JSON": lambda: {"train_file": "calls.jsonl"},
    "list": lambda: {"train": CALLS},
    "Parquet": lambda: save_table(pa.Table.from_pylist(CALLS), "a.parquet"),
    "Arrow": lambda: save_table(pa.Table.from_pylist(CALLS), "a.arrow"),
    "Feather": lambda: save_table(pa.Table.from_pylist(CALLS), "a.feather"),
    "Dataset": lambda: {"train": datasets.Dataset(pa.Table.from_pylist(CALLS))},
    "transform": lambda: {"train": datasets.Dataset(pa.Table.from_pylist(CALLS)).with_transform(dict)},
    "iterable": lambda: {"train": datasets.Dataset(pa.Table.from_pylist(CALLS)).to_iterable_dataset()},
    "untyped": lambda: {"train": datasets.Dataset(pa.Table.from_pylist(CALLS)).to_iterable_dataset().map(dict)},
    "Json": lambda: {"train": loaded()},
    "Json streamed": lambda: {"train": loaded(streaming=True)},
    "Json iterable": lambda: {"train": loaded().to_iterable_dataset()},
    "Json in Parquet": lambda: save_table(loaded().data.table, "a.parquet"),
    "Json in Arrow": lambda: save_table(loaded().data.table, "a.arrow"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_tool_calls_give_the_tokens_of_their_json(source, text_base):
    write_jsonl("calls.jsonl", CALLS)
    Path("calls.jinja").write_text(TEMPLATE)
    tokenizer = AutoTokenizer.from_pretrained(text_base)
    ids_by_document = documents(text_base, **SOURCES[source](), chat_template="calls.jinja")
    assert [tokenizer.decode(ids[:-1]) for ids in ids_by_document] == [
        "".join(map(json.dumps, [row["tools"], *row["messages"]])) for row in CALLS
    ]


def test_a_null_within_json_stays(text_base):
    Path("calls.jinja").write_text(TEMPLATE)
    rows = [call({"mat": None}, content=""), *CALLS]
    wanted = documents(text_base, train_file=write_jsonl("calls.jsonl", rows), chat_template="calls.jinja")
    assert "null" in AutoTokenizer.from_pretrained(text_base).decode(wanted[0])
    for dataset in (loaded(), loaded().to_iterable_dataset()):
        assert documents(text_base, dataset, chat_template="calls.jinja") == wanted


@pytest.mark.slow_after_first
@pytest.mark.parametrize("streaming", [False, True])
def test_formatted_rows_reach_training_and_evaluation_and_the_runs_identity(streaming, text_base):
    name = write_jsonl("a.jsonl", [{"question": "the cat", "answer": " sat"}])
    columns = {"instruction": "question", "output": "answer"}
    given = {"train_file": name, "validation_file": name, "columns": columns, "streaming": streaming, "max_steps": 1}
    first, second = (job(text_base, **given, prompt_format=text) for text in ("a {question}", "the {question}"))
    tokenizer = AutoTokenizer.from_pretrained(text_base)
    expected = [*tokenizer("a the cat sat")["input_ids"], tokenizer.eos_token_id]
    trained = streamed(first.data.train, 0, 1) if streaming else documents_of(first.data.train.corpus)
    assert trained == [expected]
    assert [documents_of(samples.corpus) for samples in first.data.evaluation.values()] == [[expected]]
    assert first.folder != second.folder


def test_a_column_of_nulls_is_no_column(text_base):
    table = pa.table({"input_ids": pa.nulls(2, pa.list_(pa.int32())), "text": ["the cat", "a dog"]})
    wanted = documents(text_base, [{"text": "the cat"}, {"text": "a dog"}], packing=False)
    assert documents(text_base, **save_table(table, "a.parquet"), packing=False) == wanted
    assert documents(text_base, datasets.Dataset(table).to_iterable_dataset(), packing=False) == wanted


class Once(IterableDataset):
    def __init__(self, rows):
        self.rows = ({"input_ids": row} for row in rows)

    def __iter__(self):
        for row in self.rows:  # noqa: UP028, since `yield from` would close the source with each iterator
            yield row


class FromFile(IterableDataset):
    def __len__(self):
        return 9

    def __iter__(self):
        return map(json.loads, Path("a.jsonl").read_text().splitlines())


def test_an_iterable_that_gives_its_rows_once(base):
    assert documents(base, Once(ROWS)) == ROWS


@pytest.mark.parametrize("count", [20, 2500])
def test_a_stream_that_gives_its_rows_once(count, base):
    stream = job(base, Once(ROWS[:count]), streaming=True, max_steps=1, shuffle_buffer=300).data.train
    rows = stream.starting_at(0)
    assert sorted(next(rows)["input_ids"].tolist() for _ in range(count)) == ROWS[:count]
    with pytest.raises(UserError, match="train_dataset can be iterated only once"):
        next(rows)


def test_the_trainer_itself_uses_up_no_rows():
    args = hf_clm.ClmTrainingArguments("out", max_steps=3, per_device_train_batch_size=100, use_cpu=True, fast=False)
    trainer = hf_clm.ClmTrainer(support.tiny_model("llama"), args, train_dataset=Once(ROWS))
    assert [row for batch in trainer.get_train_dataloader() for row in batch["input_ids"].tolist()] == ROWS[:300]
    trainer = hf_clm.ClmTrainer(support.tiny_model("llama"), args, eval_dataset=Once(ROWS[:300]))
    assert trainer.evaluate()["eval_tokens"] == 600


def test_training_a_tokenizer_uses_up_no_rows():
    class Texts(Once):
        def __init__(self):
            self.rows = ({"text": text} for text in support.texts(1100))

    prepared = job(None, Texts(), model_type="gpt2", train_tokenizer_vocab_size=280)
    ids_by_document = documents_of(prepared.data.train.corpus)
    assert [prepared.model.tokenizer.decode(ids[:-1]) for ids in ids_by_document] == support.texts(1100)


@pytest.mark.parametrize("make", [FromFile, lambda: datasets.IterableDataset.from_generator(FromFile().__iter__)])
def test_an_object_whose_source_changed(make, base):
    for seed in (0, 1, 0):
        write_jsonl("a.jsonl", id_rows(9, seed=seed))
        assert documents(base, make()) == id_rows(9, seed=seed)
    assert len(list(Path("cache").rglob("*.arrow"))) == 2


def test_a_shuffled_stream_resumes_with_the_rows_of_its_buffer(base):
    def stream():
        rows = datasets.Dataset.from_dict({"input_ids": ROWS}).to_iterable_dataset(4).shuffle(0, buffer_size=500)
        return job(base, rows, streaming=True, max_steps=1, shuffle_buffer=100).data.train

    whole = streamed(stream(), start=0, count=2500)
    stopped = stream()
    streamed(stopped, start=0, count=1250)
    resumed = stream()
    resumed.restore(json.loads(json.dumps(stopped.position(1250))))
    assert sorted(whole) == ROWS
    assert streamed(resumed, start=1250, count=1250) == whole[1250:]


def test_a_stream_with_a_format_is_known_by_its_formatted_rows(base):
    rows = datasets.Dataset.from_dict({"input_ids": ROWS[:9]}).to_iterable_dataset()
    plain, formatted = (job(base, each, streaming=True, max_steps=1) for each in (rows, rows.with_format("torch")))
    assert plain.identity["training data"] != formatted.identity["training data"]


SPLITS = {name: id_rows(8, seed=seed) for seed, name in enumerate(["train_sft", "train_gen", "test_sft", "test_gen"])}


def save_splits(layout):
    if layout == "saved":
        sets = {name: datasets.Dataset.from_dict({"input_ids": rows}) for name, rows in SPLITS.items()}
        datasets.DatasetDict(sets).save_to_disk("set")
        return
    for name, rows in SPLITS.items():
        write_jsonl(f"set/{layout.format(name)}", rows)


@pytest.mark.parametrize("layout", ["data/{}-00000-of-00001.jsonl", "saved"])
@pytest.mark.parametrize("key", ["train_file", "dataset_name"])
def test_declared_splits_must_be_chosen_from(layout, key, base):
    save_splits(layout)
    given = {key: str(Path("set").absolute())}
    with pytest.raises(UserError, match=r"train_gen.*dataset_train_split"):
        job(base, **given)
    with pytest.raises(UserError, match=r"has no train_dpo split, only .*train_sft.*Change dataset_train_split"):
        job(base, **given, dataset_train_split="train_dpo")
    chosen = job(base, **given, dataset_train_split="train_sft", dataset_test_split="test_gen")
    assert documents_of(chosen.data.train.corpus) == SPLITS["train_sft"]
    assert documents_of(chosen.data.eval_dataset.corpus) == SPLITS["test_gen"]
    assert any("train_sft" in str(path) for path in chosen.data_files)
    assert (
        documents(base, **given, dataset_train_split="train_gen+train_sft") == SPLITS["train_gen"] + SPLITS["train_sft"]
    )


@pytest.mark.parametrize("layout", ["{}.jsonl", "{}/0.jsonl"])
def test_names_that_may_be_splits_are_pointed_out(layout, base, capsys):
    save_splits(layout)
    assert len(documents(base, train_file="set")) == 16
    assert "all of train_gen, train_sft in set are read" in capsys.readouterr().out
    assert documents(base, train_file="set", dataset_train_split="train_sft") == SPLITS["train_sft"]
    with pytest.raises(UserError, match="dataset_train_split chooses from a folder"):
        job(base, train_file=f"set/{layout.format('train_sft')}", dataset_train_split="train_sft")


def test_a_stored_run_keeps_both_splits(base, capsys):
    save_splits("{}-00000-of-00001.jsonl")
    given = {"model_name_or_path": base, "train_file": "set", "use_cpu": True, "max_steps": 1}
    folder = hf_clm.train(given, dataset_train_split="train_gen+train_sft").args.output_dir
    assert hf_clm.train(given).args.output_dir == folder
    assert "goes on reading all that it began with" in capsys.readouterr().out
    with pytest.raises(UserError, match="Choose one with"):
        hf_clm.train(given, seed=1)


@pytest.mark.parametrize(("pattern", "output"), [("data", "data/out"), ("data/**/*", "data/out"), ("data", "data")])
def test_a_runs_files_and_its_cache_are_not_data(pattern, output, text_base):
    path = write_jsonl("data/texts.jsonl", [{"text": text} for text in support.texts(9)])
    given = {"train_file": pattern, "output_dir": output, "cache_dir": "data/cache", "max_steps": 1, "save_steps": 1}
    hf_clm.train(given, model_name_or_path=text_base, use_cpu=True, per_device_train_batch_size=1)
    assert job(text_base, **given).data_files == [Path(path)]
    shutil.copy(path, f"{output}/more.jsonl")
    assert set(job(text_base, **given, resume_from_checkpoint=False).data_files) == {
        Path(path),
        Path(output, "more.jsonl"),
    }


def test_datasets_may_not_read_a_runs_files(base):
    write_jsonl("data/rows.jsonl", id_rows(9))
    given = {"dataset_name": str(Path("data").absolute()), "output_dir": "data/out", "max_steps": 1}
    hf_clm.train(given, model_name_or_path=base, use_cpu=True)
    with pytest.raises(UserError, match=r"a run wrote it. Move output_dir"):
        job(base, **given)


@pytest.mark.parametrize("pattern", ["data", "data/**/*.txt"])
def test_runs_are_looked_for_once_for_a_folder_and_not_for_each_file(pattern, monkeypatch):
    Path("data/deep").mkdir(parents=True)
    for number in range(100):
        Path(f"data/deep/{number}.txt").write_text("a")
    asked = []
    monkeypatch.setattr(os.path, "isfile", lambda path: asked.append(path))
    assert len(files.select((pattern,), ("train",)).files) == 100
    assert 0 < len(asked) < 100
