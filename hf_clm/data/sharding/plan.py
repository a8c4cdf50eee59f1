"""The plan of a corpus: its sources, their files, and the units that they are cut into.

The first worker stores it in the corpus's folder. Every other one follows it, or is refused if it was given other
settings or files. Paths may differ between workers, so the corpus names its files as the plan does.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import datasets

from hf_clm.data.prepared import progress
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.layout import PLAN
from hf_clm.data.prepared.manifest import Facts, Role
from hf_clm.data.reading.inputs import DatasetInput, FileInput, Input
from hf_clm.data.reading.row_names import RowNames
from hf_clm.data.reading.sources import Source
from hf_clm.data.sharding.cutting import Unit
from hf_clm.system import disk

_SAMPLED_ROWS = 64


class PlannedInput(NamedTuple):
    key: str  # A file's path below the folder that all its source's files share, or a digest of a data set.
    size: int  # in bytes, or a data set's rows
    version: str | None  # of a file at a URL, whose listing tells it
    names: RowNames


@dataclass
class PlannedSource:
    role: Role
    name: str
    label: str
    weight: float | None
    left_out: dict[str, str]
    notes: list[str]
    facts: Facts
    inputs: list[PlannedInput]

    @classmethod
    def of(cls, source: Source, role: Role, facts: Facts) -> Self:
        return cls(
            role=role,
            name=source.name,
            label=source.label,
            weight=source.weight,
            left_out=source.left_out,
            notes=source.notes,
            facts=facts,
            inputs=_planned_inputs(source.inputs),
        )


class Share(NamedTuple):
    """Which of an input's units one is."""

    number: int
    of: int


@dataclass
class Plan:
    sources: list[PlannedSource]
    units: list[Unit]
    trained_tokenizer: str | None = None  # As JSON. Training it again need not give the same.

    @cached_property
    def digest(self) -> str:
        """Of all that decides what a unit holds."""
        sources = [[source.facts, [[item.key, item.size] for item in source.inputs]] for source in self.sources]
        return disk.digest_of([sources, self.units])

    def share_of(self, unit_number: int) -> Share:
        unit = self.units[unit_number]
        numbers = self._units_by_first_input[unit.source, unit.first_input]
        return Share(unit_number - numbers[0], of=len(numbers))

    @cached_property
    def _units_by_first_input(self) -> dict[tuple[int, int], list[int]]:
        numbers = defaultdict(list)
        for number, unit in enumerate(self.units):
            numbers[unit.source, unit.first_input].append(number)
        return numbers

    def publish(self, folder: CorpusFolder) -> bool:
        """False if another worker's plan is there already."""
        sources = [
            {
                **vars(source),
                "inputs": [[item.key, item.size, item.version, vars(item.names)] for item in source.inputs],
            }
            for source in self.sources
        ]
        content = progress.plan_as_bytes(
            {
                "units": [unit._asdict() for unit in self.units],
                "sources": sources,
                "trained_tokenizer": self.trained_tokenizer,
            }
        )
        return folder.create_bytes(PLAN, content)

    @classmethod
    def read(cls, folder: CorpusFolder) -> Self:
        stored = progress.read_plan(folder)
        sources = []
        for source in stored["sources"]:
            inputs = [
                PlannedInput(key, size, version, RowNames(**names)) for key, size, version, names in source["inputs"]
            ]
            sources.append(PlannedSource(**{**source, "inputs": inputs}))
        return cls(sources, [Unit(**unit) for unit in stored["units"]], stored["trained_tokenizer"])


def _planned_inputs(inputs: Sequence[Input]) -> list[PlannedInput]:
    shared_folders = _shared_folders([item.path.parts for item in inputs if isinstance(item, FileInput)])
    planned = []
    for item in inputs:
        names = dataclasses.replace(item.names)  # The copy lacks what `RowNames` has cached.
        if isinstance(item, FileInput):
            version = None if isinstance(item.path, Path) else item.sampled_digest()
            planned.append(PlannedInput("/".join(item.path.parts[shared_folders:]), item.size, version, names))
        else:
            assert isinstance(item, DatasetInput) and isinstance(item.dataset, datasets.Dataset)
            planned.append(PlannedInput(_digest_of_sample(item.dataset), len(item.dataset), version=None, names=names))
    return planned


def _shared_folders(paths: Sequence[tuple[str, ...]]) -> int:
    """How many folders all the paths begin with."""
    shared = 0
    for names in zip(*(parts[:-1] for parts in paths), strict=False):
        if len(set(names)) > 1:
            break
        shared += 1
    return shared


def _digest_of_sample(dataset: datasets.Dataset) -> str:
    """The library's own fingerprint depends on where the files lie."""
    rows = range(0, len(dataset), max(1, len(dataset) // _SAMPLED_ROWS))
    return disk.digest_of(dataset.with_format("arrow")[list(rows)].to_pylist())
