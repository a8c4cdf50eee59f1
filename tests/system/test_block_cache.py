import itertools
import multiprocessing
import os
from pathlib import Path

import pytest

from hf_clm.system.remote import block_cache
from hf_clm.system.remote.block_cache import BlockCache

LIMIT = 2**20


def block(number):
    return f"{number:08}".encode() * 1000


def size_on_disk():
    return sum(file.stat().st_blocks * 512 for file in Path("cache").glob("[0-9]*/*"))


def fill(numbers, limit=LIMIT):
    cache = BlockCache(Path("cache"), limit)
    for number in numbers:
        cache.put({f"block-{number}": block(number)})
    return cache


def test_the_oldest_blocks_make_room_and_a_lower_bound_takes_effect():
    cache = fill(range(400))
    assert 0.8 * LIMIT < size_on_disk() <= LIMIT
    assert cache.get("block-0") is None
    assert all(cache.get(f"block-{number}") == block(number) for number in range(300, 400))
    fill([400], limit=LIMIT // 4)
    assert size_on_disk() <= LIMIT // 4


def test_adding_a_block_lists_no_folder_of_blocks(monkeypatch):
    fill(range(100), limit=100 * LIMIT)
    listed = []
    for function in (os.listdir, os.scandir):
        monkeypatch.setattr(os, function.__name__, lambda path, real=function: listed.append(str(path)) or real(path))
    fill(range(100, 110), limit=100 * LIMIT)
    assert set(listed) == {"cache"}


def test_the_number_of_files_is_bounded_too(monkeypatch):
    monkeypatch.setattr(block_cache, "_FILES_IN_A_GENERATION", 5)
    fill(range(100))
    assert len(list(Path("cache").glob("[0-9]*/*"))) == 40


@pytest.mark.parametrize("tally", [b"", b"\0\0", b"[[1]]", b"7", b'[["a", 1, 1]]'])
def test_damage_is_never_read_and_does_not_break_the_bound(tally):
    cache = fill(range(100))
    (file,) = Path("cache").glob("*/block-99")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert cache.get("block-99") is None
    Path("cache/tally.json").write_bytes(tally)
    fill(range(99, 200))
    assert size_on_disk() <= LIMIT and cache.get("block-99") == block(99)


@pytest.mark.slow
def test_processes_that_are_killed_while_they_write_keep_to_one_bound():
    context = multiprocessing.get_context("fork")
    reader = BlockCache(Path("cache"), LIMIT)
    for round_number in range(1, 5):
        first = round_number * 10**6
        writers = [context.Process(target=fill, args=(itertools.count(first + n, 3),)) for n in range(3)]
        for writer in writers:
            writer.start()
        while max((int(folder.name) for folder in Path("cache").glob("[0-9]*")), default=0) < 12 * round_number:
            assert all(writer.is_alive() for writer in writers)
        for writer in writers:
            writer.kill()
            writer.join()
        assert size_on_disk() <= LIMIT
        for file in Path("cache").glob("*/block-*"):
            assert reader.get(file.name) == block(int(file.name.removeprefix("block-")))


def test_the_folder_of_a_host_that_is_long_gone_is_removed():
    for host in ("gone", "busy"):
        BlockCache(Path("remote-v1", host), LIMIT).put({"a": b"a"})
    for path in ("remote-v1/gone", "remote-v1/gone/tally.json"):
        os.utime(path, (0, 0))
    BlockCache(block_cache.folder_in(Path()), LIMIT).put({"a": b"a"})
    assert Path("remote-v1/busy").exists() and not Path("remote-v1/gone").exists()
