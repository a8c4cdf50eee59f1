"""What a process holds and does at a second start does not grow with the documents, the batches or the pages."""

import gc
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import xxhash

from hf_clm.data.reading.remembered import RememberedInput
from hf_clm.data.reading.row_names import RowNames
from hf_clm.data.reading.rows import IDS, Reading
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.store import (
    array_builder,
    arrays,
    catalog,
    filling,
    part,
    part_writer,
    stored_tokens,
    token_store,
    usage,
    verifier,
)
from hf_clm.data.store.allowance import Allowance
from hf_clm.data.store.documents import Documents
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.index import Index, Piece
from hf_clm.data.store.tally import Tally
from hf_clm.errors import RunError
from hf_clm.system import byte_ranges
from tests.data.loading import documents, documents_of, load
from tests.support import id_rows, write_jsonl


@pytest.fixture(autouse=True)
def _every_store_is_large(monkeypatch):
    monkeypatch.setattr(arrays, "_MOST_ITEMS_IN_HEAP", 0)
    monkeypatch.setattr(token_store, "_BYTES_VERIFIED_WHEN_OPENED", 0)
    monkeypatch.setattr(filling, "_PART_TOKENS", 0)
    monkeypatch.setattr(verifier, "_PAUSE_SECONDS_PER_PART", 0)
    monkeypatch.setattr("hf_clm.system.disk.sync", lambda path: None)


def files_of_rows(count, folder="data", seed=0):
    """Each becomes a part of its own."""
    rows = [id_rows(6, seed=seed + number) for number in range(count)]
    for number, rows_of_file in enumerate(rows):
        write_jsonl(f"{folder}/{number:03}.jsonl", rows_of_file)
    return [row for rows_of_file in rows for row in rows_of_file]


def as_a_new_process():
    catalog._catalog_at.cache_clear()
    gc.collect()


def calls_of(owner, name, monkeypatch):
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def stored(batches):
    """A corpus of one part that has these batches."""
    store = token_store.TokenStore(Path("cache"), Encoder(Reading(IDS), vocab_size=1000))
    store.folder.mkdir(parents=True)
    writer = part_writer.PartWriter(store.folder, "job")
    for batch in batches:
        tally = Tally(documents=batch.count, tokens=len(batch.ids))
        writer.add(Piece("a", None, None, complete=True, first_row=0, rows=len(batch.lengths), tally=tally), batch)
    writer.finish()
    return lambda: Corpus.of(store.load([RememberedInput(RowNames("a"), "a", store.folder)])[0])


def test_a_second_start_reads_each_index_once_and_opens_no_part(monkeypatch):
    rows = {folder: files_of_rows(5, folder, seed=seed) for seed, folder in ((0, "web"), (10, "code"))}
    for folder in rows:
        load(folder)
    as_a_new_process()
    indexes = calls_of(Index, "read", monkeypatch)
    maps = calls_of(byte_ranges, "mapped", monkeypatch)
    listings = calls_of(catalog, "indexed_parts", monkeypatch)
    corpora = {folder: load(folder)[0] for folder in ("web", "code", "web")}
    assert (len(indexes), len(listings), maps) == (10, 1, [])
    corpora["code"].read(0, 2)
    assert len(maps) == 1
    assert {folder: documents_of(corpus) for folder, corpus in corpora.items()} == rows
    entries = {*Path("cache").glob("arrays-v1/*"), next(Path("cache").rglob("*.arrow")).parent}
    with usage.gate(Path("cache")):
        assert set(usage.users(Path("cache"))) >= entries


def test_rows_that_another_process_has_replaced_are_taken_from_the_newer_part(monkeypatch):
    monkeypatch.setattr(filling, "_PART_TOKENS", 10**6)
    monkeypatch.setattr(filling, "_SHORTEST_PART_SECONDS", 10**6)
    files_of_rows(2)
    load("data")
    (old,) = Path("cache").rglob("*.arrow")
    ours = catalog.catalog_of(old.parent)
    as_a_new_process()
    corpus, _ = load("data/000.jsonl", overwrite=True)
    ((piece,),) = ours.chains([corpus.places.inputs[0].digest])
    assert old.exists() and piece.part > old.name


def test_many_parts_take_few_maps_and_no_descriptors(monkeypatch):
    monkeypatch.setattr(byte_ranges, "MOST_MAPS", 4)
    monkeypatch.setattr(byte_ranges, "_maps", type(byte_ranges._maps)())
    rows = files_of_rows(30)
    corpus, _ = load("data")
    descriptors = len(os.listdir("/dev/fd"))
    assert not corpus.verified
    for _ in range(2):
        assert documents_of(corpus) == rows
        corpus.notice_changes()
        assert corpus.verified
    assert len(os.listdir("/dev/fd")) <= descriptors
    if os.path.exists("/proc/self/maps"):
        assert Path("/proc/self/maps").read_text().count(f"{Path.cwd()}/cache/tokens-v1") == 4


def test_files_in_another_order_or_twice_are_read_from_their_parts(monkeypatch):
    monkeypatch.setattr(filling, "_PART_TOKENS", 200)
    rows = files_of_rows(6)
    load("data")
    order = [4, 0, 5, 0, 2]
    for name, number in enumerate(order):
        write_jsonl(f"other/{name}.jsonl", rows[6 * number : 6 * number + 6])
    corpus, _ = load("other")
    assert documents_of(corpus) == [row for number in order for row in rows[6 * number : 6 * number + 6]]
    assert str(corpus.places.at(corpus.bounds.item(20))) == "other/3.jsonl, line 3"


def test_the_digest_is_that_of_the_bounds_and_checksums_whatever_the_batches(monkeypatch):
    monkeypatch.setattr(part_writer, "_BATCH_TOKENS", 0)
    monkeypatch.setattr(part, "_MOST_ROWS_AT_ONCE", 2)
    monkeypatch.setattr(array_builder, "_CHUNK_ITEMS", 2)
    ids = np.arange(12, dtype=np.uint16)
    labels = np.array([-100, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11], np.int32)
    goes_on = [[False, False, True], [True, True, True], [False, False, False]]
    checksums = np.array([2**32 - 1, 7, 2**31], np.uint32)
    batches = [
        Documents(ids, np.array([3, 4, 5]), np.array(each), None if number else labels, checksums)
        for number, each in enumerate(goes_on)
    ]
    corpus = stored(batches)()
    bounds = np.array([0, 3, 7, 27, 31, 36])
    of_the_long_one = (2**31 + int(checksums.sum(dtype=int)) + 2**32 - 1) % 2**32
    wanted = np.array([2**32 - 1, 7, of_the_long_one, 7, 2**31], np.uint32)
    assert corpus.digest() == xxhash.xxh3_64_hexdigest(bounds.tobytes() + wanted.tobytes())
    assert [each.tolist() for each in corpus.read(0, 14)] == [[*range(12), 0, 1], [-100, *range(1, 12), 0, 1]]


@pytest.mark.slow
def test_the_heap_does_not_hold_the_documents(monkeypatch):
    monkeypatch.setattr(array_builder, "_CHUNK_ITEMS", 5000)
    monkeypatch.setattr(array_builder, "_LARGEST_SCRATCH_IN_HEAP", 0)
    monkeypatch.setattr(part, "_MOST_ROWS_AT_ONCE", 5000)
    count = 2_000_000
    checksums = np.arange(count, dtype=np.uint32)
    opened = stored(
        [Documents(np.ones(2 * count, np.uint16), np.full(count, 2), np.zeros(count, bool), None, checksums)]
    )
    tracemalloc.start()
    kept, held_out = opened().hold_out(5)
    _, peak = tracemalloc.get_traced_memory()
    shared = held_out.shared_with(kept)
    _, peak_with_filter = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < count / 2 and peak_with_filter < count / 2 + 2**22
    assert (kept.documents, held_out.documents, shared) == (1_900_000, 100_000, 0)

    builds = calls_of(arrays, "_build_in_folder", monkeypatch)
    kept, held_out = opened().hold_out(5)
    assert held_out.shared_with(kept) == 0 and not builds
    assert len(pickle.dumps(kept)) < 10_000


def test_a_pickled_corpus_maps_the_same_files():
    rows = id_rows(3000)
    kept, held_out = load(write_jsonl("a.jsonl", rows))[0].hold_out(10)
    pickled = pickle.dumps((kept, held_out))
    assert len(pickled) < 10_000 < kept.tokens
    copies = pickle.loads(pickled)
    assert [documents_of(copy) for copy in copies] == [documents_of(kept), documents_of(held_out)]
    assert documents_of(copies[1])[0] == rows[copies[1].places.at(0).number - 1]


def test_any_array_of_a_store_may_be_damaged():
    rows = files_of_rows(2)
    load("data")
    for path in list(Path("cache/arrays-v1").glob("*/*/*")):
        content = bytearray(path.read_bytes())
        content[0] ^= 1
        path.write_bytes(content)
        assert documents("data") == rows, path


def test_all_damaged_parts_are_made_again_at_once():
    rows = files_of_rows(6)
    load("data")
    for path in Path("cache").rglob("*.arrow"):
        path.write_bytes(bytes(path.stat().st_size))
    rows += files_of_rows(1, "data/more", seed=99)
    assert documents("data") == rows


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 10)])
@pytest.mark.parametrize("use", [lambda corpus: corpus.read(0, 2), lambda corpus: corpus.places.at(0)])
def test_a_part_that_is_lost_before_its_first_use_is_named(damage, use):
    rows = files_of_rows(2)
    corpus, _ = load("data")
    first = min(Path("cache").rglob("*.arrow"))
    damage(first)
    with pytest.raises(RunError, match=rf"{first} is damaged.*Run the same command again"):
        use(corpus)
    assert documents("data") == rows


def test_a_part_that_cannot_be_mapped_is_named_and_not_taken_for_damaged(monkeypatch):
    def denied(path):
        raise PermissionError(13, "Permission denied")

    files_of_rows(1)
    corpus, _ = load("data")
    (path,) = Path("cache").rglob("*.arrow")
    monkeypatch.setattr(byte_ranges, "mapped", denied)
    with pytest.raises(RunError, match=rf"cannot read the token store's {path}: .*Permission denied"):
        corpus.read(0, 2)
    assert Index.read(path).pieces


def test_many_sources_share_what_is_verified_at_the_start(monkeypatch):
    files_of_rows(3)
    load("data")
    largest = max(path.stat().st_size for path in Path("cache").rglob("*.arrow"))
    monkeypatch.setattr(token_store, "_BYTES_VERIFIED_WHEN_OPENED", largest)
    monkeypatch.setattr(stored_tokens, "_VERIFIED_IN_ALL_SOURCES", Allowance(2 * largest))
    corpora = [load(f"data/{number:03}.jsonl")[0] for number in range(3)]
    assert [corpus.verified for corpus in corpora] == [True, True, False]
