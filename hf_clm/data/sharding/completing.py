"""Joining the workers' notes into the account of each source, and finishing the corpus with it."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from hf_clm.data.prepared.finishing import SourceToFinish, Stretch
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.layout import unit_name
from hf_clm.data.prepared.units import unit_notes
from hf_clm.data.reading.inputs import Input
from hf_clm.data.sharding import contents
from hf_clm.data.sharding.notes import StretchNotes, UnitNotes, with_lines_shifted
from hf_clm.data.sharding.plan import Plan
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.tally import Tally
from hf_clm.errors import UserError

_NOTES_READ_AT_ONCE = 16


@dataclass
class _Reached:
    """How far the stretches so far have got in one input."""

    lines: int = 0
    position: int = 0


def sources_to_finish(
    plan: Plan, inputs: Sequence[Sequence[Input]], encoders: Sequence[Encoder], folder: CorpusFolder
) -> list[SourceToFinish]:
    """Every unit must be whole. `inputs` and `encoders` have an entry for each source."""
    units: list[list[tuple[int, list[Stretch]]]] = [[] for _ in plan.sources]
    tallies = [Tally() for _ in plan.sources]
    reached: dict[tuple[int, int], _Reached] = defaultdict(_Reached)
    for number, notes in enumerate(_notes_of_all_units(plan, folder)):
        source = plan.units[number].source
        stretches = []
        for stretch in notes.stretches:
            item = inputs[source][stretch.input]
            so_far = reached[source, stretch.input]
            _check_meets(so_far, stretch, item, folder)
            if contents.is_remote(item):
                contents.check_stretch(item, plan.share_of(number), stretch, folder)
            tally = with_lines_shifted(stretch.tally, so_far.lines)
            encoders[source].check(tally, item.label)  # Other workers may have been allowed to skip bad rows.
            tallies[source].add(tally, plan.sources[source].inputs[stretch.input].names.label)
            stretches.append(Stretch(stretch.input, stretch.entries, tokens=tally.tokens, number_offset=so_far.lines))
            so_far.lines += stretch.lines
            so_far.position = stretch.covers[1] if stretch.covers else so_far.position
        units[source].append((number, stretches))

    return [
        SourceToFinish(
            role=source.role,
            name=source.name,
            label=source.label,
            weight=source.weight,
            left_out=source.left_out,
            notes=source.notes,
            facts=source.facts,
            tally=tally,
            inputs=[item.names for item in source.inputs],
            units=units_of_source,
        )
        for source, tally, units_of_source in zip(plan.sources, tallies, units, strict=True)
    ]


def _notes_of_all_units(plan: Plan, folder: CorpusFolder) -> list[UnitNotes]:
    def read(number: int) -> UnitNotes:
        notes = UnitNotes.from_json(unit_notes(folder, number))
        if notes.plan != plan.digest:
            raise UserError(
                f"{folder.label_of(unit_name(number))} was made with other settings or files than the rest. "
                "Delete it, and run this command again."
            )
        return notes

    with ThreadPoolExecutor(_NOTES_READ_AT_ONCE) as pool:
        return list(pool.map(read, range(len(plan.units))))


def _check_meets(so_far: _Reached, stretch: StretchNotes, item: Input, folder: CorpusFolder) -> None:
    if stretch.covers and stretch.covers[0] != so_far.position:
        raise UserError(
            f"the workers have cut {item.label} at different places, so rows would be lost or repeated. "
            f"Give all of them the same file and the same libraries, delete {folder.label}, and begin again."
        )
