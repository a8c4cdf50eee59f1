"""The arguments' fields read as the values that a release settled them to, and the training rows as it gave them."""

import pytest

from tests.release import observe
from tests.release.compare import case_name, facts

RELEASED = facts("arguments")


@pytest.fixture(autouse=True)
def _no_wandb_project(monkeypatch):
    monkeypatch.delenv("WANDB_PROJECT", raising=False)


def assert_fields(found, case):
    released = {**RELEASED["base"], **case["changes"]}
    assert {name: found[name] for name in released} == released


@pytest.mark.parametrize("case", RELEASED["ours"], ids=case_name)
def test_our_arguments(case):
    assert_fields(observe.settled_arguments(case["given"]), case)


@pytest.mark.parametrize("case", RELEASED["plain"], ids=case_name)
def test_plain_training_arguments_on_our_trainer(case):
    assert_fields(observe.arguments_of_a_trainer(case["given"]), case)


@pytest.mark.parametrize("case", facts("rows")["cases"], ids=case_name)
def test_rows_of_the_training_set(case):
    observe.copy_inputs()
    assert observe.training_rows(case["given"]) == case["rows"]
