"""A branch from a release's checkpoint, with that run's settings, ends as the release's uninterrupted run did."""

import shutil

import pytest

import hf_clm
from tests import support
from tests.release import observe
from tests.release.test_stopped_runs import RUNS


# A trunk's omitted steps all lie before its checkpoint, so these runs too go on alike.
@pytest.mark.slow_after_first
@pytest.mark.parametrize(("release", "name", "run"), RUNS)
def test_it_goes_on_with_the_releases_samples_and_tokens(release, name, run):
    observe.copy_inputs()
    shutil.copytree(release / "cache", "cache")
    shutil.copytree(release / run["folder"], "trunk")
    before = support.contents("trunk")

    hf_clm.train(run["settings"], branch_from="trunk/checkpoint-3", output_dir="branch")

    assert support.distance(release / "expected" / name, "branch") < 1e-5
    assert support.contents("trunk") == before
