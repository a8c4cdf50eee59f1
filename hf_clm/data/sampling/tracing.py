"""Which rows a stream's samples came from.

Training keeps no account of that, and so pays nothing for it. We read the samples a second time with a serial number in
place of each id. Packing, mixing and shuffling never look at the ids, so each token's number ends up where its id did.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

import numpy as np

from hf_clm.data.reading.inputs import Input
from hf_clm.data.sampling.packing import Sample
from hf_clm.data.sampling.stream import Stream, StreamPosition
from hf_clm.data.store.documents import Documents
from hf_clm.data.store.encoder import EncodedChunk, Encoder, Tag, TaggedChunk
from hf_clm.data.store.row_places import InputTokens, RowPlaces, RowsOfSample


class TracedSample(NamedTuple):
    sample: Sample
    source: int  # Its number in the stream.
    rows: RowsOfSample


@dataclass
class _Reading:
    """The tokens that one source has read so far. A token's serial number is its place among them."""

    tokens: int = 0
    chunks: list[InputTokens] = field(default_factory=list)
    row_starts: list[np.ndarray] = field(default_factory=list)
    is_within_row: bool = False

    def numbered(self, documents: Documents, source_input: Input) -> Documents:
        count = len(documents.ids)
        serial_numbers = np.arange(self.tokens, self.tokens + count)
        self.chunks.append(InputTokens(source_input.names, tokens=count, read=lambda: [documents]))
        if len(documents.lengths):
            starts = self.tokens + np.cumsum(documents.lengths) - documents.lengths
            self.row_starts.append(starts[1:] if self.is_within_row else starts)
            self.is_within_row = bool(documents.continues[-1])
        self.tokens += count
        return replace(documents, ids=serial_numbers, labels=documents.tokens.labels_or_ids.astype(np.int32))


@dataclass(kw_only=True)
class _NumberingEncoder(Encoder):
    inputs: Sequence[Input]
    read_so_far: _Reading

    def encode_all(self, chunks: Iterable[TaggedChunk[Tag]]) -> Iterator[EncodedChunk[Tag]]:
        for tag, documents, tally in super().encode_all(chunks):
            source_input = self.inputs[tag.input]  # type: ignore[attr-defined]
            yield EncodedChunk(tag, self.read_so_far.numbered(documents, source_input), tally)


def traced_samples(stream: Stream, indices: Sequence[int]) -> dict[int, TracedSample]:
    """By their indices, which count the stream's samples. It is read from the position that it knows before them."""
    wanted = set(indices)
    first = min(wanted)
    by_window: dict[int, tuple[StreamPosition, dict[int, Sample]]] = {}
    for index, sample in zip(range(first, max(wanted) + 1), stream.starting_at(first), strict=False):
        if index in wanted:
            position = stream.position(index)
            _, samples = by_window.setdefault(position["window"], (position, {}))
            samples[index] = sample
    traced: dict[int, TracedSample] = {}
    for position, samples in by_window.values():
        traced |= _traced_in_window(stream, position, samples)
    return traced


def _traced_in_window(stream: Stream, start: StreamPosition, samples: dict[int, Sample]) -> dict[int, TracedSample]:
    readings = [_Reading() for _ in stream.sources]
    sources = []
    for source, reading in zip(stream.sources, readings, strict=True):
        settings = {each.name: getattr(source.encoder, each.name) for each in fields(Encoder)}
        sources.append(
            replace(source, encoder=_NumberingEncoder(**settings, inputs=source.inputs, read_so_far=reading))
        )
    numbered_stream = stream.of_sources(sources)
    numbered_stream.restore(start)
    first = min(samples)
    numbered_samples = list(itertools.islice(numbered_stream.starting_at(first), max(samples) + 1 - first))

    # The lists are copied, since the stream's thread may still be reading ahead.
    places = [RowPlaces(list(reading.chunks)) for reading in readings]
    row_starts = [np.concatenate([np.zeros(0, int), *reading.row_starts]) for reading in readings]
    traced = {}
    for index, sample in samples.items():
        numbered = numbered_samples[index - first]
        serial_numbers = numbered["input_ids"]
        begins_row = np.isin(serial_numbers, row_starts[numbered.source])
        begins_row[0] = True
        begins_row[1:] |= np.diff(serial_numbers) != 1  # A later piece of a split row follows other tokens.
        starts = np.flatnonzero(begins_row)
        rows = RowsOfSample(starts.tolist(), serial_numbers[starts].tolist(), places[numbered.source])
        traced[index] = TracedSample(sample, source=numbered.source, rows=rows)
    return traced
