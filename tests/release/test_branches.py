"""A branch from a release's checkpoint, with that run's settings, ends as the release's uninterrupted run did."""

import shutil

import pytest

import hf_clm
from tests import support
from tests.release import observe
from tests.release.test_stopped_runs import RUNS

# The others' rollbacks have omitted step 4, and a branch takes over nothing that comes after its checkpoint.
PLAIN_RUNS = [run for run in RUNS if run.values[1] != "rolled-back"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("release", "name", "run"), PLAIN_RUNS)
def test_it_goes_on_with_the_releases_samples_and_tokens(release, name, run):
    observe.copy_inputs()
    shutil.copytree(release / "cache", "cache")
    shutil.copytree(release / run["folder"], "trunk")
    before = support.contents("trunk")

    hf_clm.train(run["settings"], branch_from="trunk/checkpoint-3", output_dir="branch")

    assert support.distance(release / "expected" / name, "branch") < 1e-5
    assert support.contents("trunk") == before
