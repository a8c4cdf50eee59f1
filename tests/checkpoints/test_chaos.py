"""A few of the cases of `make chaos`."""

from pathlib import Path

import pytest

from benchmarks import chaos


@pytest.mark.slow
@pytest.mark.parametrize(("setup", "kills"), [("one process", 2), ("ZeRO-3", 1), ("branch", 2)])
def test_killed_runs_end_bit_identical(setup, kills):
    outcome = chaos.run_setup(Path.cwd(), setup, kills, seed=1)
    assert len(outcome.kills) == kills
    assert outcome.problems == []
