"""Tokenizing inputs into new parts of a token store."""

import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hf_clm.data.reading.inputs import FileInput, StoredInput
from hf_clm.data.reading.rows import Cursor, Reading, Rows, parsed_chunk
from hf_clm.data.store.encoder import Encoder, TaggedChunk
from hf_clm.data.store.index import Piece
from hf_clm.data.store.part_writer import PartWriter
from hf_clm.system import console

FILES_FETCHED_AHEAD = 4
_PART_TOKENS = 1 << 29
# A kill loses the part that is being written, so a part takes only a small share of the time spent so far.
_PART_SHARE_OF_TIME = 1 / 20
_SHORTEST_PART_SECONDS = 1.0


class Missing(NamedTuple):
    """The store lacks this input's rows from `start` on."""

    input: StoredInput
    fingerprint: str
    start: Cursor


class _ChunkPlace(NamedTuple):
    fingerprint: str
    start: Cursor
    end: Cursor
    is_last: bool


def fill(folder: Path, missing: Sequence[Missing], *, encoder: Encoder, job: str, quiet: bool) -> None:
    started_at = time.monotonic()
    writer = PartWriter(folder, job)
    try:
        with console.progress(
            "Preparing", total=None, unit=" tokens", unit_scale=True, disable=quiet or not missing
        ) as bar:
            for place, documents, tally in encoder.encode_all(_chunks(missing, encoder.reading)):
                piece = Piece(
                    input=place.fingerprint,
                    start=place.start,
                    end=place.end,
                    complete=place.is_last,
                    first_row=0,
                    rows=len(documents.lengths),
                    tally=tally,
                )
                writer.add(piece, documents)
                bar.update(tally.tokens)
                # The next part's piece is found by its start, so that must differ from this piece's start.
                has_advanced = place.is_last or place.start != place.end
                if writer.tokens > _PART_TOKENS or (has_advanced and _is_overdue(writer, started_at)):
                    writer.finish()
                    writer = PartWriter(folder, job)
        writer.finish()
    finally:
        writer.discard()


def fetch_ahead(inputs: Iterable[StoredInput]) -> None:
    """For the inputs that come next, so that each small file at a URL does not wait for a round trip."""
    for item in inputs:
        if isinstance(item, FileInput):
            item.fetch_ahead()


def _is_overdue(writer: PartWriter, started_at: float) -> bool:
    now = time.monotonic()
    allowed_seconds = max(_SHORTEST_PART_SECONDS, (now - started_at) * _PART_SHARE_OF_TIME)
    return now - writer.opened_at > allowed_seconds


def _chunks(missing: Sequence[Missing], reading: Reading) -> Iterator[TaggedChunk[_ChunkPlace]]:
    for number, (item, fingerprint, start) in enumerate(missing, start=1):
        fetch_ahead(later.input for later in missing[number : number + FILES_FETCHED_AHEAD] if later.start is None)
        # One chunk is held back, because only the next one shows that it is not the last.
        held_back = None
        for chunk in item.chunks(reading, start):
            if held_back is not None:
                place = _ChunkPlace(fingerprint, start=start, end=held_back.end, is_last=False)
                yield TaggedChunk(place, item.label, held_back)
                start = held_back.end
            held_back = chunk
        if held_back is None:
            # An input without rows needs a piece too, which records that it has been read.
            held_back = parsed_chunk(Rows(reading), end=None)
        yield TaggedChunk(_ChunkPlace(fingerprint, start=start, end=None, is_last=True), item.label, held_back)
