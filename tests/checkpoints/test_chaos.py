"""A few of the cases of `make chaos`."""

from pathlib import Path

import pytest

from benchmarks import chaos


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["one process", "ZeRO-3"])
def test_killed_runs_end_bit_identical(setup):
    outcome = chaos.run_setup(Path.cwd(), setup, kills=2, seed=1)
    assert len(outcome.kills) == 2 and outcome.problems == []
