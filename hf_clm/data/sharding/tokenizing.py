"""A worker's part: reading and tokenizing the units that it is given, and writing each as it is whole."""

import bisect
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.layout import unit_name
from hf_clm.data.prepared.units import UnitWriter
from hf_clm.data.reading.formats.spans import PlacedChunk, Span
from hf_clm.data.reading.inputs import Input
from hf_clm.data.reading.rows import Reading, Rows, parsed_chunk
from hf_clm.data.sharding.contents import content_digest
from hf_clm.data.sharding.notes import StretchNotes, UnitNotes, with_lines_shifted
from hf_clm.data.sharding.plan import Plan
from hf_clm.data.sharding.span_reading import read_span
from hf_clm.data.store.documents import Documents
from hf_clm.data.store.encoder import EncodedChunk, Encoder, TaggedChunk
from hf_clm.data.store.filling import FILES_FETCHED_AHEAD, fetch_ahead
from hf_clm.data.store.tally import Tally
from hf_clm.errors import UserError


class _Place(NamedTuple):
    """It holds no chunk, whose rows would then stay in memory for too long."""

    input: int
    covers: range
    lines: range | None


@dataclass
class SourceWork:
    """The work on one source."""

    plan: Plan
    inputs: Sequence[Input]
    encoder: Encoder
    folder: CorpusFolder
    scratch: Path | None
    on_written: Callable[[int, int], None]  # It is told each unit's number and tokens.

    def write_units(self, numbers: Sequence[int]) -> None:
        for run in _consecutive(numbers):
            unwritten = deque(run)
            try:
                self._write(unwritten, counts_lines=False)
            except UserError:
                if self.plan.units[run[0]].start == 0:
                    raise
            if unwritten:
                # A worker that has sought its place does not know which line the error must name, and has to count.
                self._write(unwritten, counts_lines=True)

    def _write(self, unwritten: deque[int], counts_lines: bool) -> None:
        """Each unit is taken out of `unwritten` when it is whole."""
        encoded = self.encoder.encode_all(self._chunks(list(unwritten), counts_lines))
        while unwritten:
            self._write_unit(unwritten[0], encoded)
            unwritten.popleft()

    def _write_unit(self, number: int, encoded: Iterator[EncodedChunk[_Place | None]]) -> None:
        share = self.plan.share_of(number)
        notes = {
            index: StretchNotes(index, content=content_digest(self.inputs[index], share))
            for index in self.plan.units[number].inputs
        }
        with UnitWriter(self.folder, number, scratch=self.scratch) as writer:
            for place, documents, tally in encoded:
                if place is None:
                    break
                stretch = notes[place.input]
                if place.lines is not None:
                    # The reader counts from where the worker began, and that must not show in the unit.
                    documents, tally = _shifted(documents, tally, by=stretch.lines + 1 - place.lines.start)
                    stretch.lines += len(place.lines)
                writer.add(documents)
                stretch.entries += len(documents.lengths)
                stretch.covers = [stretch.covers[0] if stretch.covers else place.covers.start, place.covers.stop]
                stretch.tally.add(tally)
            # Another worker may have been faster, and a run may be reading its file by now.
            if not self.folder.exists(unit_name(number)):
                writer.finish(UnitNotes(self.plan.digest, list(notes.values())).to_json())
        self.on_written(number, sum(stretch.tally.tokens for stretch in notes.values()))

    def _chunks(self, numbers: Sequence[int], counts_lines: bool) -> Iterator[TaggedChunk[_Place | None]]:
        """After each unit's chunks comes an empty one without a place.

        The stretches of one input are read in one go, since finding a place may take reading up to it.
        """
        reading = self.encoder.reading
        end_of_unit = TaggedChunk[_Place | None](None, label="", chunk=parsed_chunk(Rows(reading), end=None))
        all_units = [self.plan.units[number] for number in numbers]
        for indices, with_same_inputs in itertools.groupby(all_units, key=lambda unit: unit.inputs):
            units = list(with_same_inputs)
            span = Span(cuts=[unit.start for unit in units], end=units[-1].end)
            units_ended = 0
            for index in indices:
                item = self.inputs[index]
                fetch_ahead(self.inputs[index + 1 : min(index + FILES_FETCHED_AHEAD, all_units[-1].last_input) + 1])
                for placed in _read_from_start(item, reading, span) if counts_lines else read_span(item, reading, span):
                    units_before = bisect.bisect_right(span.cuts, placed.position) - 1
                    yield from [end_of_unit] * (units_before - units_ended)
                    units_ended = units_before
                    yield TaggedChunk(_Place(index, placed.covers, placed.lines), item.label, placed.chunk)
            yield from [end_of_unit] * (len(units) - units_ended)


def _read_from_start(item: Input, reading: Reading, span: Span) -> Iterator[PlacedChunk]:
    from_start = Span(cuts=sorted({0, *span.cuts}), end=span.end)
    return (placed for placed in read_span(item, reading, from_start) if placed.position >= span.start)


def _shifted(documents: Documents, tally: Tally, by: int) -> tuple[Documents, Tally]:
    assert documents.numbers is not None
    numbers = documents.numbers._replace(values=documents.numbers.values + by)
    return dataclasses.replace(documents, numbers=numbers), with_lines_shifted(tally, by)


def _consecutive(numbers: Sequence[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] + 1 == number:
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs
