"""Comparing what the present code gives with what a release gave."""

import json

import pytest

from tests.release import observe


def facts(name):
    return observe.read_json(observe.HERE / "facts-of-5deee84" / f"{name}.json")


def case_name(case):
    return json.dumps(case.get("case", case)["given"], separators=(",", "="))[:100].replace('"', "")


def assert_keeps(found, released, place="the top"):
    """Every released key is there with its value. A later release may add keys, and may round differently."""
    if isinstance(released, dict):
        assert isinstance(found, dict), place
        for key, value in released.items():
            assert key in found, f"{key} is missing from {place}"
            assert_keeps(found[key], value, f"{place} > {key}")
    elif isinstance(released, list):
        assert isinstance(found, list) and len(found) == len(released), f"{place}: {found} was {released}"
        for index, value in enumerate(released):
            assert_keeps(found[index], value, f"{place} > {index}")
    elif isinstance(released, float):
        assert found == pytest.approx(released, rel=1e-4), place
    else:
        assert found == released, place
