"""Checks of the settings that say how rows are read."""

from collections.abc import Iterator, Set

from hf_clm.system.types import JsonObject


def problems(given: JsonObject, covered: Set[str]) -> Iterator[str]:
    if given.get("columns") and given.get("text_column"):
        yield "columns and text_column both name the columns to read. Keep one of them."
