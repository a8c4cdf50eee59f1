"""An unchanged file is hashed once, however a command comes to it."""

import json
import os
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest

from hf_clm.data.reading import inputs
from hf_clm.data.reading.inputs import FileInput
from hf_clm.data.reading.remembered import RememberedInput
from hf_clm.data.reading.row_names import RowNames
from hf_clm.data.store import fingerprints
from hf_clm.system import disk
from tests.data.loading import documents
from tests.support import id_rows, write_jsonl

NAMES = [f"data/{number}.jsonl" for number in range(1, 6)]


@pytest.fixture
def hashed(monkeypatch):
    """How often each file's content has been read for its digest, by its name."""
    monkeypatch.setattr(inputs, "_FILE_TIME_TICK_SECONDS", -1)
    for seed, name in enumerate(NAMES):
        write_jsonl(name, id_rows(3, seed=seed))
    counts = Counter()
    file_digest = disk.file_digest

    def counted(path):
        counts[path.resolve().name] += 1
        return file_digest(path)

    monkeypatch.setattr(disk, "file_digest", counted)
    return counts


@pytest.fixture
def start(tmp_path):
    def in_a_new_process(paths, use_memo=True):
        fingerprints._memo_in.cache_clear()
        files = [FileInput(Path(path)) for path in paths]
        return fingerprints.fingerprints_of(files, tmp_path / "digests", use_memo=use_memo)

    return in_a_new_process


def test_no_folder_spelling_or_company_makes_a_file_be_hashed_again(hashed, start, monkeypatch):
    first = start(NAMES)
    write_jsonl("data/0.jsonl", id_rows(1))
    assert start(["data/0.jsonl", *NAMES])[1:] == first
    assert start(NAMES[3:]) == first[3:]
    os.symlink("data", "link")
    assert start([Path(name).absolute() for name in NAMES]) == first
    monkeypatch.chdir("data")
    assert start([f"../link/{Path(name).name}" for name in NAMES]) == first
    assert len(hashed) == 6 and set(hashed.values()) == {1}


def test_the_token_store_hashes_once_and_notices_an_edit_that_keeps_size_and_time(hashed):
    documents("data")
    fingerprints._memo_in.cache_clear()
    before = os.stat(NAMES[0])
    while os.stat(NAMES[0]).st_ctime_ns == before.st_ctime_ns:
        write_jsonl(NAMES[0], id_rows(3)[::-1])
        os.utime(NAMES[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert documents("data")[:3] == id_rows(3)[::-1]
    assert [hashed[Path(name).name] for name in NAMES] == [2, 1, 1, 1, 1]


def test_an_input_that_is_no_file_gives_its_own_fingerprint(hashed, start):
    remembered = RememberedInput(RowNames("gone.jsonl"), digest="json-abc", store=Path("store"))
    found = fingerprints.fingerprints_of([remembered, FileInput(Path(NAMES[0]))], Path("digests"), use_memo=True)
    assert found == ["json-abc", *start(NAMES[:1])]


def test_a_kill_loses_only_the_file_that_was_being_hashed(hashed, start, monkeypatch):
    counted = disk.file_digest

    def killed_at_the_fourth(path):
        if len(hashed) == 3:
            shutil.copytree("digests", "as-the-kill-left-it")
            raise KeyboardInterrupt
        return counted(path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(disk, "file_digest", killed_at_the_fourth)
        start(NAMES)
    shutil.rmtree("digests")
    os.rename("as-the-kill-left-it", "digests")
    for number in range(fingerprints._MEMO_PARTS):
        with open(f"digests/files-{number:02}.txt", "a") as part:
            part.write("0123abc")  # a line that was cut off
    assert start(NAMES) == start(NAMES)
    assert len(hashed) == 5 and set(hashed.values()) == {1}


def test_two_starts_at_once_hash_each_file_once(hashed, tmp_path, monkeypatch):
    """The second is let in while the first hashes, and would be done before it if it did not wait."""

    def new_start():
        memo = fingerprints._Memo(tmp_path / "digests")
        results.append(sorted(memo.fingerprints([FileInput(Path(name)) for name in NAMES], use_memo=True).values()))

    def lets_the_second_in(path):
        monkeypatch.setattr(disk, "file_digest", counted)
        second.start()
        second.join(0.1)
        return counted(path)

    results = []
    second = threading.Thread(target=new_start)
    counted = disk.file_digest
    monkeypatch.setattr(disk, "file_digest", lets_the_second_in)
    new_start()
    second.join()
    assert results[0] == results[1] and set(hashed.values()) == {1}


def test_the_memos_of_the_last_release_are_taken_over(hashed, start):
    """It named each by a digest of the working folder and the first file."""
    digests = {}
    for name in NAMES:
        status = os.stat(name)
        digests[f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"] = disk.file_digest(
            Path(name)
        )
    hashed.clear()
    memo = Path("digests", disk.digest_of(["/elsewhere", "a.jsonl"]) + ".json")
    memo.parent.mkdir()
    memo.write_text(json.dumps(digests))
    Path("digests", "0" * 16 + ".json").write_text("[damaged")
    assert start(NAMES) == [f"json-{digest}" for digest in digests.values()]
    memo.unlink()
    start(NAMES)
    assert not hashed


def test_overwriting_hashes_again_and_corrects_the_memo(hashed, start):
    (right,) = start(NAMES[:1])
    (part,) = Path("digests").glob("*.txt")
    part.write_text(part.read_text()[:33] + "0" * 32 + "\n")
    assert start(NAMES[:1]) != [right]
    assert start(NAMES[:1], use_memo=False) == start(NAMES[:1]) == [right]


def test_a_file_that_was_written_just_now_is_not_remembered(hashed, start, monkeypatch):
    monkeypatch.setattr(inputs, "_FILE_TIME_TICK_SECONDS", 3600)
    start(NAMES * 2)
    assert set(hashed.values()) == {2}


def test_a_cache_that_cannot_be_written_costs_one_hashing_for_each_start(hashed, start):
    Path("digests").write_text("not a folder")
    start(NAMES * 2)
    assert set(hashed.values()) == {1}


def test_files_of_two_disk_images_with_the_same_stamp_are_told_apart(hashed, start, monkeypatch):
    monkeypatch.setattr(FileInput, "stamp", lambda _: "7:100:1000000000:1000000000")
    assert len(set(start(NAMES))) == 5


def test_many_sources_of_many_files_read_each_line_of_the_memo_once(hashed, start, tmp_path, monkeypatch):
    names = [write_jsonl(f"many/{number}.jsonl", [[number, 1]]) for number in range(400)]
    start(names)
    start([])
    reads = []
    read_new_lines = fingerprints._MemoPart.read_new_lines
    monkeypatch.setattr(
        fingerprints._MemoPart, "read_new_lines", lambda part: reads.append(part) or read_new_lines(part)
    )
    for name in names:
        fingerprints.fingerprints_of([FileInput(Path(name))], tmp_path / "digests", use_memo=True)
    assert len(reads) <= fingerprints._MEMO_PARTS and set(hashed.values()) == {1}
