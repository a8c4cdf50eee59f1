"""Joining the workers' notes into the account of each source, and finishing the corpus with it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from hf_clm.data.prepared.finishing import SourceToFinish, Stretch
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.sharding.agreement import what_to_delete
from hf_clm.data.sharding.notes import StretchNotes, UnitNotes, with_lines_shifted
from hf_clm.data.sharding.plan import Plan
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.tally import Tally
from hf_clm.errors import UserError


@dataclass
class _Reached:
    """How far the stretches so far have got in one input."""

    lines: int = 0
    position: int = 0


def sources_to_finish(
    plan: Plan, all_notes: Sequence[UnitNotes], encoders: Sequence[Encoder], folder: CorpusFolder
) -> list[SourceToFinish]:
    """`all_notes` has an entry for each unit, and `encoders` one for each source."""
    units: list[list[tuple[int, list[Stretch]]]] = [[] for _ in plan.sources]
    tallies = [Tally() for _ in plan.sources]
    reached: dict[tuple[int, int], _Reached] = defaultdict(_Reached)
    for number, notes in enumerate(all_notes):
        source = plan.units[number].source
        stretches = []
        for stretch in notes.stretches:
            label = plan.sources[source].inputs[stretch.input].names.label
            so_far = reached[source, stretch.input]
            _check_meets(so_far, stretch, label, folder)
            tally = with_lines_shifted(stretch.tally, so_far.lines)
            encoders[source].check(tally, label)  # Other workers may have been allowed to skip bad rows.
            tallies[source].add(tally, label)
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


def _check_meets(so_far: _Reached, stretch: StretchNotes, label: str, folder: CorpusFolder) -> None:
    if stretch.covers and stretch.covers[0] != so_far.position:
        raise UserError(
            f"the workers have cut {label} at different places, so rows would be lost or repeated. "
            f"Give all of them the same file and the same libraries, and first delete {what_to_delete(folder)}."
        )
