"""Each stored token leads back to the line or row that a user would open."""

import json
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_clm import UserError
from hf_clm.cli import main
from hf_clm.commands.row_finder import RowFinder
from hf_clm.config.arguments import DataArguments
from hf_clm.data.reading.discovery import discover
from hf_clm.data.reading.inputs import FileInput
from hf_clm.data.reading.rows import Reading
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.store import filling
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.token_store import TokenStore
from tests import support
from tests.data.loading import documents_of, load
from tests.data.reading.test_formats import SAVINGS


def places_of(corpus):
    return [str(corpus.places.at(start)) for start in corpus.bounds[:-1].tolist()]


# Each file has the documents "a", "b…" and "c", among rows that are empty or bad.
FILES = {
    "a.jsonl": ('\n{"text": "a"}\n{"text": ""}\n{oops\n \n{"text": "b\\nb"}\n{"text": 1}\n"c"\n', "line", [2, 6, 8]),
    "indented.json": (json.dumps([{"text": t} for t in ["a", " ", "b\nb", 1, "c"]], indent=1), "line", [2, 8, 14]),
    "one-line.json": (json.dumps([{"text": t} for t in ["", "a", 1, "b\nb", "c"]]) + "\n", "row", [2, 4, 5]),
    "a.csv": ('sep=;\nid;text\n1;a\n\n2;\n3;"b\n\nb"\n4;x;y\n"5\n";c\n', "line", [3, 6, 10]),
    "a.tsv": ('\ntext\tid\na\t1\n\t\n"b\nb"\t2\nc\t3\n', "line", [3, 5, 7]),
    "line.txt": ("\na\n \nb\n\f\nc\n", "line", [2, 4, 6]),
    "paragraph.txt": ("\n\na\n\nb\nb\n \n\n\f\n\nc\n", "line", [3, 5, 11]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving(name, tokenizer):
    content, unit, numbers = FILES[name]
    split = Path(name).stem if name.endswith(".txt") else "file"
    for number, save in enumerate(SAVINGS.values()):
        Path(name).write_bytes(save(content))
        corpus, _ = load(name, skip_bad_rows=True, text_split=split, chunk_bytes=9 if number % 2 else 1 << 20)
        assert [tokenizer.decode(ids)[0] for ids in documents_of(corpus)] == ["a", "b", "c"]
        assert places_of(corpus) == [f"{name}, {unit} {number}" for number in numbers]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_tables_count_rows(name):
    table = pa.table({"input_ids": [[], [4, 5], None, [7], [6, -1], [8, 9]]})
    if name == "a.parquet":
        pq.write_table(table, name, row_group_size=2)
    else:
        with pa.ipc.new_file(name, table.schema) as file:
            file.write_table(table, max_chunksize=4)
    corpus, _ = load(name, skip_bad_rows=True)
    assert documents_of(corpus) == [[4, 5], [8, 9]]
    assert places_of(corpus) == [f"{name}, row 2", f"{name}, row 6"]


def test_files_of_one_content_keep_their_own_names_also_once_renamed():
    for name in ("data/a.jsonl", "data/c.jsonl"):
        support.write_jsonl(name, [[], [3, 4]])
    pq.write_table(pa.table({"input_ids": [[5, 6]]}), "data/b.parquet")
    assert places_of(load("data")[0]) == ["data/a.jsonl, line 2", "data/b.parquet, row 1", "data/c.jsonl, line 2"]
    Path("data").rename("other")
    assert places_of(load("other")[0])[0] == "other/a.jsonl, line 2"


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_preparing_that_was_interrupted(name, monkeypatch):
    rows = [{"input_ids": [number, number]} for number in range(1, 40)]
    Path(name).write_text(json.dumps(rows) if name == "a.json" else "\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(filling, "_PART_TOKENS", 8)
    load(name, chunk_bytes=50)
    for index in sorted(Path("cache").rglob("part-*.json"))[2:]:
        index.unlink()
    corpus, _ = load(name, chunk_bytes=70)
    assert [corpus.places.at(start).number for start in corpus.bounds[:-1]] == list(range(1, 40))


def test_an_array_on_one_line_names_its_bad_row_and_counts_on_from_a_cursor():
    Path("a.json").write_text('["a", "b", 3, "d"]')
    with pytest.raises(UserError, match=r"a\.json, row 3: "):
        load("a.json")
    rows = next(FileInput(Path("a.json")).chunks(Reading(kind="text"), [6, 1, True])).parse()
    assert (rows.values, rows.unit, rows.numbers) == (["b", "d"], "row", [2, 4])


@pytest.mark.parametrize(("split", "chunk_bytes"), [("file", 1 << 20), ("file", 300), ("paragraph", 300)])
def test_a_token_of_plain_text_leads_to_its_own_line(split, chunk_bytes, tokenizer):
    lines = [f"{text} #" if number % 4 else "" for number, text in enumerate(support.texts(40), 1)]
    Path("a.txt").write_bytes("\r\n".join(lines).encode())
    finder = RowFinder(tokenizer, Path())
    found = []
    for corpus in load("a.txt", text_split=split, chunk_bytes=chunk_bytes)[0].hold_out(30):
        ids = corpus.read(0, corpus.tokens).ids.tolist()
        marks = [place for place, token in enumerate(ids) if "#" in tokenizer.decode([token])]
        found += [finder.find(corpus.places, place)["row"] for place in marks]
    assert sorted(found) == [number for number, line in enumerate(lines, 1) if line]


def data_set_places(**options):
    """For each row, which is [its split's id, its number there], the place that is given for it."""
    sources = discover(DataArguments(**options), {"cache_dir": "cache"}, evaluate=True)
    found = {}
    for source in sources.train + sources.evaluation:
        documents, _ = TokenStore(Path("cache"), Encoder(source.reading, vocab_size=100)).load(
            source.inputs, quiet=True
        )
        corpus = Corpus.of(documents)
        found |= dict(zip(map(tuple, documents_of(corpus)), places_of(corpus), strict=True))
    return found


def test_a_data_sets_rows_are_counted_within_their_split():
    splits = {"one": 1, "two": 2, "test": 3}
    rows = {name: {"input_ids": [[split, row] for row in (1, 2)]} for name, split in splits.items()}
    datasets.DatasetDict({name: datasets.Dataset.from_dict(rows[name]) for name in rows}).save_to_disk("set")
    expected = {(splits[name], row): f"set (split {name}), row {row}" for name in splits for row in (1, 2)}
    assert data_set_places(dataset_name="set", dataset_train_split="two+one") == expected


def test_joined_and_shuffled_data_sets_name_the_entrys_own_row():
    for number, name in enumerate("ab"):
        support.write_jsonl(f"{name}/train.jsonl", [[number, row] for row in range(1, 13)])
    entries = [{"path": "a", "fraction": 1}, {"path": "b", "fraction": 2}]
    expected = {(0, row): f"a (split train), row {row}" for row in range(1, 7)}
    expected |= {(1, row): f"b (split train), row {row}" for row in range(1, 13)}
    assert data_set_places(datasets=entries, test_split_size=0.3) == expected


def test_a_row_number_costs_the_store_about_four_bytes():
    load(support.write_jsonl("a.jsonl", [[3, 4]] * 4000))
    (part,) = Path("cache").rglob("part-*.arrow")
    table = pa.ipc.open_stream(part.read_bytes()).read_all()
    assert table.nbytes - table.select(["input_ids", "labels", "continues", "checksum"]).nbytes < 4.2 * 4000


@pytest.mark.parametrize(
    ("command", "key"),
    [(["inspect", "out", "--step", "2", "--score"], "rows"), (["eval", "out", "--worst", "3"], "worst")],
)
def test_a_store_of_the_last_release_says_that_it_lacks_row_numbers(command, key, capsys, monkeypatch):
    shutil.copytree(Path(__file__).with_name("without-row-numbers"), ".", dirs_exist_ok=True)
    (store,) = Path("cache").rglob("store.json")
    run = support.contents("out")

    def rows(*flags):
        assert main([*command, "--json", "--use_cpu", *flags]) == 0
        output = capsys.readouterr()
        return json.loads(output.out)[key], output.err

    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "encode", None)
        before, message = rows()
    assert {(row["file"], row["row"]) for row in before} == {("rows.jsonl", None)}
    assert "lacks row numbers for rows.jsonl" in message and "add --overwrite_cache true once" in message

    after, message = rows("--overwrite_cache", "true")
    assert [row["row"] for row in after] == [int(row["text"].split()[0]) for row in before]
    assert "lacks" not in message and rows()[0] == after
    assert list(Path("cache").rglob("store.json")) == [store] and support.contents("out") == run
