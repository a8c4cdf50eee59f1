"""A sweep or a trial that is stopped or killed, and the same command after it."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest

import hf_clm
from benchmarks.forked import Ranks
from tests import support
from tests.sweep.sweeps import states, sweep, trials, write

pytestmark = pytest.mark.slow
SEEDS = {"seed": [1, 2, 3]}
# A sweep in which each rank of one trial tells its id, and waits within step 3 for a signal.
HELD_IN_A_TRIAL = """
import pathlib, time
from hf_clm.callbacks.stop_signal import StopSignalCallback
from hf_clm.cli import main

def wait_for_a_signal(self, args, state, control, **kwargs):
    if args.output_dir.endswith(sys.argv[2]) and state.global_step == 2:
        pathlib.Path(f"held-{os.getpid()}").touch()
        while not self._received or os.path.exists("deaf"):
            time.sleep(0.01)

StopSignalCallback.on_step_begin = wait_for_a_signal
sys.exit(main(["sweep", sys.argv[1]]))
"""


@pytest.fixture
def settings(settings):
    return {**support.without(settings, "num_train_epochs"), "max_steps": 5, "output_dir": "out"}


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, Path("output.txt").read_text()
        time.sleep(0.02)


class HeldSweep:
    def __init__(self, settings, swept=SEEDS, processes=1, held="trial-2", **more):
        arguments = [*support.script(HELD_IN_A_TRIAL), write(settings, swept, sweep_processes=processes, **more), held]
        self.ranks = Ranks(arguments, folder=Path(), log=Path("output.txt"))
        self.pid = self.ranks.members[0].pid
        wait_until(lambda: len(list(Path().glob("held-*"))) == processes)
        self.trial_pids = [int(path.name.removeprefix("held-")) for path in Path().glob("held-*")]
        self.descendants = psutil.Process(self.pid).children(recursive=True)

    def wait(self):
        return self.ranks.wait(300)

    def has_left_orphans(self):
        return any(map(is_alive, self.descendants))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_the_same_command_completes(settings):
    first_trial = support.contents("out/trial-1")
    sweep(settings, SEEDS)
    assert [(trial.values["seed"], trial.state) for trial in trials()] == [(seed, "finished") for seed in (1, 2, 3)]
    assert support.contents("out/trial-1") == first_trial
    assert [line["optimizer_step"] for line in support.lines("out/trial-2") if "train/loss" in line] == [1, 2, 3, 4, 5]
    hf_clm.train(settings, seed=2, output_dir="alone")
    assert support.distance("alone", "out/trial-2") == 0


def test_a_stopped_sweep_has_its_trial_save(settings):
    held = HeldSweep(settings)
    os.kill(held.pid, signal.SIGTERM)
    assert held.wait() == 143 and not held.has_left_orphans()
    assert "with 2 trials left. Run the same command" in Path("output.txt").read_text()
    assert states() == ["finished", "started", "waiting"] and Path("out/trial-2/checkpoint-3").is_dir()
    assert_the_same_command_completes(settings)


def test_a_second_ctrl_c_does_not_wait(settings):
    Path("deaf").touch()
    held = HeldSweep(settings, held="trial-1")
    os.kill(held.pid, signal.SIGINT)
    wait_until(lambda: "Stopping" in Path("output.txt").read_text())
    os.kill(held.pid, signal.SIGINT)
    assert held.wait() == 130 and not held.has_left_orphans()


def test_the_trial_of_a_killed_sweep_saves_and_ends_and_the_next_sweep_waits_for_it(settings):
    held = HeldSweep(settings)
    os.kill(held.pid, signal.SIGKILL)
    assert held.wait() == -signal.SIGKILL
    assert_the_same_command_completes(settings)
    assert not held.has_left_orphans()
    assert "Stopped by SIGTERM after step 3" in Path("out/trial-2.log").read_text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_others_go_on_when_a_trial_is_stopped(number, settings):
    held = HeldSweep(settings)
    os.kill(held.trial_pids[0], number)
    assert held.wait() == 1 and not held.has_left_orphans()
    assert f"trial-2 was stopped by {number.name}" in Path("output.txt").read_text()
    assert states() == ["finished", "started", "finished"] and Path("out/best.json").exists()
    if number == signal.SIGKILL:
        assert_the_same_command_completes(settings)


def test_a_killed_rank_takes_its_trials_other_ranks_with_it(settings):
    held = HeldSweep(settings, {"seed": [1]}, processes=2, held="trial-1")
    os.kill(held.trial_pids[0], signal.SIGKILL)
    assert held.wait() == 1 and not held.has_left_orphans()
    assert states() == ["started"]


def test_a_second_sweep_is_kept_out_and_a_killed_search_chooses_what_an_unbroken_one_does(
    settings, monkeypatch, capsys
):
    swept = {"learning_rate": {"min": 1e-4, "max": 1e-2}}
    held = HeldSweep(settings, swept, held="trial-1", sweep_trials=2)
    monkeypatch.setattr("hf_clm.checkpoints.lock._TIMEOUT_SECONDS", 0.5)
    sweep(settings, swept, sweep_trials=2, status=2)
    assert "out is in use" in capsys.readouterr().err

    for pid in (held.pid, *held.trial_pids):
        os.kill(pid, signal.SIGKILL)
    held.wait()
    sweep(settings, swept, sweep_trials=2)
    sweep(settings, swept, sweep_trials=2, output_dir="unbroken", max_steps=1)
    assert trials() == trials("unbroken") and states() == ["finished"] * 2


def test_max_minutes_limit_the_whole_sweep(settings, capsys):
    sweep(settings, SEEDS, max_minutes=1e-6)
    assert "Stopped by max_minutes, with 3 trials left" in capsys.readouterr().out
    assert states() == ["waiting"] * 3
