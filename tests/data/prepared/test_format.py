"""The files of a prepared corpus: writing units, reading them lazily, and damage."""

import json
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import hf_clm
from benchmarks.synthetic_prepared import write_prepared
from hf_clm.data.prepared import finishing, layout, manifest, opening, pages, stored_file, units
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.reading.row_names import RowNames
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.store.documents import Documents, RowNumbers
from hf_clm.data.store.tally import Tally
from hf_clm.errors import RunError, UserError
from hf_clm.system import disk
from tests import support
from tests.data.prepared.corpora import facts_of, job_of, on_corpus, prepared

pytest_plugins = ["tests.object_storage", "tests.mock_storage"]
FACTS = {"kind": "text", "id_type": "uint16", "end_of_text": 0}


def batch(lengths, continues=False, labelled=False, seed=0):
    ids = np.random.default_rng(seed).integers(0, 2**16, sum(lengths)).astype(np.uint16)
    labels = np.where(ids % 2, ids.astype(np.int32), -100) if labelled else None
    goes_on = np.arange(len(lengths)) == (len(lengths) - 1 if continues else -1)
    numbers = RowNumbers(np.arange(1, len(lengths) + 1), np.ones(len(lengths), bool))
    return Documents(ids, np.array(lengths), goes_on, labels=labels, numbers=numbers).with_checksums()


# A document spans three units, one unit is empty, and in the last only the later batch has labels.
UNITS = [
    [batch([9000, 3, 501], continues=True)],
    [],
    [batch([7], continues=True, seed=1)],
    [batch([11, 20_000], seed=2), batch([5, 9000], labelled=True, seed=3)],
]


def write(location):
    folder = CorpusFolder(location)
    listed = []
    for number, batches in enumerate(UNITS):
        with units.UnitWriter(folder, number) as unit:
            for documents in batches:
                unit.add(documents)
            unit.finish({"unit": number})
        stretches = [finishing.Stretch(0, len(each.lengths), len(each.ids), 100 * number) for each in batches]
        listed.append((number, stretches))
    source = finishing.SourceToFinish(
        role="train", name="", label="a", weight=None, left_out={}, notes=[], facts=FACTS, tally=Tally(),
        inputs=[RowNames("a.jsonl", is_file=True)], units=listed,
    )  # fmt: skip
    finishing.finish(folder, [source], tokenizer=None)
    return folder


def opened(location="corpus", cache=None):
    return opening.PreparedCorpus(CorpusFolder(location)).sources["train"].open(cache, as_given=False)


def flip(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


@pytest.fixture
def lazily(monkeypatch):
    monkeypatch.setattr(opening, "_BYTES_VERIFIED_WHEN_OPENED", 0)


def test_units_give_the_documents_that_were_added():
    folder = write("corpus")
    corpus, expected = opened(), Corpus.of_batches([each for batches in UNITS for each in batches])
    assert corpus.digest() == expected.digest()
    assert corpus.bounds.tolist() == expected.bounds.tolist()
    for start, end in [(0, corpus.tokens), (8191, 8193), (9500, 9530), (corpus.tokens - 1, corpus.tokens)]:
        assert corpus.read(start, end).ids.tolist() == expected.read(start, end).ids.tolist()
        assert corpus.read(start, end).labels_or_ids.tolist() == expected.read(start, end).labels_or_ids.tolist()
    assert [str(corpus.places.at(token)) for token in (9000, 9504, 9522)] == [
        f"a.jsonl, line {line}" for line in (2, 201, 302)
    ]
    assert units.unit_notes(folder, 2) == {"unit": 2}
    # The docs promise this.
    assert np.fromfile("corpus/units/000/000000.unit", "<u2", 9504).tolist() == UNITS[0][0].ids.tolist()


def test_a_unit_is_whole_or_absent_and_does_not_depend_on_its_batches():
    folder = write("corpus")
    other = CorpusFolder("other")
    with pytest.raises(KeyboardInterrupt), units.UnitWriter(other, 3) as unit:
        unit.add(UNITS[3][0])
        raise KeyboardInterrupt
    assert support.contents("other") == {}
    with units.UnitWriter(other, 3) as unit:
        unit.add(Documents.join(UNITS[3]))
        unit.finish({"unit": 3})
    assert units.whole_units(other) == {3}
    assert other.read_bytes(layout.unit_name(3)) == folder.read_bytes(layout.unit_name(3))


def test_a_worker_that_another_has_overtaken_does_not_fail():
    with units.UnitWriter(CorpusFolder("corpus"), 0) as unit:
        unit.add(UNITS[0][0])
        write("corpus")
        unit.finish({"unit": 0})
    assert opened().documents == 6
    assert not Path("corpus", layout.PARTIAL).exists()


def read_all(corpus):
    return corpus.read(0, corpus.tokens), corpus.bounds, corpus.index.checksums, corpus.places.at(corpus.tokens - 1)


@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_damage_to_any_file_that_is_read_names_it(harm, is_lazy, request):
    if is_lazy:
        request.getfixturevalue("lazily")
    write("sound")
    names = [layout.unit_name(0), layout.unit_name(3), *(f"sources/train/{name}" for name in index_files("sound"))]
    for name in names if harm == "remove" else [*names, layout.MANIFEST]:
        shutil.copytree("sound", "corpus", dirs_exist_ok=True)
        path = Path("corpus", name)
        if harm == "flip":
            flip(path, min(path.stat().st_size // 2, 5000) if name.endswith(("unit", "json")) else 1)
        elif harm == "cut":
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        else:
            path.unlink()
        with pytest.raises((UserError, RunError), match=f"corpus/{name} is (damaged|missing)"):
            read_all(opened())


def index_files(corpus):
    return [path.name for path in Path(corpus, "sources/train").iterdir()]


def test_damage_after_the_first_use_is_noticed(lazily):
    write("corpus")
    corpus = opened()
    read_all(corpus)
    flip("corpus/" + layout.unit_name(0), 10)
    with pytest.raises(RunError, match=r"000000\.unit is damaged: its bytes 0 to 16,383"):
        corpus.read(0, 8)
    Path("corpus", layout.unit_name(3)).write_bytes(b"")
    with pytest.raises(RunError, match=r"000003\.unit is damaged: it is cut off"):
        corpus.read(20_000, 20_008)
    with open("corpus/sources/train/bounds.bin", "r+b") as file:
        file.truncate(0)
    with pytest.raises(RunError, match=r"bounds\.bin is damaged"):
        corpus.notice_changes()


def test_finishing_refuses_a_damaged_or_misplaced_unit():
    folder = write("corpus")
    shutil.copy("corpus/" + layout.unit_name(0), "corpus/" + layout.unit_name(2))
    with pytest.raises(UserError, match="it holds unit 0"):
        units.read_index(folder, 2)
    flip("corpus/" + layout.unit_name(0), units.read_footer(folder, 0).shape.entries_at)
    with pytest.raises(UserError, match="its list of documents does not match"):
        units.read_index(folder, 0)


def test_a_later_version_and_a_name_that_leads_outside_are_refused():
    folder = write("corpus")
    sound = manifest.read(folder)
    manifest.write(folder, sound | {"format_version": 2})
    with pytest.raises(UserError, match=r"format version 2.*Upgrade hf-clm"):
        opened()
    for name in ("../x", "/x", "..", "a\\b"):
        for change in ({"sources": [sound["sources"][0] | {"folder": name}]}, {"tokenizer": {name: {}}}):
            manifest.write(folder, sound | change)
            with pytest.raises(UserError, match="is not a name within the corpus"):
                opened()


def test_a_large_index_is_verified_once_until_it_changes(lazily, monkeypatch, tmp_path):
    write_prepared(Path("corpus"), 10_000, mean_length=4, end_of_text=0)
    monkeypatch.setattr(stored_file, "_BYTES_VERIFIED_AT_EACH_START", 0)
    hashed = []
    file_digest = disk.file_digest
    monkeypatch.setattr(disk, "file_digest", lambda path: hashed.append(path.name) or file_digest(path))
    assert len(opened(cache=tmp_path).bounds) == len(opened(cache=tmp_path).bounds) == 10_001
    assert hashed == ["bounds.bin"]
    flip("corpus/sources/train/bounds.bin", 800)
    with pytest.raises(UserError, match=r"bounds\.bin is damaged"):
        len(opened(cache=tmp_path).bounds)


def test_opening_a_large_corpus_touches_no_unit_and_no_bounds(monkeypatch):
    write_prepared(Path("corpus"), 400_000, mean_length=1000, end_of_text=0, unit_documents=2000)
    files = []
    read_file = pages._read_file
    monkeypatch.setattr(
        pages, "_read_file", lambda path, *span: files.append(Path(path).name) or read_file(path, *span)
    )
    flip("corpus/sources/train/bounds.bin", 800)  # It would be noticed if the file were read.
    tracemalloc.start()
    corpus = opened()
    ids = corpus.read(corpus.tokens - 1024, corpus.tokens).ids
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ids.tolist() == [0] * 1024
    assert files == ["000199.unit"]
    assert peak < 1 << 20
    monkeypatch.setattr(pages, "_SLOW_READ_SECONDS", 0)
    assert not corpus.verified  # On a slow disk, a thread reads ahead.
    assert len(files) < 10


def test_a_corpus_holds_nothing_of_the_machine_that_made_it(run, tmp_path):
    prepared(run | {"token": "hf_secret"})
    for path, (content, _) in support.contents("corpus").items():
        assert b"hf_secret" not in content and str(tmp_path.parent).encode() not in content, path
    ledger = json.loads(Path("corpus/ledger.json").read_text())["train"]
    assert (ledger["documents"], ledger["skipped_by_reason"]) == (30, {"empty": 1})


def test_a_run_cannot_use_the_corpus_as_its_folder(run):
    prepared(run)
    before = support.contents("corpus")
    for folder in ("corpus", "corpus/units"):
        with pytest.raises(UserError, match="would write into the prepared corpus"):
            hf_clm.train(on_corpus(run) | {"output_dir": folder})
    with pytest.raises(UserError, match="Give it as train_file"):
        job_of(support.without(run, "train_file") | {"dataset_name": "corpus"})
    assert support.contents("corpus") == before


def test_an_incomplete_corpus_is_refused(run):
    prepared(run)
    Path("corpus", layout.MANIFEST).unlink()
    Path("corpus", layout.unit_name(0)).unlink()
    with pytest.raises(UserError, match="corpus is incomplete"):
        job_of(on_corpus(run))


@pytest.mark.slow
def test_a_corpus_at_a_url(run, s3):
    url = prepared(run, to=f"{s3.url}/corpus")
    prepared(run)
    local = {
        path.relative_to("corpus").as_posix(): content for path, (content, _) in support.contents("corpus").items()
    }
    assert {key.removeprefix("corpus/"): content for key, content in s3.objects("corpus").items()} == local

    assert facts_of(on_corpus(run, url)) == facts_of(run)
    corpus = pickle.loads(pickle.dumps(job_of(on_corpus(run, url)).data.train.corpus))
    corpus.fetch_ahead(np.array([0]), np.array([9]))
    assert str(corpus.places.at(0)) == "texts.jsonl, line 1"

    name = layout.unit_name(0)
    s3.put({f"corpus/{name}": b"\xff" + local[name][1:]})
    with pytest.raises(RunError, match=f"{url}/{name} is damaged"):
        facts_of(on_corpus(run, url))
    s3.delete(f"corpus/{name}")
    with pytest.raises(UserError, match=f"{url}/{name} is missing"):
        job_of(on_corpus(run, url))


@pytest.mark.slow
@pytest.mark.parametrize("service", ["gcs", "hub"])
def test_a_source_and_the_tokenizer_come_from_the_other_services_too(run, service, request):
    prepared(run)
    server = request.getfixturevalue(service)
    server.put({path.as_posix(): content for path, (content, _) in support.contents("corpus").items()})
    assert facts_of(on_corpus(run, f"{server.url}/corpus/sources/train")) == facts_of(run)
    from_scratch = support.without(run, "model_name_or_path") | {"model_type": "gpt2"}
    assert len(job_of(on_corpus(from_scratch, f"{server.url}/corpus")).model.tokenizer) == 300
