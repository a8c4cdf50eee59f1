"""Arrays that follow from a corpus are built once, shared, and never used when damaged."""

import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from hf_clm.data.store import array_file, arrays, mapped_array, usage
from hf_clm.data.store.allowance import Allowance
from hf_clm.data.store.array_builder import chunks
from hf_clm.data.store.arrays import Arrays
from hf_clm.data.store.stamp import Stamp
from hf_clm.errors import RunError, UserError

LENGTH = 40_000
EVENS = 2 * np.arange(LENGTH)
ENTRY = Path("cache/arrays-v1/abc")


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(arrays, "_PAUSE_SECONDS_PER_FILE", 0)
    monkeypatch.setattr("hf_clm.system.disk.sync", lambda path: None)


@pytest.fixture
def huge(monkeypatch):
    """Too large to verify when it is opened."""
    monkeypatch.setattr(array_file, "_BYTES_VERIFIED_WHEN_OPENED", 0)
    monkeypatch.setattr(mapped_array, "_LARGEST_SLICE_VERIFIED", 50_000)


def build(builder):
    with open("builds", "a") as log:
        log.write("x")
    evens = builder.growing("evens", np.int64)
    evens.append(EVENS[:7])
    evens.append(EVENS[7:])
    builder.growing("table", np.int64, columns=5).append(EVENS)
    builder.growing("empty", bool)
    builder.zeros("threes", np.uint8, 5)[:] = 3
    unsorted = builder.growing_scratch(int)
    unsorted.append([3, 1])
    unsorted.so_far().sort()
    builder.values["pair"] = tuple(unsorted.so_far().tolist())


def opened(cache="cache"):
    return Arrays(Path(cache), "abc")


def get(cache="cache", items=LENGTH, **options):
    return opened(cache).get("numbers", build, items=items, **options)


def builds():
    return len(Path("builds").read_text())


def only(name):
    (path,) = ENTRY.glob(f"*/{name}")
    return path


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def rot(path, offset, monkeypatch):
    """As a disk does it: the file's stamp stays."""
    stamp, stamp_of = Stamp.of(path), Stamp.of
    flip(path, offset)
    monkeypatch.setattr(Stamp, "of", lambda each: stamp if Path(each) == path and path.exists() else stamp_of(each))


@pytest.mark.parametrize("items", [10, LENGTH])
def test_the_result_is_the_same_in_the_heap_and_in_files(items):
    built = get(items=items)
    assert built["evens"].tolist() == EVENS.tolist() and built["table"].tolist() == EVENS.reshape(-1, 5).tolist()
    assert (built["threes"].tolist(), built["empty"].tolist(), built.values) == ([3] * 5, [], {"pair": [1, 3]})
    assert not any(array.flags.writeable for array in built.arrays.values())
    assert type(built["evens"].sum()) is np.int64 and type(built["evens"] + 1) is np.ndarray
    assert Path("cache").exists() == (items == LENGTH)


def test_each_key_is_built_once_and_is_held():
    for key in (1, 2, 1, 2):
        get(key=key)
    assert builds() == 2 and not list(ENTRY.rglob("_*"))
    with usage.gate(Path("cache")):
        assert ENTRY in usage.users(Path("cache"))


def test_a_long_wait_is_explained(monkeypatch, capsys):
    monkeypatch.setattr(arrays, "_ITEMS_WORTH_A_NOTE", LENGTH)
    for name, items in (("short", LENGTH - 1), ("long", LENGTH)):
        Arrays(Path("cache"), "abc", used_for=name).get(name, build, items=items)
    assert "".join(capsys.readouterr()) == "note: indexing long. The result is kept in cache/arrays-v1.\n"


def test_many_small_ones_do_not_add_up_in_the_heap(monkeypatch):
    monkeypatch.setattr(arrays, "_IN_HEAP", Allowance(3 * EVENS.nbytes))
    results = [get(items=10, key=key) for key in range(4)]
    assert [bool(built.files) for built in results] == [False, False, True, True]
    del results
    assert not get(items=10, key=9).files


def test_a_large_one_takes_little_heap_and_no_descriptor():
    length = 3_000_000

    def reversed_numbers(builder):
        scratch = builder.scratch(np.int64, length)
        result = builder.growing("result", np.int64)
        for start, end in chunks(length):
            scratch[start:end] = -np.arange(start, end)
        scratch.sort()
        for start, end in chunks(length):
            result.append(scratch[start:end])

    get()
    descriptors = len(os.listdir("/dev/fd"))
    tracemalloc.start()
    result = opened().get("reversed", reversed_numbers, items=length)["result"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < result.nbytes / 5 and len(os.listdir("/dev/fd")) <= descriptors
    assert np.array_equal(result, np.arange(1 - length, 1))


def _slow_get():
    opened().get("numbers", lambda builder: (time.sleep(0.1), build(builder)), items=LENGTH)


def _killed_get():
    opened().get("numbers", lambda builder: (build(builder), os.kill(os.getpid(), signal.SIGKILL)), items=LENGTH)


def exit_codes(*targets):
    processes = [multiprocessing.get_context("fork").Process(target=target) for target in targets]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_one_of_several_processes_builds_and_clears_what_a_killed_one_left():
    assert exit_codes(_killed_get) == [-signal.SIGKILL] and list(ENTRY.glob("_*"))
    assert exit_codes(_slow_get, _slow_get, _slow_get) == [0, 0, 0]
    assert builds() == 2 and not list(ENTRY.glob("_*"))


def test_only_the_last_used_keys_stay():
    in_use = opened()
    first = in_use.get("numbers", build, items=LENGTH, key=0, keep=2)
    for key in (1, 2):
        get(key=key, keep=2)
    assert len(list(ENTRY.iterdir())) == 4  # Each has a lock.
    get(key=2, keep=2)
    assert builds() == 3
    in_use.notice_changes()
    assert first["evens"].tolist() == EVENS.tolist()
    assert pickle.loads(pickle.dumps(in_use)).get("numbers", build, items=LENGTH, key=0, keep=2)["evens"][3] == 6


@pytest.mark.parametrize("is_huge", [False, True])
def test_pickling_copies_no_array(is_huge, request):
    if is_huge:
        request.getfixturevalue("huge")
    built = get()
    views = [built["evens"], built["evens"][5:-1], built["evens"][::-2], built["table"][1:, 2]]
    pickled = pickle.dumps((built, views))
    assert len(pickled) < 3000
    assert [view.tolist() for view in pickle.loads(pickled)[1]] == [view.tolist() for view in views]
    assert pickle.loads(pickle.dumps(built["evens"][[4, 2]])).tolist() == [8, 4]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: flip(path, 0)], ids=["lost", "altered"])
def test_a_file_that_a_spawned_worker_could_not_open_is_named_before_it_starts(damage):
    built = get()
    damage(only("evens"))
    with pytest.raises(RunError, match="evens is damaged"):
        pickle.dumps(built)


@pytest.mark.parametrize("name", ["evens", "arrays.json"])
@pytest.mark.parametrize("damage", ["first", "middle", "last", "cut", "extended", "lost", "other JSON"])
def test_damage_at_the_start_is_built_again(name, damage, huge, capsys):
    get()
    path = only(name)
    size = path.stat().st_size
    {
        "first": lambda: flip(path, 0),
        "middle": lambda: flip(path, size // 2),
        "last": lambda: flip(path, size - 2),
        "cut": lambda: os.truncate(path, size // 2),
        "extended": lambda: os.truncate(path, size + 1),
        "lost": path.unlink,
        "other JSON": lambda: path.write_text("[]"),
    }[damage]()
    if path.exists():
        os.utime(path, ns=(1, 1))  # The clock may not have ticked.
    assert get()["evens"].tolist() == EVENS.tolist() and builds() == 2
    assert ("is damaged" in capsys.readouterr().err) == ((name, damage) != ("arrays.json", "lost"))


def test_rot_in_one_of_usual_size_is_found_at_the_start(monkeypatch):
    get()
    rot(only("evens"), 100_000, monkeypatch)
    assert get()["evens"].tolist() == EVENS.tolist() and builds() == 2


ROTTEN = 20_000
READS = {
    "item": lambda evens: evens.item(ROTTEN),
    "index": lambda evens: evens[ROTTEN - LENGTH],
    "indices": lambda evens: evens[np.array([[1, ROTTEN]])],
    "mask": lambda evens: evens[EVENS == 2 * ROTTEN],
    "slice": lambda evens: evens[ROTTEN - 3000 : ROTTEN + 3000],
    "slice of a large slice": lambda evens: evens[10_000:][9_999:10_001],
    "backwards": lambda evens: evens[::-1][LENGTH - 1 - ROTTEN],
    "search": lambda evens: evens.searchsorted(2 * ROTTEN, "right"),
    "searches": lambda evens: np.searchsorted(evens, [0, 2 * ROTTEN]),
    "copy": lambda evens: pickle.loads(pickle.dumps(evens[10_000:])).item(10_000),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_rot_in_a_huge_one_is_named_at_first_use(read, huge, monkeypatch):
    assert np.array_equal(read(get()["evens"]), read(EVENS))
    path = only("evens")
    with monkeypatch.context() as patch:
        rot(path, 8 * ROTTEN, patch)
        evens = get()["evens"]
        assert (evens[5], evens.item(-1), evens.searchsorted(7), builds()) == (10, EVENS[-1], 4, 1)
        with pytest.raises(RunError, match=rf"{path} is damaged: its bytes .* Run the same command again"):
            read(evens)
    assert get()["evens"].tolist() == EVENS.tolist()


def test_a_row_of_a_table_is_verified_on_both_its_pages(huge, monkeypatch):
    get()
    rot(only("table"), array_file._PAGE_BYTES, monkeypatch)
    table = get()["table"]
    row = array_file._PAGE_BYTES // 40
    assert table[row - 1, 0] == 10 * (row - 1)
    with pytest.raises(RunError, match="is damaged"):
        table[row]


def test_nothing_is_built_from_rot(huge, monkeypatch):
    get()
    rot(only("evens"), 8 * ROTTEN, monkeypatch)
    parent = opened()
    evens = parent.get("numbers", build, items=LENGTH)["evens"]
    with pytest.raises(RunError, match="is damaged"):
        parent.child("def").value("total", lambda: int(evens.sum()), items=LENGTH)


@pytest.mark.parametrize("damage", [lambda path: flip(path, 9), lambda path: os.truncate(path, 9)])
def test_damage_in_mid_run_is_named(damage):
    in_use = opened()
    in_use.get("numbers", build, items=LENGTH)
    path = only("evens")
    os.utime(path, ns=(1, 1))
    in_use.notice_changes()
    damage(path)
    for _ in range(2):
        with pytest.raises(RunError, match=rf"{path} is damaged"):
            in_use.child("def").notice_changes()


def test_a_copied_cache_is_verified_whole_once(huge, monkeypatch):
    get()
    shutil.copytree("cache", "copy")
    pages = []
    checksum = array_file.page_checksum
    monkeypatch.setattr(array_file, "page_checksum", lambda page: pages.append(len(page)) or checksum(page))
    for _ in range(2):
        get("copy")
    assert sum(pages) == 2 * EVENS.nbytes + 5 and builds() == 1


@pytest.fixture
def read_only(monkeypatch):
    """Permissions would not hold back root."""
    Path("tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("tmp").absolute()))
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)


def test_what_a_read_only_cache_lacks_is_kept_in_the_temporary_folder(request, capsys):
    get(key="there")
    before = sorted(ENTRY.iterdir())
    request.getfixturevalue("read_only")
    for key in ("there", "lacking", "lacking"):
        assert get(key=key)["evens"].tolist() == EVENS.tolist()
    assert builds() == 2 and sorted(ENTRY.iterdir()) == before
    assert len(list(Path("tmp").glob("hf-clm-*/arrays-v1/abc/*/evens"))) == 1
    assert "cache cannot be written" in "".join(capsys.readouterr())


def test_another_users_temporary_folder_is_refused(read_only, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    with pytest.raises(UserError, match=r"another user's\. Set cache_dir"):
        get()


@pytest.mark.parametrize("writing", [build, lambda builder: builder.zeros("zeros", np.int64, LENGTH)])
def test_a_full_disk_is_named_and_leaves_nothing(writing):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"File too large\. Free space, or set cache_dir"):
            opened().get("numbers", writing, items=LENGTH)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.suffix for path in ENTRY.iterdir()] == [".lock"]
