"""However an input is cut into units and among workers, it gives what the token store gives."""

import bz2
import csv
import dataclasses
import gzip
import io
import itertools
import json
import lzma
import random
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_clm.data.prepared import layout
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.progress import shares
from hf_clm.data.prepared.units import read_index
from hf_clm.data.reading import opening
from hf_clm.data.reading.formats import columnar, plain_text
from hf_clm.data.reading.formats.spans import Span
from hf_clm.data.reading.inputs import DatasetInput, FileInput
from hf_clm.data.reading.rows import Reading, Rows
from hf_clm.data.reading.sources import Source
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sharding import cutting
from hf_clm.data.sharding.draft import Draft
from hf_clm.data.sharding.measuring import measure
from hf_clm.data.sharding.plan import Plan, PlannedSource
from hf_clm.data.sharding.span_reading import read_span
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.text_encoder import TextEncoder
from hf_clm.data.store.token_store import TokenStore
from hf_clm.errors import UserError
from tests import support

TEXTS = st.lists(
    st.sampled_from(["the cat", " sat", "東京", "\n", "\n\n", " \r\n", '"', ",", "", "[{"]), max_size=6
).map("".join)
BROKEN = "\udcff"  # It is written as a byte that is not UTF-8.


def json_lines(texts):
    lines = ['{"text": "cut' if text.startswith(",") else json.dumps({"text": text}) if text else "" for text in texts]
    return "\n".join(lines)


def table_as_csv(texts):
    out = io.StringIO()
    for number, text in enumerate(["text", *texts]):
        if text.startswith("[{"):
            out.write('1,"a"b\n')
        csv.writer(out).writerow([number or "id", text])
    return out.getvalue()


def plain(texts):
    return "\n".join(text.replace("[{", BROKEN) for text in texts)


def entries(texts):
    return [7 if text.startswith(",") else {"text": text} for text in texts]


TEXT_FORMATS = {
    "jsonl": (".jsonl", json_lines, {}),
    "csv": (".csv", table_as_csv, {}),
    "array": (".json", lambda texts: json.dumps(entries(texts), indent=1), {}),
    "array on one line": (".json", lambda texts: json.dumps(entries(texts)), {}),
    "lines": (".txt", plain, {"text_split": "line"}),
    "paragraphs": (".txt", plain, {"text_split": "paragraph"}),
    "one document": (".txt", plain, {"text_split": "file"}),
}
PACKINGS = {
    "": lambda text: text.encode("utf-8", "surrogateescape"),
    "with a mark": lambda text: b"\xef\xbb\xbf" + PACKINGS[""](text),
    "utf-16": lambda text: text.encode("utf-16", "surrogatepass"),
    "gzip": lambda text: gzip.compress(PACKINGS[""](text)),
    "bz2 streams": lambda text: b"".join(bz2.compress(PACKINGS[""](half)) for half in (text[:50], text[50:])),
    "xz": lambda text: lzma.compress(PACKINGS[""](text), preset=0),
}


def write_arrow_stream(table, path):
    with pa.ipc.new_stream(str(path), table.schema) as stream:
        stream.write_table(table, max_chunksize=5)


TABLE_WRITERS = {
    "a.parquet": lambda table, path: pq.write_table(table, path, row_group_size=7),
    "one-group.parquet": pq.write_table,
    "a.feather": lambda table, path: pyarrow.feather.write_feather(table, str(path), chunksize=5),
    "a.arrow": write_arrow_stream,
}


@pytest.fixture(scope="module")
def text_encoder(tokenizer):
    return TextEncoder(tokenizer, tokenizer.eos_token_id)


def encoder_of(text_encoder, skip_bad_rows=True, **reading):
    reading = Reading(kind="text", skip_bad_rows=skip_bad_rows, **reading)
    return Encoder(reading, vocab_size=1000, text=text_encoder, skip_bad_rows=skip_bad_rows, threads=1)


def new_draft(inputs, encoder, unit_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cutting, "_unit_bytes", lambda _: unit_bytes)
        patch.setattr(cutting, "_BYTES_LIKE_OPENING_A_FILE", 1)
        units = cutting.cut_into_units([inputs])
    source = PlannedSource.of(Source("", "data", inputs, encoder.reading), "train", facts={})
    folder = CorpusFolder(tempfile.mkdtemp(dir="."))
    return Draft(folder, Plan([source], units), [inputs], [encoder], tokenizer=None)


def written(inputs, encoder, unit_bytes, workers):
    draft = new_draft(inputs, encoder, unit_bytes)
    for share in reversed(shares(draft.work, workers)):
        draft.write(share, quiet=True)
    return draft


def unit_files(draft):
    return [draft.folder.read_bytes(layout.unit_name(number)) for number in range(len(draft.plan.units))]


def check_against_the_store(inputs, encoder, unit_bytes, workers):
    draft = written(inputs, encoder, unit_bytes, workers)
    assert unit_files(draft) == unit_files(written(inputs, encoder, unit_bytes, workers=1))
    (source,) = draft.sources_to_finish()
    stored, tally = TokenStore(Path(tempfile.mkdtemp(dir=".")), encoder).load(inputs, quiet=True)
    assert source.tally == tally

    ids, found = [], []
    for (number, stretches), content in zip(source.units, unit_files(draft), strict=True):
        index = read_index(draft.folder, number)
        ids += np.frombuffer(content, np.uint16, count=index.shape.tokens).tolist()
        unit_entries = iter(index.entries.tolist())
        for stretch in stretches:
            for length, checksum, row, flags in itertools.islice(unit_entries, stretch.entries):
                unit = "line" if flags & layout.IS_LINE else "row"
                place = f"{inputs[stretch.input].label}, {unit} {row + stretch.number_offset}"
                found.append((length, checksum, bool(flags & layout.CONTINUES), place))
    if not tally.tokens:
        return draft
    corpus = Corpus.of(stored)
    assert ids == corpus.read(0, corpus.tokens).ids.tolist()
    token = checksum_so_far = 0
    ends, checksums = [], []
    for length, checksum, continues, place in found:
        assert not length or place == str(corpus.places.at(token))
        token += length
        checksum_so_far = (checksum_so_far + checksum) % 2**32
        if not continues:
            ends.append(token)
            checksums.append(checksum_so_far)
            checksum_so_far = 0
    assert (ends, checksums) == (corpus.bounds[1:].tolist(), corpus.index.checksums.tolist())
    return draft


@pytest.mark.slow_after_first
@pytest.mark.parametrize("form", TEXT_FORMATS)
@settings(max_examples=10)
@given(
    files=st.lists(st.tuples(st.lists(TEXTS, max_size=20), st.sampled_from(list(PACKINGS))), min_size=1, max_size=3),
    unit_bytes=st.integers(15, 90),
    chunk_bytes=st.integers(5, 70),
    workers=st.integers(2, 30),
)
def test_text_files_give_what_the_store_gives(text_encoder, form, files, unit_bytes, chunk_bytes, workers):
    suffix, as_text, reading = TEXT_FORMATS[form]
    inputs = []
    for number, (texts, packing) in enumerate(files):
        path = Path(f"{number}{suffix}")
        path.write_bytes(PACKINGS[packing](as_text([f"file {number}", *texts])))
        inputs.append(FileInput(path))
    check_against_the_store(inputs, encoder_of(text_encoder, chunk_bytes=chunk_bytes, **reading), unit_bytes, workers)


@pytest.mark.parametrize("name", [*TABLE_WRITERS, "a data set"])
def test_tables_give_what_the_store_gives(text_encoder, name, monkeypatch):
    monkeypatch.setattr(columnar, "BATCH_ROWS", 4)
    table = pa.table({"text": [None if row % 11 == 3 else text for row, text in enumerate(support.texts(45))]})
    if name in TABLE_WRITERS:
        TABLE_WRITERS[name](table, Path(name))
        item = FileInput(Path(name))
    else:
        item = DatasetInput(datasets.Dataset(table).shuffle(seed=0), name)
    draft = check_against_the_store([item], encoder_of(text_encoder, chunk_bytes=300), unit_bytes=500, workers=7)
    with_tokens = [read_index(draft.folder, unit).shape.tokens > 0 for unit in range(len(draft.plan.units))]
    assert sum(with_tokens) >= 7


@pytest.mark.parametrize("seed", range(4))
def test_a_worker_falls_into_step_within_one_long_document(seed, monkeypatch):
    """Stretches without a seam, and damaged lines, make a fragment depend on those long before it."""
    draw = random.Random(seed)
    kinds = [lambda: " ".join(support.texts(100, draw.random())), lambda: "東" * 5000, lambda: "a b " * 2000 + BROKEN]
    parts = [draw.choices(kinds, weights=[6, 2, 1])[0]() + draw.choice(["", "\n", "\r\n"]) for _ in range(30)]
    Path("a.txt").write_bytes(PACKINGS[""]("".join(parts)))
    item, reading = FileInput(Path("a.txt")), Reading(kind="text", chunk_bytes=12_001)
    wanted = [chunk.parse().values for chunk in item.chunks(reading, None)]

    offsets_opened = []

    def open_utf8(path, offset):
        offsets_opened.append(offset)
        return opening.open_utf8(path, offset)

    monkeypatch.setattr(plain_text, "open_utf8", open_utf8)
    for number, fragment in enumerate(wanted):
        span = Span(cuts=[number * 12_001], end=number * 12_001 + 1)
        assert [placed.chunk.parse().values for placed in read_span(item, reading, span)] == [fragment]
    assert 3 < offsets_opened.count(0) < len(wanted) / 2


@pytest.mark.parametrize("form", ["csv", "array", "jsonl"])
def test_the_rows_ahead_of_a_span_are_not_parsed(form, monkeypatch):
    suffix, as_text, _ = TEXT_FORMATS[form]
    path = Path(f"a{suffix}.gz")
    path.write_bytes(PACKINGS["gzip"](as_text(support.texts(200))))
    added = []
    monkeypatch.setattr(Rows, "add", lambda rows, number, *_, **__: added.append(number))
    item = FileInput(path)
    span = Span(cuts=[measure(item).positions * 9 // 10], end=None)
    for placed in read_span(item, Reading(kind="text", chunk_bytes=400), span):
        placed.chunk.parse()
    assert 10 < len(added) < 30


@pytest.mark.parametrize("form", ["jsonl", "lines", "paragraphs", "one document", "csv"])
def test_a_worker_far_into_a_file_names_a_bad_rows_true_line(text_encoder, form):
    suffix, as_text, reading = TEXT_FORMATS[form]
    texts = [f"{text}\n" for text in support.texts(60)]
    texts[50] = ",cut" if form == "jsonl" else "[{"
    Path(f"a{suffix}").write_bytes(PACKINGS[""](as_text(texts)))
    inputs = [FileInput(Path(f"a{suffix}"))]
    encoder = encoder_of(text_encoder, skip_bad_rows=False, chunk_bytes=200, **reading)
    with pytest.raises(UserError, match=r"line [0-9]{2}") as from_the_store:
        TokenStore(Path("cache"), encoder).load(inputs, quiet=True)
    draft = new_draft(inputs, encoder, unit_bytes=500)
    with pytest.raises(UserError) as from_the_worker:
        draft.write(shares(draft.work, 3)[2], quiet=True)
    assert str(from_the_worker.value) == str(from_the_store.value)


@pytest.mark.parametrize("form", ["jsonl", "lines", "paragraphs"])
def test_a_row_past_the_limit_is_counted_once_or_named(text_encoder, form, monkeypatch):
    monkeypatch.setattr(opening, "MAX_ROW_BYTES", 1000)
    monkeypatch.setattr(plain_text, "MAX_ROW_BYTES", 1000)
    suffix, as_text, reading = TEXT_FORMATS[form]
    texts = [f"{text}\n" for text in support.texts(40)]
    texts[30] = "a b\n" * 500 if form == "paragraphs" else "a b " * 500
    Path(f"a{suffix}").write_text(as_text(texts))
    inputs = [FileInput(Path(f"a{suffix}"))]
    encoder = encoder_of(text_encoder, chunk_bytes=200, **reading)
    if form == "paragraphs":
        with pytest.raises(UserError, match=r"a\.txt, line 61: the row is longer"):
            written(inputs, encoder, unit_bytes=300, workers=5)
    else:
        check_against_the_store(inputs, encoder, unit_bytes=300, workers=20)


def test_workers_that_cut_at_other_places_are_found_out(text_encoder):
    Path("a.csv").write_text(table_as_csv(support.texts(40)))
    inputs, encoder = [FileInput(Path("a.csv"))], encoder_of(text_encoder, chunk_bytes=300)
    draft = new_draft(inputs, encoder, unit_bytes=1000)
    first, second = shares(draft.work, 2)
    draft.write(first, quiet=True)
    dataclasses.replace(draft, encoders=[encoder_of(text_encoder, chunk_bytes=2000)]).write(second, quiet=True)
    with pytest.raises(UserError, match=r"have cut a\.csv at different places"):
        draft.sources_to_finish()


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_files_length_is_estimated_from_its_start(packing, monkeypatch):
    monkeypatch.setattr("hf_clm.data.sharding.measuring._SAMPLE_BYTES", 1 << 20 if "bz2" in packing else 8000)
    text = "\n".join(support.texts(1000))
    Path("a.txt").write_bytes(PACKINGS[packing](text))
    assert measure(FileInput(Path("a.txt"))).positions == pytest.approx(len(text.encode()), rel=0.15)


def test_small_files_are_grouped_and_the_work_is_balanced_by_bytes(monkeypatch):
    monkeypatch.setattr(cutting, "_SMALLEST_UNIT_BYTES", 40_000)
    sizes = [100] * 300 + [900_000] + [5000] * 100
    for number, size in enumerate(sizes):
        Path(f"{number}.txt").write_text("a" * size)
    opened = []
    monkeypatch.setattr(cutting, "measure", lambda item: opened.append(item) or measure(item))
    units = cutting.cut_into_units([[FileInput(Path(f"{number}.txt")) for number in range(len(sizes))]])
    assert len(opened) == 32 and len(units) < 60
    assert [index for unit in units if unit.start == 0 for index in unit.inputs] == list(range(len(sizes)))
    work = [unit.work for unit in units]
    for share in shares(work, 4):
        assert sum(work[unit] for unit in share) == pytest.approx(sum(work) / 4, rel=0.08)


@given(st.lists(st.integers(1, 1000), max_size=20), st.integers(1, 30))
def test_each_unit_has_one_worker(work, workers):
    assert [unit for share in shares(work, workers) for unit in share] == list(range(len(work)))
