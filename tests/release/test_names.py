"""The names that a release offered to Python and to the command line."""

import importlib
import operator

import pytest

import hf_clm
from tests.release import observe
from tests.release.compare import facts

RELEASED = facts("names")


@pytest.mark.parametrize(("name", "module"), RELEASED["modules"].items())
def test_a_public_name_can_be_imported_from_its_module(name, module):
    assert name in hf_clm.__all__
    assert getattr(importlib.import_module(module), name) is getattr(hf_clm, name)


@pytest.mark.parametrize("name", RELEASED["parameters"])
def test_a_released_call_keeps_its_meaning(name):
    released, found = RELEASED["parameters"][name], observe.parameters(operator.attrgetter(name)(hf_clm))
    assert found["positional"][: len(released["positional"])] == released["positional"]
    assert set(released["keyword"]) <= {*found["positional"], *found["keyword"]}
    assert released["defaults"].items() <= found["defaults"].items()


@pytest.mark.parametrize(("name", "fields"), RELEASED["fields"].items(), ids=RELEASED["fields"])
def test_fields_keep_their_places(name, fields):
    assert observe.own_fields(getattr(hf_clm, name))[: len(fields)] == fields


@pytest.mark.parametrize(("name", "defaults"), RELEASED["defaults"].items(), ids=RELEASED["defaults"])
def test_fields_keep_their_defaults(name, defaults):
    assert defaults.items() <= observe.field_values(getattr(hf_clm, name)()).items()


@pytest.mark.parametrize(("command", "flags"), RELEASED["flags"].items(), ids=RELEASED["flags"])
def test_a_command_keeps_its_own_flags(command, flags):
    assert set(flags) <= set(observe.own_flags(command))


def test_every_released_key_is_known():
    """The key at the end shows that an unknown one would be named."""
    with pytest.raises(hf_clm.UserError) as refusal:
        hf_clm.train(dict.fromkeys([*RELEASED["keys"], "never_released"]))
    (unknown,) = (line for line in str(refusal.value).splitlines() if "unknown key" in line)
    assert "never_released" in unknown
