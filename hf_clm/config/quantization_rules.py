"""Checks of the settings that quantize the base model."""

from collections.abc import Iterator, Set

from hf_clm.errors import missing_package
from hf_clm.system.types import JsonObject


def problems(given: JsonObject, covered: Set[str]) -> Iterator[str]:
    for key in ("load_in_4bit", "load_in_8bit"):
        if given.get(key):
            yield from missing_package("bitsandbytes", key)
