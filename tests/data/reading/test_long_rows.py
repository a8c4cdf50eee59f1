"""A long row gives the tokens of the whole in a small multiple of its size, and one past the limit is refused early."""

import csv
import gzip
import io
import json
import random
import tracemalloc
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hf_clm import UserError
from hf_clm.data.reading import opening, row_size
from hf_clm.data.reading.conversation import Conversation
from hf_clm.data.reading.formats import (
    READERS,
    delimited,
    json_array,
    json_lines,
    json_scanner,
    long_csv,
    long_json,
    plain_text,
)
from hf_clm.data.reading.inputs import DatasetInput
from hf_clm.data.reading.rows import Chunk, Reading, Rows
from hf_clm.data.reading.sources import Source
from hf_clm.data.store import documents as documents_module
from hf_clm.data.store import encoder, text_encoder
from hf_clm.data.store.chat_encoder import ChatEncoder
from hf_clm.data.store.target_text import TargetEncoder
from hf_clm.data.store.text_encoder import TextEncoder
from hf_clm.errors import RunError
from hf_clm.model.tokenizer import CHATML
from tests import support
from tests.data.loading import documents, load, opened

DRAW = random.Random(0)
SIZE = 90_000  # more than the longest window
TEXTS = {
    "words": "\n".join(support.texts(400)),
    "no spaces": "".join(DRAW.choices("ACGT", k=SIZE)),
    "Chinese": "".join(DRAW.choices("東京都大阪", k=SIZE)),
    "one letter": "b" + "a" * SIZE,
    "digits": "a" + "".join(DRAW.choices("12", k=SIZE)),
    "runs": "".join(
        DRAW.choice([" ", "\n", "a", "1", " cat", "</s>", "😀"]) * DRAW.choice([1, 2, 7, 900]) for _ in range(300)
    ),
}


@cache
def trained(kind):
    special = {"special_tokens": ["<unk>", "</s>"], "vocab_size": 400, "show_progress": False}
    if kind == "unigram":
        backend, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **special)
    else:
        backend, trainer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True)), trainers.BpeTrainer(**special)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=kind == "unigram")
    if kind == "bytes":  # digits go in threes, counted from the start of the number
        words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s*\n+|\s+(?!\S)|\s+"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.train_from_iterator([text[at : at + 40] for text in TEXTS.values() for at in range(0, 4000, 40)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=CHATML)


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "unigram"])
def test_windows_give_the_tokens_of_the_whole(kind):
    tokenizer = trained(kind)
    # Unigram breaks ties by rounding errors that add up along a word, so there the runs are left out.
    texts = [TEXTS[name] for name in TEXTS if kind != "unigram" or name in ("words", "Chinese")]
    ids, lengths = TextEncoder(tokenizer, 1).texts(["a cat", *(text + "." for text in texts)])
    for text, ids_of_text in zip(texts, np.split(ids, np.cumsum(lengths))[1:-1], strict=True):
        assert ids_of_text.tolist() == [*tokenizer(text + ".")["input_ids"], 1], text[:20]


def test_a_token_longer_than_a_window():
    text, tokenizer = "the cat " + "ж" * 2 * SIZE + " sat", trained("metaspace")
    assert TextEncoder(tokenizer, 1).texts([text])[0].tolist() == [*tokenizer(text)["input_ids"], 1]


@pytest.mark.parametrize("assistant_only", [False, True])
def test_a_long_chat_has_the_tokens_and_targets_of_the_whole(assistant_only):
    contents = [*support.texts(300), TEXTS["words"], TEXTS["Chinese"]]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    tokenizer = trained("bytes")
    whole = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    target_text = ChatEncoder(tokenizer, 1, {}, answers_only=assistant_only).target_text(Conversation(messages))
    ((ids, labels, _),) = TargetEncoder(TextEncoder(tokenizer, 1)).encode([target_text])
    assert ids.tolist() == whole["input_ids"]
    if assistant_only:
        assert labels.tolist() == np.where(whole["assistant_masks"], whole["input_ids"], -100).tolist()


def test_the_tokenizer_is_given_little_at_a_time(monkeypatch, tokenizer):
    """Its memory cannot be traced, and is over 100 bytes for each that it is given."""
    sizes = []
    batches = text_encoder._batches

    def measured(texts):
        for batch in batches(texts):
            sizes.append(len("".join(batch).encode()))
            yield batch

    monkeypatch.setattr(text_encoder, "_batches", measured)
    TextEncoder(tokenizer, 0).texts([TEXTS["no spaces"] * 10, *["the cat sat. " * 2000] * 30])
    assert sum(sizes) > 1_500_000 and max(sizes) < 400_000


def test_a_checksum_taken_in_pieces_is_the_same(monkeypatch):
    def checksums():
        labels = np.where(np.arange(50) % 3, np.arange(50), -100).astype(np.int32)
        rows = documents_module.Documents(
            np.arange(50, dtype=np.uint16), np.array([30, 0, 20]), np.zeros(3, bool), labels
        )
        return rows.with_checksums().checksums.tolist()

    whole = checksums()
    monkeypatch.setattr(documents_module, "_CHECKSUM_TOKENS", 7)
    assert checksums() == whole


def parsed(file_format, kind):
    """The file's rows and the lines of its bad ones, or None if it is refused."""
    try:
        chunks = [chunk.parse() for chunk in READERS[file_format](Path("file"), Reading(kind, chunk_bytes=9), None)]
    except UserError:
        return None
    numbered_values = []
    bad_lines = []
    for rows in chunks:
        if rows.table:
            rows.values = [(ids, None, None) for ids in np.split(rows.table.ids, np.cumsum(rows.table.lengths))[:-1]]
        numbered_values += zip(rows.numbers, rows.values, strict=True)
        bad_lines += [line for line, _ in rows.bad]
    return json.dumps(numbered_values, default=np.ndarray.tolist), bad_lines


def random_file(draw, layout, kind):
    def text():
        return "".join(draw.choices('ab "\\,[]{}:\né😀', k=draw.choice([1, 30])))

    def anything(depth):
        members = [anything(depth - 1) for _ in range(draw.randrange(4) if depth else 0)]
        return draw.choice([text(), None, 12, members, {text(): member for member in members}])

    values = {
        "text": text,
        "input_ids": lambda: draw.choices([1, 300, 70_000], k=draw.randrange(20)),
        "messages": lambda: [{"role": "user", "content": text(), "more": anything(2)} for _ in range(3)],
    }
    rows = [{"before": anything(3), kind: values[kind](), "after": anything(1)} for _ in range(3)]
    if layout == "csv":
        out = io.StringIO()
        cells = [[text(), row[kind] if kind == "text" else json.dumps(row[kind])] for row in rows]
        csv.writer(out).writerows([["id", kind], *cells])
        content = out.getvalue().encode()
    elif layout == "array":  # an error in the last bytes of a short row counts as a cut
        content = json.dumps(rows, indent=draw.choice([None, 1]), ensure_ascii=False).encode() + b" " * 20
    else:
        content = "\n".join(json.dumps(row, ensure_ascii=draw.random() < 0.5) for row in rows).encode()
    at = draw.randrange(15, len(content))
    changed = content[:at] + draw.choice([b"", b'"', b",", b"]", b"{", b"\\", b"\xff", b"-"]) + content[at + 1 :]
    return draw.choice([content, content[:at], changed])


@pytest.mark.parametrize("layout", ["lines", "array", "csv"])
def test_parsing_in_pieces_agrees_with_the_json_and_csv_modules(layout, monkeypatch):
    draw = random.Random(0)
    file_format = "csv" if layout == "csv" else "json"
    for kind in ["text", "input_ids", "messages"] * 30:
        Path("file").write_bytes(random_file(draw, layout, kind))
        parsed_whole = parsed(file_format, kind)
        with monkeypatch.context() as patch:
            for module in (json_lines, json_array, delimited):
                patch.setattr(module, "LONG_ROW_BYTES", 8)
            piece_bytes = draw.choice([7, 24])
            for module in (long_json, json_scanner):
                patch.setattr(module, "_PIECE_BYTES", piece_bytes)
            assert parsed(file_format, kind) == parsed_whole, Path("file").read_bytes()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" + "1, " * 400_000 + "true]", "whole numbers, not true"),
        ("[" + "1, " * 400_000 + "-2]", "negative"),
        ("[" + "1, " * 400_000 + "1e30]", "too large"),
        ("[" + "1, " * 400_000 + '1], "input_ids": [1]', "occurs twice"),
        ("[" * 1_200_000, "nested deeper"),
    ],
    ids=lambda value: value[-13:],
)
def test_a_long_bad_row_is_named(value, message):
    Path("a.jsonl").write_text('{"input_ids": [1, 2]}\n{"input_ids": ' + value + "}")
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        load("a.jsonl")


def peak_memory(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("file_format", "head", "body", "tail", "kind"),
    [
        ("json", '{"text": "a", "other": [', "{},", "1]}", "text"),
        ("json", '[{"input_ids": [', "1000, ", "1]}]", "input_ids"),
        ("csv", 'id,text\n1,"', "a\n", "", "text"),
        ("csv", "id,text\n1,", ",", "\n", "text"),
        ("text", "", "ab\n", "", "text"),
    ],
)
def test_a_row_is_parsed_in_a_small_multiple_of_its_size(file_format, head, body, tail, kind, monkeypatch):
    size = 400_000
    for module in (json_lines, json_array, delimited):
        monkeypatch.setattr(module, "LONG_ROW_BYTES", 4096)
    for module in (long_json, json_scanner):
        monkeypatch.setattr(module, "_PIECE_BYTES", 4096)
    Path("file").write_text(head + body * (size // len(body)) + tail)
    chunks = READERS[file_format](Path("file"), Reading(kind, text_split="paragraph", chunk_bytes=4096), None)
    assert peak_memory(lambda: [chunk.parse() for chunk in chunks]) < 5 * size


@pytest.mark.parametrize(
    ("file_format", "head", "tail"),
    [
        ("json", '{"text": "', '"}\n'),
        ("json", '[{"text": "', '"}]'),
        ("csv", "id,text\n1,", "\n"),
        ("text", "", " \r\n"),
    ],
)
def test_a_text_with_an_emoji_is_never_held_twice(file_format, head, tail):
    """Python then takes 4 bytes for each of its characters."""
    text = "a" * 8_000_000 + "😀"
    Path("file").write_text(head + text + tail, "utf-8")
    chunks = READERS[file_format](Path("file"), Reading("text", text_split="line"), None)
    assert peak_memory(lambda: [chunk.parse() for chunk in chunks]) < 2 * 4 * len(text)


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_a_long_string_is_never_cut_within_a_character_or_an_escape(ensure_ascii):
    draw = random.Random(0)
    text = "".join(draw.choice('a"\\\nué東😀') * draw.choice([1, 1, 1, 2, 101]) for _ in range(60_000))
    row = json.dumps({"text": text}, ensure_ascii=ensure_ascii).encode()
    assert long_json.parse(memoryview(row), Reading("text")) == {"text": text}


def test_a_row_that_does_not_fit_in_memory_is_one_clear_error(monkeypatch):
    def no_memory(*_):
        raise MemoryError

    Path("a.jsonl").write_text('{"text": "the cat"}\n')
    inputs, row_encoder = opened("a.jsonl")
    monkeypatch.setattr(Rows, "add", no_memory)
    for read in (
        lambda: opened("a.jsonl"),
        lambda: next(Source("a", "a.jsonl", inputs, row_encoder.reading).texts(100)),
        lambda: next(inputs[0].chunks(row_encoder.reading, None)).parse(),
        lambda: row_encoder.encode(next(inputs[0].chunks(row_encoder.reading, None)), "a.jsonl"),
    ):
        with pytest.raises(RunError, match=r"a\.jsonl: memory ran out"):
            read()


def test_long_rows_are_encoded_one_at_a_time():
    _, row_encoder = opened(support.write_jsonl("a.jsonl", [[1, 2]]))
    row_encoder.threads = 16
    read = []

    def chunks():
        for number in range(5):
            read.append(number)
            yield number, "", Chunk(lambda: Rows(row_encoder.reading), None, size=encoder._BYTES_IN_FLIGHT + 1)

    assert [len(read) for _ in row_encoder.encode_all(chunks())] == [1, 2, 3, 4, 5]


LIMIT = 1000
SHAPES = {
    "a.jsonl": ('{"text": "the cat"}\n', '{"text": "', "a", '"}', "\r\n"),
    "a.json": ('[{"text": "the cat"},\n', '{"text": "', "a", '"}', "]"),
    "a.csv": ("id,text\n", '1,"', "a\n", '"', "\n"),
    "unquoted.csv": ("id,text\n", "1,", "a", "", "\n"),
    "line.txt": ("the cat\n", "", "a", "", "\n"),
    "paragraph.txt": ("the cat\n\n", "", "a\n", "a", "\n"),
}


@pytest.fixture
def small_limit(monkeypatch):
    for module in (opening, json_array, long_csv, plain_text, row_size):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", LIMIT)
    for module in (json_lines, json_array, delimited):
        monkeypatch.setattr(module, "LONG_ROW_BYTES", 100)


@pytest.mark.parametrize("name", SHAPES)
def test_the_limit_is_exact_and_nothing_is_read_far_past_it(name, small_limit):
    before, start, body, end, after = SHAPES[name]
    options = {"chunk_bytes": 64, "text_split": Path(name).stem if name.endswith("txt") else "file"}

    def content(size):
        return (before + (start + body * size)[: size - len(end)] + end + after).encode()

    Path(name).write_bytes(content(LIMIT))
    assert len(documents(name, **options)[-1]) > 100
    # Reading on to the end of the bomb would meet the damage there.
    bomb = gzip.compress(content(12 << 20), 1)[:-10]
    for too_long in (content(LIMIT + 1), bomb):
        Path(name).write_bytes(too_long)
        with pytest.raises(UserError, match=f"line {len(before.splitlines()) + 1}: the row is longer than the limit"):
            load(name, **options)


@pytest.mark.parametrize(
    ("column", "fits", "too_long"),
    [
        ("text", "é" * (LIMIT // 2), "é" * (LIMIT // 2 + 1)),
        ("input_ids", [1] * (LIMIT // 2), [1] * (LIMIT // 2 + 1)),
        ("messages", [{"role": "user", "content": "a"}], [{"role": "user", "content": "a" * (LIMIT // 2)}] * 2),
    ],
    ids=["text", "input_ids", "messages"],
)
def test_tables_and_python_rows_have_the_limit_too(column, fits, too_long, small_limit):
    rows = [{column: fits}, {column: too_long}]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    inputs, row_encoder = opened("a.parquet", tokenizer=trained("bytes"))
    for source in (inputs[0], DatasetInput(rows, "rows")):
        with pytest.raises(UserError, match="row 2: the row is longer than the limit"):
            [row_encoder.encode(chunk, source.label) for chunk in source.chunks(row_encoder.reading, None)]
    _, tally = load("a.parquet", tokenizer=trained("bytes"), skip_bad_rows=True)
    assert (tally.documents, tally.skipped) == (1, {"bad_row": 1})
