"""A new run stores what a release's did, and under the same names."""

import pytest

from tests.release import observe
from tests.release.compare import assert_keeps, case_name, facts

FOLDERS = facts("folders")


@pytest.fixture(autouse=True)
def _inputs(_in_own_folder):
    observe.copy_inputs()


@pytest.mark.parametrize("case", FOLDERS["cases"], ids=case_name)
def test_the_identity_and_the_default_run_folder(case):
    """The name is a hash of the identity, so a key that is added later may enter it only when the user sets it."""
    folder, identity = observe.default_folder({**FOLDERS["settings"], **case["given"]})
    assert identity == {**FOLDERS["identity"], **case["changes"]}
    assert folder == case["folder"]


@pytest.mark.parametrize("case", facts("stores")["cases"], ids=case_name)
def test_the_token_store(case):
    assert observe.token_store(case["given"]) == case["found"]


def test_files_keys_and_metric_names():
    released = facts("records")
    assert_keeps(observe.records(released.pop("given")), released)
