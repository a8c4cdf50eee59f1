"""A sweep whose machine loses its disk."""

import shutil
from pathlib import Path

import pytest

from hf_clm.system import sweep_record
from tests import support
from tests.sweep.sweeps import states, sweep
from tests.sweep.test_sweep import before_each_trial

pytestmark = pytest.mark.slow
RATES = {"learning_rate": [1e-2, 1e-5]}


@pytest.fixture
def settings(settings):
    return {**support.without(settings, "num_train_epochs"), "max_steps": 2, "output_dir": "out"}


def test_an_empty_disk_ranks_the_mirrored_trials_and_trains_only_the_others(settings, capsys):
    sweep(settings, {"learning_rate": [1e-2]})
    settings["mirror_to"] = "mirror"
    sweep(settings, RATES)
    assert support.distance("mirror/out/trial-1", "out/trial-1") == 0  # It had ended before mirror_to was set.
    best = support.weights("out/trial-1")
    shutil.rmtree("out")

    capsys.readouterr()
    sweep(settings, {"learning_rate": [1e-6, 1e-5, 1e-2]})
    printed = capsys.readouterr().out
    assert printed.count(" starts on ") == 1 and "trial-3 starts" in printed and "mirror/out" in printed
    assert support.read("out", "best.json")["learning_rate"] == 1e-2 and support.distance("out/trial-1", best) == 0
    assert not Path("out/trial-2/model.safetensors").exists()
    assert states("mirror/out") == ["finished"] * 3

    record = Path("mirror/out", sweep_record.FILE)
    record.write_text(record.read_text().replace("1e-06", "0.5"))
    sweep(settings, RATES, status=2)
    assert "holds a different sweep: its trial-3 has other values" in capsys.readouterr().err
    record.write_text(record.read_text().replace("trial-3", "../trial-3"))
    sweep(settings, RATES, status=2, output_dir="other/out")
    assert "is no trial's name" in capsys.readouterr().err and not Path("other").exists()


def test_trials_go_on_in_an_outage_and_the_same_command_sends_them(settings, monkeypatch, capsys):
    settings |= {"mirror_to": "disk/mirror", "mirror_wait_minutes": 0.001}
    sweep(settings, RATES, status=1)
    assert "the mirror may have one" in capsys.readouterr().err

    Path("disk").mkdir()
    before_each_trial(monkeypatch, lambda settings: shutil.rmtree("disk", ignore_errors=True))
    sweep(settings, RATES, status=1)
    assert states() == ["finished"] * 2
    assert "It has not been checked for trial-2. Run the same command" in capsys.readouterr().err

    Path("disk").mkdir()
    sweep(settings, RATES, mirror_wait_minutes=1)
    assert support.distance("disk/mirror/out/trial-2", "out/trial-2") == 0
