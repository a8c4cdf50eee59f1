"""Real runs with a mirror, on machines that lose their disk."""

import json
import shutil
import signal
import threading
from pathlib import Path

import pytest
from transformers import TrainerCallback

import hf_clm
from hf_clm.checkpoints import history
from hf_clm.checkpoints.mirror import background
from hf_clm.checkpoints.mirror import index as indexes
from hf_clm.checkpoints.mirror.storage import Folder
from hf_clm.cli import main
from hf_clm.errors import RunError
from hf_clm.job.job import Job
from hf_clm.job.materials import MaterialsLoader
from tests import support
from tests.checkpoints.mirror.runs import checkpoints, files, objects
from tests.object_storage import ACCESS_KEY, SECRET_KEY

pytestmark = pytest.mark.slow
START_OVER = {"overwrite_output_dir": True, "resume_from_checkpoint": False}


class At(TrainerCallback):
    """Notes each step, and acts during some."""

    def __init__(self, actions=None):
        self.actions = actions or {}
        self.steps = []

    def on_step_begin(self, args, state, control, **kwargs):
        self.steps.append(state.global_step + 1)
        if action := self.actions.get(state.global_step + 1):
            action()


def train_until(step, settings, actions=None, **changes):
    """Stops it as a scheduler would. Returns the steps that it trained."""
    callback = At({**(actions or {}), step: lambda: signal.raise_signal(signal.SIGTERM)})
    with pytest.raises(SystemExit, match="143"):
        hf_clm.train(settings, callbacks=[callback], **changes)
    return callback.steps


def train(settings, actions=None, **changes):
    callback = At(actions)
    hf_clm.train(settings, callbacks=[callback], **changes)
    return callback.steps


def lose_disk(folder="out"):
    shutil.rmtree(folder)


def losses(folder):
    return [(line["optimizer_step"], line["train/loss"]) for line in support.lines(folder) if "train/loss" in line]


@pytest.fixture(scope="module")
def whole(base, tmp_path_factory):
    """The run that was never stopped, and has no mirror."""
    settings = support.standard_settings(base, tmp_path_factory.mktemp("whole"))
    hf_clm.train(settings)
    return Path(settings["output_dir"])


@pytest.fixture
def mirrored(settings):
    return {**settings, "mirror_to": "mirror"}


@pytest.fixture
def nothing_slow(monkeypatch):
    def forbid():
        monkeypatch.setattr(MaterialsLoader, "load", lambda *_: pytest.fail("the data was read"))

    return forbid


def test_an_empty_disk_continues_from_s3_through_dropped_connections(settings, whole, s3, capsys, monkeypatch):
    monkeypatch.setattr(history, "_MOST_VALUES", 10)
    monkeypatch.setattr(history, "_LAST_LOGS_KEPT", 2)
    settings["mirror_to"] = f"{s3.url}/runs"
    s3.proxy.drop_every = 7
    train_until(8, settings)
    assert any(name.startswith("log_history/") for name in objects(s3))
    lose_disk()

    assert train(settings) == [9, 10, 11, 12]
    assert support.distance("out", whole) == 0
    assert support.distance("out/epoch-1", whole / "epoch-1") == 0
    assert losses("out") == losses(whole)
    assert [log["step"] for log in support.read("out", "trainer_state.json")["log_history"] if "loss" in log] == [
        *range(1, 13)
    ]
    assert objects(s3) == files("out")
    assert support.read("out", "run.json")["identity"] == support.read(whole, "run.json")["identity"]

    printed = "".join(capsys.readouterr())
    assert printed.count(f"  {s3.url}/runs/out\n") == 2 and f"{s3.url}/runs/out, up to date" in printed
    assert "falling behind" not in printed
    everything = b"".join([printed.encode(), *s3.objects().values(), *files("out").values()])
    assert ACCESS_KEY.encode() not in everything and SECRET_KEY.encode() not in everything


def test_adding_it_copies_a_finished_run_which_an_empty_disk_fetches_and_can_extend(settings, whole, monkeypatch):
    shutil.copytree(whole, "out")
    Path("out/notes.txt").write_text("mine")
    settings["mirror_to"] = "mirror"
    assert train(settings) == []
    assert files("mirror/out") == files(whole)
    before = support.contents("mirror")
    lose_disk()

    with monkeypatch.context() as patch:
        patch.setattr(Job, "load_model", lambda job: pytest.fail("the base model was loaded"))
        assert train(settings) == []
        assert train(settings) == []
    assert files("out") == {name: content for name, content in files(whole).items() if "checkpoint" not in name}
    assert support.contents("mirror") == before

    assert train(settings, max_steps=14) == [13, 14]
    assert files("mirror/out") == files("out")


def test_an_outage_does_not_hold_up_training_and_takes_two_lines(settings, s3, capsys):
    lines = []

    def until_printed(words):
        while not any(words in line for line in lines):
            threading.Event().wait(0.02)
            lines.extend("".join(capsys.readouterr()).splitlines())

    def go_down():
        s3.proxy.down = True

    def come_back():
        until_printed("falling behind")
        assert "checkpoint-10/manifest.json" not in objects(s3)
        s3.proxy.down = False

    assert train(settings, {1: go_down, 11: come_back}, mirror_to=f"{s3.url}/runs", save_steps=2, save_total_limit=1)
    until_printed("works again")
    assert [sum(words in line for line in lines) for words in ("falling behind", "works again")] == [1, 1]
    assert objects(s3) == files("out") and checkpoints("out") == [12]


def test_the_end_says_what_is_missing_and_the_same_command_sends_it(settings, whole, capsys):
    Path("disk").mkdir()
    settings |= {"mirror_to": "disk/runs", "mirror_wait_minutes": 0.003}
    train_until(3, settings, {2: lambda: Path("disk").rename("unmounted")})
    assert "runs/out lacks checkpoint-3, the records (0." in capsys.readouterr().err

    # This machine has its checkpoint, so it goes on.
    with pytest.raises(RunError, match=r"is finished, but .* checkpoint-12, .*the final model, .* train nothing"):
        train(settings)
    assert support.distance("out", whole) == 0

    with pytest.raises(RunError, match="no checkpoint here, and the mirror may have one"):
        train(settings, output_dir="elsewhere/out")
    assert not Path("elsewhere").exists()

    Path("unmounted").rename("disk")
    assert train(settings, mirror_wait_minutes=1) == []
    assert files("disk/runs/out") == files("out")


def test_a_run_whose_mirror_is_taken_over_is_not_told_to_send_again(mirrored, monkeypatch):
    monkeypatch.setattr(background, "POLL_SECONDS", 600)  # No upload may overwrite the other start's index.

    def begin_elsewhere():
        indexes.write(Folder(Path("mirror/out"), anchor=Path()), indexes.Index(writer="another"))

    with pytest.raises(RunError, match=r"is finished, but .* taken it over.* another mirror_to\.$"):
        train(mirrored, {1: begin_elsewhere}, max_steps=1)


def test_a_run_that_fails_first_sends_what_it_has(mirrored):
    with pytest.raises(ZeroDivisionError):
        train(mirrored, {8: lambda: 1 / 0})
    assert files("mirror/out") == files("out") and checkpoints("mirror/out") == [6]
    assert support.read("mirror/out", "run.json")["status"] == "failed"


def test_what_is_wrong_with_the_place_is_found_at_once(settings, s3, monkeypatch, nothing_slow):
    nothing_slow()
    Path("file").touch()
    s3.put({"theirs/out/README.md": b"mine", "theirs/out/checkpoint-6/config.json": b"{}", "theirs/out/a.txt": b""})
    for place, message in {
        "s3://no-such-bucket/runs": "Check that its bucket exists",
        f"{s3.url}/theirs": r"overwrite \S+README.md, \S+checkpoint-6/config.json, which hf-clm did not write",
        "s3://me:hunter2@bucket/runs": "a password",
        "https://me:hunter2@127.0.0.1/runs": "not https://",
        "": "mirror_to is empty",
        ".": "would overlap",
        "out/inside": "would overlap",
        "file": "Not a directory",
    }.items():
        with pytest.raises(hf_clm.UserError, match=message) as raised:
            hf_clm.train(settings, mirror_to=place)
        assert "hunter2" not in str(raised.value)
    with pytest.raises(RunError, match="unmounted does not exist"):
        hf_clm.train(settings, mirror_to="unmounted/runs")

    s3.proxy.before = lambda request: 403 if request.method == "PUT" else None
    with pytest.raises(hf_clm.UserError, match=r"mirror_to: .*no access"):
        hf_clm.train(settings, mirror_to=f"{s3.url}/runs")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIAWRONGWRONGWRONG")
    with pytest.raises(hf_clm.UserError, match=r"mirror_to: .*no access"):
        hf_clm.train(settings, mirror_to=f"{s3.url}/runs")
    assert not Path("out").exists() and len(s3.objects()) == 3


def test_another_run_in_the_mirror_is_refused(mirrored, whole, nothing_slow):
    train_until(2, mirrored)
    lose_disk()
    before = support.contents("mirror")
    other_rows = support.write_jsonl("other.jsonl", support.id_rows(50, seed=5))
    with pytest.raises(hf_clm.UserError, match="holds a different run: training data"):
        train(mirrored, train_file=other_rows)

    nothing_slow()
    for changes, message in (
        ({"seed": 1}, "holds a different run: seed was 42"),
        ({"seed": 1, **START_OVER}, "holds a different run: seed was 42"),
        ({"learning_rate": 0.5}, "pass `--resume_from_checkpoint true`"),
        ({"resume_from_checkpoint": False}, "already holds this run"),
    ):
        with pytest.raises(hf_clm.UserError, match=message):
            train(mirrored, **changes)
    assert not Path("out").exists()
    shutil.copytree(whole, "out")  # It has the same settings, and another history.
    with pytest.raises(hf_clm.UserError, match="holds a different run than"):
        train(mirrored)
    assert support.contents("mirror") == before


def test_starting_over_clears_the_mirror_of_the_runs_own_files_also_after_an_outage(mirrored):
    Path("disk").mkdir()
    mirrored |= {"mirror_to": "disk/mirror", "mirror_wait_minutes": 0.003}
    train_until(7, mirrored, mirror_wait_minutes=1)
    Path("disk/mirror/out/checkpoint-7/notes.txt").write_text("mine")
    Path("disk").rename("unmounted")
    assert train_until(1, mirrored, seed=1, **START_OVER) == [1]
    Path("unmounted").rename("disk")
    assert train_until(2, mirrored, seed=1, mirror_wait_minutes=1) == [2]
    assert files("disk/mirror/out") == files("out") | {"checkpoint-7/notes.txt": b"mine"}


def test_the_copy_that_has_got_further_wins(mirrored, whole):
    train_until(2, mirrored)
    assert train_until(5, mirrored, output_dir="second/out") == [3, 4, 5]
    assert train_until(7, mirrored) == [6, 7]  # The mirror was ahead.
    train_until(9, mirrored, mirror_to=None)
    assert train(mirrored) == [10, 11, 12]  # It was behind.
    assert support.distance("out", whole) == 0 and losses("out") == losses(whole)
    assert files("mirror/out") == files("out")


def test_damage_is_passed_over_and_then_mended(mirrored, whole, capsys):
    mirrored["save_steps"] = 2
    train_until(6, mirrored)
    lose_disk()
    altered = Path("mirror/out/checkpoint-6/model.safetensors")
    altered.write_bytes(altered.read_bytes()[:-1] + b"!")
    Path("mirror/out/checkpoint-4/optimizer.pt").unlink()
    assert train_until(7, mirrored) == [3, 4, 5, 6, 7]
    warnings = capsys.readouterr().err
    assert "checkpoint-6/model.safetensors has been altered" in warnings and "optimizer.pt is missing" in warnings
    assert files("mirror/out") == files("out")

    # The mirror also stands in for a checkpoint that is damaged here.
    Path("out/checkpoint-7/optimizer.pt").write_bytes(b"")
    assert train(mirrored) == [8, 9, 10, 11, 12]
    assert support.distance("out", whole) == 0


def test_an_empty_disk_fetches_only_what_it_needs_and_any_checkpoint_can_be_named(mirrored):
    mirrored |= {"save_steps": 2, "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    train_until(8, mirrored)
    best = support.weights("out/checkpoint-2")
    lose_disk()
    train(mirrored)
    assert checkpoints("out") == [2, 8, 10, 12] and checkpoints("mirror/out") == [2, 4, 6, 8, 10, 12]
    assert support.distance("out", best) == 0

    lose_disk()
    assert train_until(5, mirrored, resume_from_checkpoint="out/checkpoint-4") == [5]
    lose_disk()
    assert train_until(6, mirrored, resume_from_checkpoint="out/checkpoint-4") == [6]


def test_runs_in_default_folders_and_a_branch_share_one_mirror(mirrored, whole):
    del mirrored["output_dir"]
    train_until(3, mirrored)
    (trunk,) = Path("runs").iterdir()
    branch = {**mirrored, "branch_from": f"{trunk}/checkpoint-3", "max_steps": 6, "weight_decay": 0.1}
    train(branch, output_dir="whole branch", mirror_to=None)
    train_until(4, branch)
    lose_disk("runs")

    assert train(branch) == [5, 6]  # Its trunk is not here.
    (fetched,) = Path("runs").iterdir()
    assert support.distance(fetched, "whole branch") == 0
    assert train(mirrored) == [*range(4, 13)]
    assert support.distance(trunk, whole) == 0
    assert {path.name for path in Path("mirror").iterdir()} == {trunk.name, fetched.name}


def test_check_names_the_mirror_and_changes_nothing(mirrored, capsys):
    train_until(2, mirrored)
    lose_disk()
    before = support.contents("mirror")
    capsys.readouterr()
    Path("settings.json").write_text(json.dumps(mirrored))
    assert main(["check", "settings.json"]) == 0
    printed = capsys.readouterr().out
    assert "mirror/out/checkpoint-2 will be fetched" in printed and "resuming after step 2" in printed
    assert any(line.split() == ["Mirror", "mirror/out"] for line in printed.splitlines())
    assert not Path("out").exists() and support.contents("mirror") == before


def test_a_trainer_alone_refuses_it():
    args = hf_clm.ClmTrainingArguments(output_dir="out", mirror_to="mirror", use_cpu=True)
    rows = [{"input_ids": row} for row in support.id_rows(8)]
    with pytest.raises(hf_clm.UserError, match="mirror_to needs the records of a whole run"):
        hf_clm.ClmTrainer(support.tiny_model("llama"), args, train_dataset=rows).train()
