"""The order of samples is a release's, for up to 10 million of them. test_stopped_runs.py covers omitted steps."""

import pytest

from tests.release import observe
from tests.release.compare import case_name, facts

RELEASED = facts("orders")


@pytest.mark.parametrize("pin", RELEASED["rows"], ids=lambda pin: f"{pin['case']['size']} {case_name(pin)}")
def test_rows_given_to_the_trainer(pin):
    assert observe.order_of_rows(**pin["case"]) == pin["order"]


@pytest.mark.parametrize("pin", RELEASED["runs"], ids=case_name)
def test_files_mixtures_and_streams(pin):
    observe.copy_inputs()
    assert observe.order_of_a_run(**pin["case"]) == pin["order"]
