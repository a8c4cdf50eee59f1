"""What a worker notes in a unit beside its documents, for the worker that finishes the corpus."""

import dataclasses
import re
from dataclasses import dataclass, field

from hf_clm.data.prepared.damage import DamagedCorpus
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.layout import unit_name
from hf_clm.data.prepared.units import unit_notes
from hf_clm.data.store.tally import Tally
from hf_clm.errors import UserError
from hf_clm.system.types import JsonObject

_LINE_NUMBER = re.compile(r"^line (\d+)")


@dataclass
class StretchNotes:
    """Of the rows that one input gave to a unit."""

    input: int
    content: str | None  # a digest of the input, from contents.py
    entries: int = 0
    # Where it was read by seeking, its line numbers count from its own start, and this is how many lines it has.
    lines: int = 0
    covers: list[int] | None = None  # its first byte or row, and that after its last; None if it is empty
    tally: Tally = field(default_factory=Tally)

    def to_json(self) -> JsonObject:
        return {**vars(self), "tally": self.tally.to_json()}

    @classmethod
    def from_json(cls, stored: JsonObject) -> "StretchNotes":
        return cls(**{**stored, "tally": Tally.from_json(stored["tally"])})


@dataclass
class UnitNotes:
    plan: str  # the plan's digest
    stretches: list[StretchNotes]

    def to_json(self) -> JsonObject:
        return {"plan": self.plan, "stretches": [stretch.to_json() for stretch in self.stretches]}

    @classmethod
    def from_json(cls, stored: JsonObject) -> "UnitNotes":
        return cls(stored["plan"], [StretchNotes.from_json(stretch) for stretch in stored["stretches"]])


def read_notes(folder: CorpusFolder, number: int, plan_digest: str) -> UnitNotes | None:
    """None if the unit is damaged."""
    try:
        notes = UnitNotes.from_json(unit_notes(folder, number))
    except DamagedCorpus:
        return None
    if notes.plan != plan_digest:
        raise UserError(
            f"{folder.label_of(unit_name(number))} was made with other settings or files than this command has. "
            "Give every worker the same, or choose another folder."
        )
    return notes


def with_lines_shifted(tally: Tally, lines: int) -> Tally:
    def shifted(place: str) -> str:
        return _LINE_NUMBER.sub(lambda match: f"line {int(match[1]) + lines}", place)

    return dataclasses.replace(
        tally, first_bad=[shifted(problem) for problem in tally.first_bad], largest_id_at=shifted(tally.largest_id_at)
    )
