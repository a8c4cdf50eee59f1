"""Files as people save them give the tokens of a clean file, and a bad row is named."""

import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_clm import UserError
from hf_clm.data.reading import files, opening
from hf_clm.data.reading.formats import json_array
from tests.data.loading import documents, load

TEXTS = [
    "the cat sat.",
    "2024-01-05",
    "007",
    "null",
    'say "café", 東京; ok\tthen',
    "two\nlines",
    "line\u2028separator",
    "NaN",
]
ROWS = [{"text": text, "id": number} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("id", "text"), ending="\n"):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator=ending)
    writer.writerow(header)
    for row in ROWS:
        writer.writerow([row[name.lower()] for name in header])
    return out.getvalue()


def arrow(writer):
    sink = pa.BufferOutputStream()
    with writer(sink, pa.Table.from_pylist(ROWS).schema) as file:
        for row in ROWS:
            file.write_table(pa.Table.from_pylist([row]))
    return sink.getvalue().to_pybytes()


TEXTUAL = {
    "a.jsonl": LINES, "lines.json": LINES, "A.JSONL": LINES.replace('"text"', '"TEXT"'),
    "blank.jsonl": "\n" + LINES.replace("}\n", "}\n \n"),
    "array.json": json.dumps(ROWS), "indented.jsonl": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "strings.json": json.dumps(TEXTS),
    "objects.json": "".join(json.dumps(row, indent=1) + "\n" for row in ROWS), "no-suffix": LINES,
    "a.csv": table(), "semicolons.csv": table(";"), "a.tsv": table("\t"), "UPPER.CSV": table(header=("Id", "Text")),
    "excel.csv": "sep=;\n" + table(";"), "single.csv": table(header=("text",)),
}  # fmt: skip
SAVINGS = {
    "clean": str.encode, "mark": lambda t: t.encode("utf-8-sig"), "crlf": lambda t: t.replace("\n", "\r\n").encode(),
    "cr": lambda t: t.replace("\n", "\r").encode(), "unended": lambda t: t.rstrip("\n").encode(),
    "utf-16": lambda t: t.replace("\n", "\r\n").encode("utf-16"), "bare utf-16": lambda t: t.encode("utf-16-be"),
    "gzip": lambda t: gzip.compress(t.encode("utf-8-sig")), "bz2": lambda t: bz2.compress(t.encode()),
    "xz": lambda t: lzma.compress(t.encode("utf-16")), "zstd": lambda t: pa.compress(t.encode(), "zstd", asbytes=True),
}  # fmt: skip


def expected(tokenizer, texts):
    return [[*tokenizer(text)["input_ids"], tokenizer.eos_token_id] for text in texts]


@pytest.mark.parametrize("name", TEXTUAL)
def test_every_way_of_saving(name, tokenizer):
    for saving, encode in SAVINGS.items():
        for chunk in (16, 1 << 20):
            Path(name).write_bytes(encode(TEXTUAL[name]))
            assert documents(name, chunk_bytes=chunk, overwrite=True) == expected(tokenizer, TEXTS), (saving, chunk)


@pytest.mark.parametrize(
    ("split", "wanted"),
    [
        ("file", ["\nthe cat\nsat café\n \n\n東京 dog"]),
        ("paragraph", ["the cat\nsat café", "東京 dog"]),
        ("line", ["the cat", "sat café", "東京 dog"]),
    ],
)
def test_plain_text(split, wanted, tokenizer):
    for saving, encode in SAVINGS.items():
        for chunk in (12, 1 << 20):
            Path("a.txt").write_bytes(encode("\nthe cat\nsat café\n \n\n東京 dog"))
            ids_by_document = documents("a.txt", text_split=split, chunk_bytes=chunk, overwrite=True)
            assert [tokenizer.decode(ids[:-1]) for ids in ids_by_document] == wanted, (saving, chunk)


@pytest.mark.parametrize(
    ("name", "writer"),
    [("a.parquet", pq.ParquetWriter), ("stream.arrow", pa.ipc.new_stream), ("file.ARROW", pa.ipc.new_file)],
)
def test_columnar(name, writer, tokenizer):
    Path(name).write_bytes(arrow(writer))
    Path(name + ".gz").write_bytes(gzip.compress(arrow(writer)))
    assert documents(name) == documents(name + ".gz") == expected(tokenizer, TEXTS)
    Path(name).write_bytes(arrow(writer)[:-30])
    with pytest.raises(UserError, match="damaged or cut off"):
        documents(name)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["“the cat” sat", "Łódź has a cat", "東京 has a cat"])
def test_unmarked_utf16_need_not_start_in_ascii(text, encoding, tokenizer):
    Path("a.txt").write_bytes(text.encode(encoding))
    assert documents("a.txt") == expected(tokenizer, [text])


def test_zeros_at_the_start_of_utf8_spoil_only_their_row(tokenizer):
    Path("a.jsonl").write_bytes(bytes(8) + LINES.encode()[8:])
    assert documents("a.jsonl", skip_bad_rows=True) == expected(tokenizer, TEXTS[1:])


def test_a_space_after_each_delimiter_is_not_text(tokenizer):
    Path("a.csv").write_text('id, text\n1, cat\n2, " a, b"\n')
    assert documents("a.csv") == expected(tokenizer, ["cat", " a, b"])


def test_saved_datasets(tokenizer):
    rows = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk("saved", num_shards={"train": 2})
    datasets.load_from_disk("saved")["train"].map(lambda row: {"text": "cache"})
    assert documents("saved") == expected(tokenizer, TEXTS)


def test_a_folder_with_other_things_in_it(tokenizer):
    Path("data/sub").mkdir(parents=True)
    for name, text in {
        "b.jsonl": '{"text": "dog", "id": "x"}',
        "a.jsonl": '{"id": [1], "text": "cat"}',
        "sub/c.txt": "bird",
        "README.md": "no",
        ".hidden.jsonl": "{",
        "logo.png": "\0",
        "empty.jsonl": "",
    }.items():
        Path("data", name).write_text(text)
    assert documents("data") == expected(tokenizer, ["cat", "dog", "bird"])
    assert documents("data/*.jsonl") == expected(tokenizer, ["cat", "dog"])
    assert files.select(("data",), ("train",)).left_out == {
        "data/README.md": "not data",
        "data/logo.png": "not a known format",
    }


@pytest.mark.parametrize(
    "names",
    [
        ["a.jsonl", "b.jsonl", "contest.jsonl"], ["train.jsonl", "test.jsonl", "other.jsonl"],
        ["train/a.jsonl", "test/train.jsonl"],
        ["x-train-0.jsonl", "x_val.jsonl"], ["data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"],
        ["training1.jsonl", "pretrain.jsonl", "dev.jsonl"], ["my_train/a.jsonl", "my_train/b/c.jsonl", "eval.jsonl"],
    ],
)  # fmt: skip
def test_splits_are_those_that_datasets_infers(names):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(json.dumps({"text": name}))
    from_datasets = datasets.load_dataset("json", data_dir=str(Path("data").absolute()), split="train")["text"]
    selected = files.select(("data",), preferred_splits=("train",)).files
    assert [str(file.relative_to("data")) for file in selected] == list(from_datasets)


def test_a_file_that_is_not_data_marks_no_split():
    """By the names alone, `datasets` would find a train split of one picture."""
    Path("data").mkdir()
    Path("data/rows.jsonl").write_text('{"text": "cat"}')
    Path("data/train.png").write_bytes(b"\0")
    assert files.select(("data",), preferred_splits=("train",)).files == [Path("data/rows.jsonl")]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "csv"])
def test_padded_rows_keep_their_real_tokens(suffix):
    rows = [
        {"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, -100], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [0, 0, 8, 9], "labels": [-100, -100, 8, 9], "attention_mask": [0, 0, 1, 1]},
        {"input_ids": [5, 6], "labels": [5, -100], "attention_mask": [1, 1]},
        {"input_ids": [5], "labels": [5], "attention_mask": [1]},
        {"input_ids": [], "labels": [], "attention_mask": []},
    ]
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    elif suffix == "csv":
        Path("a.csv").write_text(
            "input_ids;labels;attention_mask\n" + "".join(";".join(map(str, row.values())) + "\n" for row in rows)
        )
    else:
        Path(f"a.{suffix}").write_text(json.dumps(rows) if suffix == "json" else "\n\n".join(map(json.dumps, rows)))
    corpus, tally = load(f"a.{suffix}")
    assert [part.tolist() for part in corpus.read(0, corpus.tokens)] == [[5, 6, 7, 8, 9], [-100, 6, 7, 8, 9]]
    assert (tally.documents, tally.tokens, tally.skipped) == (2, 5, {"nothing_to_predict": 2, "empty": 1})


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        *((b'{"text": "cat"}', bad, message) for bad, message in [
            (b'{"text": "ca', r"invalid JSON at column 10: Unterminated string\. Is the line cut off"),
            (b'{"text": "a\tb"}', r"invalid JSON at column 12: Invalid control character\. "),
            (b'{"text": "\xff"}', "UTF-8"), (b'{"text": "\\ud800"}', "UTF-8"),
            (b'{"text": 5}', "must be a string"), (b'{"text": null}', "must be a string"),
            (b"[1]", "must be an object"),
            (b'{"body": "x"}', "Columns found: 'body'"), (b'{"text": "a", "text": "b"}', "twice"),
            (b'{"text": "a", "x": ' + b"[" * 300 + b"]" * 300 + b"}", "nested deeper"),
            (b"[" * 100_000, "nested deeper"),
        ]),
        *((b'{"input_ids": [1, 2]}', b'{"input_ids": %s}' % bad, message) for bad, message in [
            (b"[1, -2]", "negative"), (b"[1, 2.5]", "whole numbers"), (b'[1, "2"]', "whole numbers"),
            (b"[true, 1]", "whole numbers"),
            (b"[1, null]", "whole numbers"), (b"[[1, 2]]", "whole numbers"), (b"null", "must be a list"),
            (b"[1, 1e30]", "too large"),
            (b'[1, 2], "labels": [1]', "must be as long"), (b'[1, 2], "labels": [1, -1]', "negative"),
            (b'[1]} {"input_ids": [1]', "invalid JSON"),
            (b'[1, 2], "x": ' + b"[" * 300 + b"]" * 300, "nested deeper"),
        ]),
    ],
    ids=lambda value: str(value)[:30],
)  # fmt: skip
def test_a_bad_row_is_named_or_counted(good, bad, message):
    Path("a.jsonl").write_bytes(b"\n".join([good, b"", bad, good]))
    for _ in ("read", "from the store"):
        with pytest.raises(UserError, match=rf"a\.jsonl, line 3: .*{message}"):
            load("a.jsonl")
        _, tally = load("a.jsonl", skip_bad_rows=True)
        assert (tally.documents, tally.skipped) == (2, {"bad_row": 1})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\ntwo \xe9\n", "a.txt, line 2: .*UTF-8"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "a.csv, line 3: the row has 3 cells"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "a.csv, line 3: invalid CSV"),
        ("a.csv", b"id,body\n1,a\n", "Columns found: 'id', 'body'"),
        ("a.csv", b"text,text\na,b\n", "unclear"),
        ("a.json", b'[{"text": "a"},\n{"text": "b', "a.json, line 2: .*cut off"),
        ("a.json", b'[{"text": "a"},\n{"text" "b"}, {"text": "and a long way to go"}]', "a.json, line 2: invalid JSON"),
        ("a.jsonl", b'{"title": "a", "body": "b"}', "Columns found: 'title', 'body'. Set text_column"),
        ("a.jsonl", b'{"input_ids": [1, 70000]}', "line 1: token id 70000 is outside"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-20], "damaged or cut off"),
        ("a.jsonl.zst", pa.compress(LINES.encode(), "zstd", asbytes=True)[:-20], "damaged or cut off"),
        ("a.zip", b"PK\3\4\0\0\0" + bytes(range(256)), "Unpack or convert"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(name)


def test_a_row_past_the_limit(monkeypatch):
    for module in (opening, json_array):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 100)
    rows = [{"text": text} for text in ("cat", "dog " * 200, "bird")]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("a.json").write_text(json.dumps(rows))
    for name, line in (("a.jsonl", 2), ("a.json", 1)):
        with pytest.raises(UserError, match=f"line {line}: the row is longer than the limit"):
            load(name, chunk_bytes=32)
    assert load("a.jsonl", chunk_bytes=32, skip_bad_rows=True)[1].documents == 2
