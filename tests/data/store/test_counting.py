"""Every row is trained on or counted, also where an earlier release stored the tokens."""

import bz2
import dataclasses
import json
import lzma
from pathlib import Path

import pytest

from hf_clm import UserError
from hf_clm.data.reading import compression
from hf_clm.data.store import recount
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.tally import Tally
from tests import support
from tests.data.loading import documents, load

WITH_BLANK_ROWS = {
    "a.txt": "\nthe cat\n\n \t\r\n\f\na dog\n ",
    "one.csv": 'text\n\nthe cat\n""\n \n\na dog\n\n',
    "two.csv": "id,text\n\n1,the cat\n,\n,,\n \n2,a dog\n\n",
}


@pytest.mark.parametrize("name", WITH_BLANK_ROWS)
@pytest.mark.parametrize("chunk_bytes", [3, 1000])
def test_blank_lines_are_counted_as_empty_rows(name, chunk_bytes):
    Path(name).write_text(WITH_BLANK_ROWS[name])
    for _ in ("read", "from the store"):
        _, tally = load(name, text_split="line", chunk_bytes=chunk_bytes)
        assert (tally.documents, tally.skipped) == (2, {"empty": 5})


def test_every_line_that_an_open_quote_swallows_is_counted():
    Path("a.csv").write_text('id,text\n1,the cat\n2,"a dog\n' + "3,a bird\n" * 99)
    _, tally = load("a.csv", skip_bad_rows=True)
    assert (tally.documents, tally.skipped) == (1, {"bad_row": 100})


def test_a_repeated_text_column_is_not_dropped_from_an_array():
    Path("a.json").write_text('[{"body": "a"}, {"body": "b", "body": "c"}]')
    with pytest.raises(UserError, match="'body' occurs twice"):
        load("a.json", text_column="body")


def store_as_release_1(name, monkeypatch, **options):
    """That release read with Python's own bz2 and lzma, and counted only the blank rows that reached the tokenizer."""
    encode = Encoder.encode
    to_json = Tally.to_json

    def without_blank_lines(self, chunk, label):
        rows = chunk.parse()
        rows.skipped.clear()
        chunk.make_rows = lambda: rows
        return encode(self, chunk, label)

    def unmarked(tally):
        return to_json(dataclasses.replace(tally, counts_blank_lines=False))

    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "encode", without_blank_lines)
        patch.setattr(Tally, "to_json", unmarked)
        patch.setattr(recount, "uncounted", lambda *_, **__: Tally())
        opener = {".bz2": bz2.open, ".xz": lzma.open}.get(Path(name).suffix)
        patch.setattr(compression, "_Streams", lambda path, codec: opener(path))
        return load(name, **options)


@pytest.mark.parametrize("name", WITH_BLANK_ROWS)
def test_an_earlier_store_is_recounted_once_and_not_tokenized_again(name, monkeypatch):
    Path(name).write_text(WITH_BLANK_ROWS[name])
    stored, earlier = store_as_release_1(name, monkeypatch, text_split="line")
    assert earlier.skipped["empty"] < 5
    monkeypatch.setattr(Encoder, "encode", None)
    for _ in ("counted", "remembered"):
        corpus, tally = load(name, text_split="line")
        assert (corpus.digest(), tally.documents, tally.skipped) == (stored.digest(), 2, {"empty": 5})
        monkeypatch.setattr(recount, "_count_rows", None)


def test_an_earlier_store_of_part_of_an_archive_is_not_trusted(monkeypatch):
    row = json.dumps({"input_ids": [1, 2]}).encode() + b"\n"
    Path("a.jsonl.bz2").write_bytes(bz2.compress(row) + b"??" + bz2.compress(row)[2:])
    Path("a.jsonl.xz").write_bytes(lzma.compress(row) + bytes(4) + lzma.compress(row))
    for name, message in (("a.jsonl.bz2", "damaged or cut off"), ("a.jsonl.xz", "Set overwrite_cache")):
        assert store_as_release_1(name, monkeypatch, chunk_bytes=10)[1].documents == 1
        with pytest.raises(UserError, match=message):
            load(name)
    assert load("a.jsonl.xz", overwrite=True)[1].documents == 2


def test_a_stored_tally_has_no_key_that_release_1_lacks():
    index = next(support.ROOT.glob("tests/release/format-1/cache/*/*/*/part-*.json"))
    assert Tally().to_json().keys() == json.loads(index.read_text())["pieces"][0]["tally"].keys()


def test_carriage_returns_between_records_and_line_feeds_in_cells(tokenizer):
    Path("a.csv").write_bytes(b'text,id\rthe cat,1\r"a\ndog",2\r')
    assert [tokenizer.decode(ids[:-1]) for ids in documents("a.csv")] == ["the cat", "a\ndog"]


def test_a_title_above_the_header_is_named():
    Path("a.csv").write_text("Report\n\nid;Text\n1;the cat\n")
    with pytest.raises(UserError, match="If line 3 is the header, remove those above it"):
        load("a.csv")
