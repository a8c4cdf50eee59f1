"""Runs of over 10 million samples keep the order of the release that began them. New ones compute theirs."""

import shutil

import pytest

import hf_clm
from tests import support
from tests.release import observe

RELEASE = observe.HERE / "large-runs-of-fe5df5d"
FACTS = observe.read_json(RELEASE / "facts.json")
TRUNK, BRANCH = FACTS["trunk"], FACTS["branch"]
LAST_STEP = TRUNK["settings"]["max_steps"]


@pytest.mark.slow
def test_they_and_their_branches_go_on_and_a_new_run_says_that_it_has_another_order(capsys):
    observe.copy_inputs()
    observe.write_large_inputs()
    shutil.copytree(RELEASE / "runs", "runs")

    hf_clm.train(BRANCH["settings"], output_dir="new-branch")
    assert support.distance(RELEASE / "expected" / "branch", "new-branch") < 1e-5
    for name in ("branch", "trunk"):
        run = FACTS[name]
        assert observe.inspected_samples(run["folder"], LAST_STEP) == run["last_step"]
        capsys.readouterr()
        assert hf_clm.train(run["settings"]).args.output_dir == run["folder"]
        output = capsys.readouterr().out
        assert "resuming after step" in output and "keeps the order of samples" in output
        assert support.distance(RELEASE / "expected" / name, run["folder"]) < 1e-5
        assert "sample order" not in support.read(run["folder"], "run.json")["identity"]

    # It has the same default folder, since the user has set nothing else.
    new = hf_clm.train(TRUNK["settings"], resume_from_checkpoint=False, overwrite_output_dir=True)
    assert new.args.output_dir == TRUNK["folder"]
    assert support.read(TRUNK["folder"], "run.json")["identity"]["sample order"] == "computed"
    assert observe.inspected_samples(TRUNK["folder"], LAST_STEP) != TRUNK["last_step"]
