import json
import multiprocessing
import os
import shutil
import time
from pathlib import Path

import filelock
import psutil
import pytest

import hf_clm
from hf_clm import cli
from hf_clm.data.store import arrays, usage
from tests import support
from tests.data.prepared import corpora

DAY = 24 * 3600
OLD, NEW = "0123456789abcdef", "0123ffffffffffff"


@pytest.fixture
def cache(tmp_path):
    """Two token stores, of which one was last used 40 days ago."""
    folder = tmp_path / "cache" / "hf-clm"
    for name, size in ((OLD, 3 << 20), (NEW, 1 << 20)):
        (folder / "tokens-v1" / name).mkdir(parents=True)
        (folder / "tokens-v1" / name / "part-1-ab.arrow").write_bytes(b"x" * size)
    os.utime(folder / "tokens-v1" / OLD, (time.time() - 40 * DAY,) * 2)
    yield folder
    usage.release_all()


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert cli.main(["cache", *arguments, "--cache_dir", "cache"]) == status
        return "".join(capsys.readouterr())

    return run


def stores(cache):
    return sorted(path.name for path in (cache / "tokens-v1").iterdir())


def test_it_lists_sizes_and_last_uses_the_latest_first(cache, run):
    day = time.strftime("%Y-%m-%d", time.localtime(time.time() - 40 * DAY))
    _, new, old, _, total = run().splitlines()
    assert new.split()[:5] == [NEW, "token", "store", "1.0", "MiB"]
    assert old.split()[:6] == [OLD, "token", "store", "3.0", "MiB", day]
    assert total.startswith("4.0 MiB in cache/hf-clm")
    assert [entry["name"] for entry in json.loads(run("--json", "--unused_days", "30"))["entries"]] == [OLD]
    assert os.listdir(cache) == ["tokens-v1"]


def test_it_finds_the_cache_of_a_settings_file(cache, capsys):
    Path("run.yaml").write_text("root: cache\ncache_dir: ${root}\ntrain_file: gone.jsonl\n")
    assert cli.main(["cache", "run.yaml"]) == 0
    assert OLD in capsys.readouterr().out


def test_a_cache_that_does_not_exist_is_empty_and_is_not_made(run):
    assert "No entries" in run()
    assert "Freed 0.0 MiB" in run("--remove", "all")
    assert not Path("cache").exists()


@pytest.mark.parametrize(
    ("arguments", "left"),
    [(["01234"], [NEW]), ([NEW.upper(), NEW], [OLD]), (["all"], []), (["all", "--unused_days", "30"], [NEW])],
)
def test_it_removes_what_is_asked_for(cache, run, arguments, left):
    run("--remove", *arguments)
    assert stores(cache) == left


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--remove", OLD, "0123"], "'0123' is too short"),
        (["--remove", OLD, ""], "'' is too short"),
        (["--remove", OLD, "../tokens-v1"], "has no entry"),
        (["--remove", OLD, "--unused_days", "3"], "both choose"),
        (["--remove", "all", "--unused_days", "-1"], "number of days"),
        (["--remove", "all", __file__], "Give it before --remove"),
        ([OLD], "entries with --remove"),
    ],
)
def test_a_mistake_removes_nothing(cache, run, arguments, message):
    assert message in run(*arguments, status=2)
    assert stores(cache) == [OLD, NEW]


def test_what_hf_clm_did_not_write_stays(cache, run, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (cache / "tokens-v1" / "mine").mkdir()
    (cache / "tokens-v1" / ("f" * 16)).symlink_to(tmp_path / "elsewhere")
    for folder in (cache, cache / "tokens-v1" / "mine", cache / "tokens-v1" / OLD, tmp_path / "elsewhere"):
        (folder / "notes.txt").write_text("mine")
    assert f"did not write cache/hf-clm/tokens-v1/{OLD}/notes.txt" in run("--remove", "all")
    assert stores(cache) == [OLD, "f" * 16, "mine"]
    assert len(list(tmp_path.rglob("notes.txt"))) == 4


def test_a_removal_that_was_killed_is_finished_by_the_next(cache, run):
    (cache / "tokens-v1" / OLD).rename(cache / "tokens-v1" / f"_removed-{OLD}")
    assert OLD not in run()
    run("--remove", NEW)
    assert stores(cache) == []


def _hold_for_ever(cache, holds):
    usage.hold(cache, cache / "tokens-v1" / OLD, used_for="web/")
    holds.set()
    time.sleep(600)


def test_an_entry_is_kept_until_its_process_dies(cache, run):
    context = multiprocessing.get_context("fork")
    holds = context.Event()
    process = context.Process(target=_hold_for_ever, args=(cache, holds))
    process.start()
    try:
        assert holds.wait(60)
        assert run().splitlines()[1].endswith("in use            web/")
        assert f"in use by process {process.pid}" in run("--remove", OLD, status=1)
        assert f"Kept the token store {OLD}" in run("--remove", "all")
        assert stores(cache) == [OLD]
    finally:
        process.kill()
        process.join()
    run("--remove", "all", "--unused_days", "1")
    assert stores(cache) == [OLD]
    run("--remove", OLD)
    assert stores(cache) == []
    assert set(os.listdir(cache / "usage")) <= {"gate"}


def test_a_store_that_an_earlier_release_is_filling_is_kept(cache, run):
    with filelock.FileLock(cache / "tokens-v1" / OLD / "abc.lock"):
        assert "writing to it" in run("--remove", OLD, status=1)


def test_any_number_of_entries_and_of_deleted_caches_take_one_descriptor(cache, tmp_path):
    usage.release_all()
    before = psutil.Process().num_fds()
    for number in range(20):
        usage.hold(tmp_path / f"{number}", tmp_path / f"{number}" / "arrays-v1" / OLD)
        shutil.rmtree(tmp_path / f"{number}")
    for number in range(50):
        usage.hold(cache, cache / "arrays-v1" / f"{number:016x}")
    assert psutil.Process().num_fds() <= before + 1
    assert len(usage.users(cache)) == 50


def test_all_that_a_start_writes_for_chats_can_be_removed(text_settings, run, monkeypatch):
    monkeypatch.setattr(arrays, "_MOST_ITEMS_IN_HEAP", 0)
    support.write_jsonl("chats.jsonl", corpora.chats(40))
    chats = {"train_file": "chats.jsonl", "chat_template": "chatml"}
    corpora.job_of(text_settings | chats | {"cache_dir": "cache", "packing": "whole", "validation_split_percentage": 9})
    assert list(Path("cache").rglob("chats-*.json")) and list(Path("cache").rglob("arrays.json"))
    usage.release_all()
    assert "Kept" not in run("--remove", "all")
    assert "No entries" in run()


def test_a_run_holds_its_store_and_goes_on_after_that_is_removed(settings, run):
    settings |= {"cache_dir": "cache", "save_steps": 4}
    hf_clm.train(settings)
    expected = support.weights(settings["output_dir"])
    entries = json.loads(run("--json"))["entries"]
    assert entries and all(entry["in_use_by"] for entry in entries)
    assert any(settings["train_file"] in entry["used_for"] for entry in entries)

    usage.release_all()
    run("--remove", "all")
    assert "No entries" in run()
    hf_clm.train(settings | {"output_dir": "again", "resume_from_checkpoint": f"{settings['output_dir']}/checkpoint-4"})
    assert support.distance(support.weights("again"), expected) == 0
