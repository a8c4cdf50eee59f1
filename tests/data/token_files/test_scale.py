"""Large and many token files, also at URLs: what is read, what is remembered, and what counts as a change."""

import os
import pickle
import resource
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest

from hf_clm.data.token_files import documents, megatron, reader, survey
from hf_clm.errors import RunError
from hf_clm.system import urls
from tests import support
from tests.data.token_files import files
from tests.data.token_files.files import END, entry_of, ids_of, joined, prepared, write

pytest_plugins = ["tests.object_storage"]
ROWS = files.documents(40)


@pytest.fixture(autouse=True)
def _stamps_count_at_once(monkeypatch):
    monkeypatch.setattr(survey, "_FILE_TIME_TICK_SECONDS", -1)


def sparse(path, size):
    write(path, b"")
    os.truncate(path, size)
    return path


def put(path, token, value):
    """Its time is set, since the clock may not have ticked since the last write."""
    with open(path, "r+b") as file:
        file.seek(2 * token)
        file.write(np.uint16(value).tobytes())
    os.utime(path, (token, token))


def test_packed_training_does_not_search_a_large_flat_file(monkeypatch):
    monkeypatch.setattr(reader.Reader, "scan", None)
    put(sparse("a.bin", 2**31), token=2**30 - 1, value=7)
    data = prepared("a.bin", token_dtype="uint16", block_size=2**14, config=long_context())
    assert data.train[len(data.train) - 1]["input_ids"][-2:].tolist() == [0, 7]
    assert "documents are not looked for, so each flat file counts as one" in entry_of(data)["notes"]
    assert str(data.train.corpus.places.at(99)) == "a.bin, token 100"


def long_context():
    return support.tiny_config("llama", max_position_embeddings=2**14)


def test_a_second_start_reads_neither_the_stretches_nor_the_documents_again(monkeypatch):
    monkeypatch.setattr(survey, "_MOST_BYTES_READ_WHOLE", 0)
    rows = files.documents(4000)
    paths = [files.megatron("d/a", rows), files.llm_c("d/b.bin", rows)]
    first = prepared(paths, packing=False)
    monkeypatch.setattr(documents.Index, "_build", None)
    with monkeypatch.context() as patch:
        patch.setattr(survey, "_take", None)
        assert prepared(paths, packing=False).identity == first.identity
    # A move keeps the files' times, and so what was found in them.
    os.rename("d", "moved")
    moved = prepared("moved", packing=False)
    assert moved.identity == first.identity and moved.train[7999]["input_ids"].tolist() == rows[-1]


def test_the_identity_of_large_files_goes_by_stretches_of_their_content(capsys):
    def identity(path):
        return prepared(path, token_dtype="uint16", block_size=2**14, config=long_context()).identity

    tokens = 2**26
    first = identity(sparse("a.bin", 2 * tokens))
    assert identity(sparse("copy.bin", 2 * tokens)) == first
    assert identity(sparse("copy.bin", 2 * tokens + 2)) != first
    for token in (0, tokens // 2, tokens - 1):
        put(sparse("copy.bin", 2 * tokens), token, value=5)
        assert identity("copy.bin") != first
    assert not capsys.readouterr().err
    put("a.bin", token=5000, value=5)
    assert identity("a.bin") == first
    assert "a.bin has been written to since it was first read" in capsys.readouterr().err


def test_documents_are_found_anew_after_an_edit_between_the_stretches(monkeypatch):
    monkeypatch.setattr(survey, "_MOST_BYTES_READ_WHOLE", 0)
    monkeypatch.setattr(survey, "_STRETCHES", 1)
    first = prepared(sparse("a.bin", 2**17), token_dtype="uint16", isolate_documents=True)
    put("a.bin", token=5000, value=END)
    second = prepared("a.bin", token_dtype="uint16", isolate_documents=True)
    assert second.train.corpus.bounds.tolist() == [0, 5001, 2**16] and second.identity != first.identity


def test_an_index_is_gone_through_in_bounded_heap_and_stored_only_when_needed(monkeypatch):
    monkeypatch.setattr(megatron, "CHUNK_ITEMS", 2**12)
    count = 500_000
    write("a.idx", files.megatron_index(np.full(count, 100), np.arange(count + 1)))
    sparse("a.bin", 200 * count)
    monkeypatch.setattr(survey, "_MOST_BYTES_READ_WHOLE", 0)
    options = {"block_size": 2**14, "config": long_context()}
    tracemalloc.start()
    corpus = prepared("a", **options).train.corpus
    stored = sum(path.stat().st_size for path in Path("cache").rglob("*") if path.is_file())
    assert corpus.bounds[-2] == 100 * (count - 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert corpus.documents == count and stored < count and peak < 8 * count
    assert len(pickle.dumps(corpus)) < 20_000


@pytest.mark.slow
def test_thousands_of_files_hold_few_descriptors(monkeypatch):
    for number in range(1100):
        files.megatron(f"d/{number:04}", [ROWS[number % 40]])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 50, limits[1]))
    try:
        for most_mapped in (2**20, 0):
            monkeypatch.setattr(reader, "_MOST_TOKENS_MAPPED", most_mapped)
            assert ids_of(prepared("d", packing=False).train) == (ROWS * 28)[:1100]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_spawned_worker_gets_no_tokens_but_reads_the_same():
    rows = files.documents(4000)
    samples = prepared(files.flat("a.bin", rows), token_dtype="uint16", validation_split_percentage=10).train
    pickled = pickle.dumps(samples.corpus.reader)
    assert np.array(rows[0], "uint16").tobytes() not in pickled
    assert ids_of(pickle.loads(pickle.dumps(samples))) == ids_of(samples)


@pytest.mark.parametrize(
    "change", [lambda: put("a.bin", 3, 5), lambda: os.truncate("a.bin", 0), lambda: os.remove("a.bin")]
)
@pytest.mark.parametrize("most_mapped", [0, 2**20])
def test_a_file_that_changes_during_the_run_stops_it(most_mapped, change, monkeypatch):
    monkeypatch.setattr(reader, "_MOST_TOKENS_MAPPED", most_mapped)
    monkeypatch.setattr(reader, "_PAUSE_SECONDS_PER_FILE", -1)
    samples = prepared(files.megatron("a", ROWS)).train
    assert samples[0]["input_ids"].tolist() == joined(ROWS)[:64]
    change()
    with pytest.raises(RunError, match=r"a\.bin"):
        samples[1]


@pytest.mark.slow
def test_at_a_url_they_are_the_same_data(s3):
    files.megatron("d/a", ROWS[:10])
    files.llm_c("d/b.bin", ROWS[10:20])
    files.npy("d/c.npy", joined(ROWS[20:30]))
    files.flat("d/d.bin", ROWS[30:])
    folder = s3.upload("d", "d")
    local = prepared("d", token_dtype="uint16", packing=False)
    shutil.rmtree("d")
    urls.begin_job(urls.Access(cache=Path("cache"), cache_bytes=2**26))
    s3.proxy.drop_every = 11
    for path in (folder, f"{folder}/*", [f"{folder}/{name}" for name in ("a", "b.bin", "c.npy", "d.bin")]):
        data = prepared(path, token_dtype="uint16", packing=False)
        assert data.identity == local.identity and ids_of(data.train) == ROWS
    assert str(data.train.corpus.places.at(len(ROWS[0]))) == f"{folder}/a.bin, document 2"


@pytest.mark.slow
def test_of_a_large_file_at_a_url_little_is_fetched(s3, monkeypatch):
    monkeypatch.setattr(survey, "_MOST_BYTES_READ_WHOLE", 0)
    monkeypatch.setattr(survey, "_STRETCHES", 8)
    ids = np.resize(np.array(joined(ROWS), "uint16"), 2**24)
    s3.put({"a.bin": ids.tobytes()})
    urls.begin_job(urls.Access(cache=Path("cache"), cache_bytes=2**26))
    samples = prepared(f"{s3.url}/a.bin", token_dtype="uint16").train
    samples.fetch_ahead([1000])
    assert samples[1000]["input_ids"].tolist() == ids[64_000:64_064].tolist()
    assert sum(request.received for request in s3.proxy.requests) < ids.nbytes // 4
