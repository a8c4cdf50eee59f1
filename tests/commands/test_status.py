"""hf-clm status."""

import errno
import fcntl
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from transformers import TrainerCallback

import hf_clm
from hf_clm.checkpoints.lock import locked
from hf_clm.cli import main
from tests import support
from tests.report.folders import logs_of, write_run


@pytest.fixture
def status(capsys):
    """What the command prints."""

    def printed(*arguments):
        capsys.readouterr()
        assert main(["status", *map(str, arguments)]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return printed


class AfterStep(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action(control)


@pytest.mark.slow
def test_one_run_through_all_its_states(settings, status):
    def state(folder="out"):
        before = support.contents(folder)
        (run,) = status(folder, "--json")["runs"]
        assert support.contents(folder) == before
        return run["state"], run["step"], run["cause"]

    def look_then_fail(control):
        assert state() == ("running", 2, None)
        assert status("out", "--json")["runs"][0]["seconds_left"] > 0
        with open("out/_lock") as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        shutil.copytree("out", "as-a-kill-leaves-it")
        raise RuntimeError("planted")

    settings |= {"max_steps": 8, "logging_steps": 2, "export_epochs": False}
    with pytest.raises(RuntimeError, match="planted"):
        hf_clm.train(settings, callbacks=[AfterStep(3, look_then_fail)])
    assert state() == ("failed", 2, "planted") and "failed: planted" in status("out")
    assert state("as-a-kill-leaves-it") == ("killed", 2, None)
    with pytest.raises(SystemExit):
        hf_clm.train(settings, callbacks=[AfterStep(4, lambda control: signal.raise_signal(signal.SIGTERM))])
    assert state() == ("paused", 5, "SIGTERM")
    hf_clm.train(settings)
    assert state() == ("finished", 8, None)
    (run,) = status("out", "--json")["runs"]
    assert run["score"] == min(support.logged("out", "eval/loss")) and run["seconds_left"] is None


def test_a_run_that_early_stopping_ends(settings, status):
    given = {"early_stopping_patience": 1, "early_stopping_threshold": 100, "eval_steps": 1}
    hf_clm.train(settings, **given)
    (run,) = status("out", "--json")["runs"]
    assert (run["state"], run["step"], run["steps"]) == ("stopped early", 2, 12)


def test_the_runs_that_earlier_releases_stopped(status):
    runs = status(support.ROOT / "tests/release", "--json")["runs"]
    assert len(runs) == len(list(support.ROOT.glob("tests/release/**/run.json"))) > 10
    for run in runs:
        newest = max(int(path.name.partition("-")[2]) for path in Path(run["folder"]).glob("checkpoint-*"))
        assert (run["state"], run["step"]) == ("paused", newest)


def test_an_earlier_releases_run_is_killed_if_it_logged_past_its_checkpoint(status):
    shutil.copytree(support.ROOT / "tests/release/format-1/out", "out")
    with open("out/metrics.jsonl", "a") as file:
        file.write('{"optimizer_step": 5, "train/loss": 4.0}\n{"optimizer_st')
    assert "1 run: 1 killed." in status("out") and not Path("out/_lock").exists()
    with locked(Path("out")):
        assert "1 run: 1 running." in status("out")


def test_without_locks_it_does_not_guess(status, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    (write_run("out", status="running") / "_lock").touch()
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert "1 run: 1 not finished." in status("out")


def test_the_table(status, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    speed = {"optimizer_step": 400, "train/tokens": 400_000, "train/tokens_per_second": 1000.0}
    for name, state, rate, loss, steps in (("low", "finished", 1e-4, 2.5, 400), ("high", "paused", 0.01, 2.25, 1000)):
        logs = [speed, {"optimizer_step": 400, "eval/loss": loss}]
        given = {
            "learning_rate": rate,
            **({"lr_scheduler_type": "constant", "save_total_limit": 1} if name == "high" else {}),
        }
        write_run(f"runs/{name}", logs, given=given, status=state, identity={"steps": steps})
    assert status("runs").splitlines() == [
        "#  run   state          step  tokens/s    left   score  learning_rate",
        "1  high  paused    400/1,000     1,000  10 min  2.2500  0.01",
        "     lr_scheduler_type=constant",
        "2  low   finished        400     1,000       –  2.5000  0.0001",
        "",
        "2 runs: 1 paused, 1 finished.",
        "Ranked by each run's lowest eval/loss. An unfinished run has its score so far.",
        "--json has the other settings that differ: save_total_limit.",
    ]


@pytest.mark.parametrize("columns", [80, 100, 120])
def test_any_text_fits_the_terminal_whole_and_cannot_steer_it(columns, status, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    names = ["long-" * 40, "模型" * 30, "red\x1b[31m\nline", os.fsdecode(b"bytes\xff")]
    speed = {"optimizer_step": 10**6, "train/tokens": 10**12, "train/tokens_per_second": 999_999.0, "eval/loss": 1e3}
    for number, name in enumerate(names):
        identity = {"steps": 10**7, "block_size": number}
        write_run(f"runs/{name}", [speed], given={"key": name}, status="paused", identity=identity, cause=name * 2)
    output = status("runs")
    for line in output.splitlines():
        assert sum(2 if unicodedata.east_asian_width(character) == "W" else 1 for character in line) <= columns
    unbroken = "".join(output.split())
    assert "\x1b" not in output and "red\\x1b[31m\\nline" in unbroken
    assert f"key={names[0]}" in unbroken and f"key={names[1]}" in unbroken
    assert sorted(run["name"] for run in status("runs", "--json")["runs"]) == sorted(names)


def test_a_terminal_that_has_only_ascii(monkeypatch):
    write_run("runs/naïve")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["status", "runs"]) == 0 and b"na?ve" in sys.stdout.buffer.getvalue()


def test_the_json_has_a_version_and_these_keys(status):
    write_run("runs/a", logs_of([2.0, 3.0]), given={"seed": 1})
    write_run("runs/b", given={"seed": 2})
    printed = status("--json", "runs")
    assert printed.pop("runs")[0] == {
        **{"name": "a", "folder": "runs/a", "rank": 1, "state": "finished", "cause": None, "step": 2, "steps": 2},
        **{"tokens": None, "tokens_per_second": None, "seconds_left": None, "branch": None, "settings": {"seed": 1}},
        **{"score": 2.0, "score_step": 1, "score_group": 1},
    }
    about_all = {"metric": "eval/loss", "greater_is_better": False, "swept_keys": [], "not_comparable_in": []}
    assert printed == {"format_version": 1, **about_all}


@pytest.mark.parametrize("command", ["status", "report"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: FOLDER"),
        (["nowhere"], "nowhere: No such file"),
        (["runs/a/run.json"], "no run of hf-clm is in runs/a/run.json"),
        (["empty"], "no run of hf-clm is in empty"),
        (["runs", "--metric", "zzz"], "They have: eval/loss."),
        (["runs", "--jsn"], "--jsn"),
        (["damaged"], "not a whole record of a sweep"),
    ],
)
def test_bad_input_gets_one_error_and_changes_nothing(command, arguments, message, capsys):
    write_run("runs/a", logs_of([1.0]))
    Path("empty").mkdir()
    support.write_jsonl("damaged/_hf-clm-sweep.json", [{}])
    before = support.contents(".")
    assert main([command, *arguments]) == 2
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("\n") == 1 and message in printed.err
    assert support.contents(".") == before


def test_what_else_a_pattern_matches_is_named_and_passed_over(capsys):
    write_run("runs/a")
    Path("runs/notes.txt").touch()
    assert main(["status", "runs/a", "runs/notes.txt", "--json"]) == 0
    printed = capsys.readouterr()
    assert len(json.loads(printed.out)["runs"]) == 1 and printed.err == "warning: no run is in runs/notes.txt.\n"


def test_neither_status_nor_a_folders_report_imports_torch():
    write_run("runs/a", logs_of([1.0]), status="running")
    source = (
        "import sys; from hf_clm.cli import main\n"
        "assert main(['status', 'runs']) == 0 and 'numpy' not in sys.modules\n"
        "assert main(['report', 'runs']) == 0 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", source], check=True, env={**os.environ, "PYTHONPATH": str(support.ROOT)})
