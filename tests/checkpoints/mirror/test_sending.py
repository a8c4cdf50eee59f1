"""Sending to a folder and fetching from it, below the trainer."""

import itertools
import json
import shutil
from pathlib import Path

import psutil
import pytest

from hf_clm.checkpoints import manifests, retention
from hf_clm.checkpoints.mirror import index as indexes
from hf_clm.checkpoints.mirror import place, policy
from hf_clm.checkpoints.mirror.policy import Policy
from hf_clm.checkpoints.mirror.sending import NotOurs, Sender
from hf_clm.checkpoints.mirror.storage import Folder
from hf_clm.checkpoints.mirror.survey import FolderChanged
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.errors import UserError
from hf_clm.system.urls import Unreachable
from tests.checkpoints.mirror.runs import checkpoints, export, fetch, files, new_run, save, send_all


class Killed(BaseException):
    pass


class Watched(Folder):
    """It calls `before` with the key of each change."""

    def __init__(self, path="mirror", before=lambda key: None):
        super().__init__(Path(path), anchor=Path())
        self.before = before

    def write(self, key, chunks, size):
        self.before(key)
        super().write(key, chunks, size)

    def remove(self, key):
        if not key.endswith(".partial"):
            self.before(key)
        super().remove(key)


def killer(after):
    calls = itertools.count()

    def count(*_):
        if next(calls) >= after:
            raise Killed

    return count


def next_checkpoint(folder):
    export(folder, "epoch-2", b"second")
    save(folder, 6, limit=1)


def same_step_again(folder):
    save(folder, 4, weights=b"STEP 4", limit=1, more={"scaler.pt": b"new"})
    export(folder, "epoch-1", b"FIRST")


def rollback_and_retrain(folder):
    retention.roll_back(folder, 2, passed_over=[3])
    save(folder, 4, weights=b"without step 3", limit=1)


def new_final_model(folder):
    export(folder, "model", b"LAST")
    folder.update(cause="again")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("change", [next_checkpoint, same_step_again, rollback_and_retrain, new_final_model])
def test_a_kill_at_any_moment_leaves_the_state_before_or_after(change):
    folder = new_run()
    save(folder, 2)
    export(folder, "epoch-1", b"first")
    export(folder, "model", b"last")
    save(folder, 4)
    send_all(folder, Watched("before"))
    states = [files(fetch(Watched("before"), "fetched before").path)]
    change(folder)
    send_all(folder, Watched("after"))
    states.append(files(fetch(Watched("after"), "fetched after").path))

    seen = set()
    for moment in itertools.count():
        mirror = shutil.copytree("before", f"mirror {moment}")
        try:
            send_all(folder, Watched(mirror, killer(moment)), limit=1)
            break
        except Killed:
            seen.add(states.index(files(fetch(Watched(mirror), f"fetched {moment}").path)))
        for manifest in Path(mirror).rglob("manifest.json"):  # for those who read the mirror directly
            assert manifests.damage(manifest.parent) is None
        send_all(folder, Watched(mirror), limit=1)
        assert files(mirror) == files("out")
    assert seen == {0, 1}


def test_a_kill_while_fetching_is_made_up_for(monkeypatch):
    folder = new_run()
    save(folder, 2)
    send_all(folder, Watched())
    fetch(Watched(), "stale")
    retention.roll_back(folder, 2, passed_over=[3])
    next_checkpoint(folder)
    send_all(folder, Watched(), limit=1)

    for start in ("stale", None):
        for moment in itertools.count():
            here = RunFolder(Path(f"{start} {moment}"))
            if start:
                shutil.copytree(start, here.path)
            storage, kill = Watched(), killer(moment)
            storage.read = lambda key, size, kill=kill: kill() or Watched().read(key, size)
            try:
                fetch(storage, here.path)
                break
            except Killed:
                assert policy.is_ahead(indexes.read(storage), here)
            assert files(fetch(Watched(), here.path).path).items() >= files("out").items()
        assert moment > 4


def test_only_what_has_changed_is_sent_and_the_newest_checkpoint_goes_first():
    folder, keys = new_run(), []
    for step in (1, 2, 3, 4):
        save(folder, step, best_step=2)
    sender = Sender(folder, Watched(before=keys.append), Policy())
    assert not sender.send()
    assert checkpoints("mirror") == [2, 4]
    assert sender.missing().keys() == {"checkpoint-1", "checkpoint-3"}
    send_all(folder, Watched())

    keys.clear()
    send_all(folder, Watched(before=keys.append))
    assert keys == []
    save(folder, 4, more={"scaler.pt": b"new"})
    Path("mirror/checkpoint-1/config.json").unlink()
    send_all(folder, Watched(before=keys.append))
    assert "checkpoint-4/scaler.pt" in keys and not any("safetensors" in key for key in keys)
    assert files("mirror") == files("out")


def test_pruning_neither_spoils_an_upload_nor_stays_held_in_an_outage():
    folder = new_run()
    save(folder, 1)

    def prune_it(key):
        if key == "checkpoint-1/model.safetensors":
            save(folder, 2, limit=1)

    sender = Sender(folder, Watched(before=prune_it), Policy(limit=1))
    sender.send()
    assert checkpoints("out") == [2] and checkpoints(fetch(Watched(), "fetched").path) == [1]

    def fail(key):
        raise Unreachable("away")

    sender.storage.before = fail
    with pytest.raises(Unreachable) as raised:
        sender.send()
    assert not [file for file in psutil.Process().open_files() if "checkpoint-" in file.path]
    assert raised.traceback  # It keeps the sender's frames alive.


def test_the_mirror_keeps_by_the_runs_rules_what_a_new_machine_has_not_fetched():
    folder = new_run()
    for step in (10, 20, 30, 40):
        save(folder, step, best_step=10)
    export(folder, "epoch-1", b"first")
    send_all(folder, Watched())
    assert checkpoints(fetch(Watched(), "rolls back", rollback_reach=5).path) == [10, 30, 40]

    second = fetch(Watched(), "second")
    assert checkpoints("second") == [10, 40]
    shutil.rmtree("second/epoch-1")
    save(second, 50, limit=4, best_step=10)
    send_all(second, Watched(), limit=4)
    assert checkpoints("mirror") == [10, 30, 40, 50] and Path("mirror/epoch-1/config.json").exists()

    retention.roll_back(second, 40)
    send_all(second, Watched(), limit=4)
    assert checkpoints("mirror") == [10, 30, 40]


def test_other_peoples_files_are_neither_sent_nor_touched():
    folder = new_run()
    save(folder, 1)
    export(folder, "epoch-1", b"first")
    Path("out/secret.txt").write_text("mine")
    Path("out/checkpoint-1/notes.txt").write_text("mine")
    send_all(folder, Watched())
    assert not [name for name in files("mirror") if name.endswith(".txt")]

    Path("elsewhere").mkdir()
    Path("mirror/checkpoint-2").symlink_to("../elsewhere")
    Path("mirror/epoch-1/README.md").write_text("CARD")
    save(folder, 2)
    folder.write_text("epoch-1/README.md", "card with scores")
    with pytest.raises(UserError, match=r"overwrite mirror/checkpoint-2, mirror/epoch-1/README.md, which"):
        send_all(folder, Watched())
    assert files("elsewhere") == {} and Path("mirror/epoch-1/README.md").read_text() == "CARD"
    assert Path(fetch(Watched(), "fetched").path, "epoch-1/model.safetensors").exists()

    folder.start_over()
    folder.update(identity={}, tracker_id="second", replaces=["first"])
    send_all(folder, Watched())
    assert files("mirror").keys() == {"run.json", "epoch-1/README.md"}


def test_a_checkpoint_that_is_damaged_here_does_not_replace_a_whole_one(capsys):
    folder = new_run()
    save(folder, 1)
    sender = send_all(folder, Watched(), limit=1)
    save(folder, 2, limit=1)
    Path("out/checkpoint-2/model.safetensors").write_bytes(b"STEP 2")
    for _ in range(2):
        with pytest.raises(FolderChanged):
            sender.send()
    assert sender.send() and checkpoints("mirror") == [1]
    assert "has been altered, so checkpoint-2 is not mirrored" in capsys.readouterr().err


def test_with_no_whole_checkpoint_in_the_mirror_nothing_begins_at_step_0():
    folder = new_run()
    save(folder, 1)
    send_all(folder, Watched())
    Path("mirror/checkpoint-1/model.safetensors").write_bytes(b"step")
    for _ in range(2):
        with pytest.raises(UserError, match=r"(?s)none is whole.*model.safetensors has the wrong size"):
            fetch(Watched(), "fetched")


def test_a_sender_that_comes_late_replaces_no_other_work():
    folder = new_run()
    save(folder, 1)
    first = send_all(folder, Watched())
    second = fetch(Watched(), "second")
    save(second, 2)
    send_all(second, Watched())
    before = files("mirror")

    with pytest.raises(NotOurs, match="another start has taken it over"):
        first.send()
    with pytest.raises(NotOurs, match="a later state of this run"):
        send_all(folder, Watched())
    with pytest.raises(NotOurs, match="a different run"):
        send_all(new_run("third", run_id="another"), Watched())
    assert files("mirror") == before


def test_a_folder_that_is_lost_under_a_live_run_leaves_the_mirror_as_it_is():
    folder = new_run()
    save(folder, 1)
    sender = send_all(folder, Watched())
    before = files("mirror")
    shutil.rmtree("out")
    folder.update(status="paused")
    with pytest.raises(NotOurs, match="has lost its run"):
        sender.send()
    assert files("mirror") == before


@pytest.mark.parametrize("where", ["files", "loose"])
@pytest.mark.parametrize("name", ["../x", "/x", "checkpoint-1/../../x", "a\\b", "", "_hf-clm-files.jsonl", "a\0"])
def test_a_name_in_the_index_cannot_lead_outside(name, where):
    send_all(new_run(), Watched())
    path = Path("mirror", indexes.FILE)
    stored = json.loads(path.read_text())
    stored[where][name] = [1, "ab"]
    path.write_text(json.dumps(stored))
    with pytest.raises(UserError, match="is no name of a run's file"):
        indexes.read(Watched())


@pytest.mark.parametrize(
    ("text", "error"),
    [("", "not a whole index"), ("[1]", "not a whole index"), ('{"format_version": 2}', "a newer hf-clm")],
)
def test_an_index_that_is_not_ours_is_refused(text, error):
    Watched().write_bytes(indexes.FILE, text.encode())
    with pytest.raises(UserError, match=error):
        indexes.read(Watched())


@pytest.mark.parametrize(
    ("folder", "run_name", "expected"),
    [
        ("/a/out", None, "out"),
        ("runs/lr/high", "lr/high", "lr/high"),
        ("runs/../up", "../up", "up"),
        ("out", "x", "out"),
    ],
)
def test_a_run_goes_under_the_name_of_its_folder(folder, run_name, expected):
    assert str(place.of_folder("s3://bucket/runs/", Path(folder), run_name)) == f"s3://bucket/runs/{expected}"
