"""A streamed source whose rows are truncated, dropped or packed whole.

It reads a pool of rows at a time, and cuts each pool into samples as if it were a stored corpus. The tokens alone
decide where a pool ends, so reading again from a pool's start gives the same samples. Stored runs depend on its size.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hf_clm.data.reading.rows import IGNORED
from hf_clm.data.sampling import survey
from hf_clm.data.sampling.packing import SPLIT, Packing, Sample
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.sampling.streamed_source import SourcePosition, StreamedSource, TokenBuffer, start_of_scan
from hf_clm.data.sampling.survey import Cuts
from hf_clm.data.store.tally import Tally

_BLOCKS_IN_POOL = 500  # So many that its last block, which is short, hardly counts.
_MOST_TOKENS_IN_POOL = 1 << 23
_TOKENS_IN_UNPACKED_POOL = 1 << 16
_MOST_ROWS_BEFORE_A_SAMPLE = 100_000  # A stream may have no end at which to notice that no row is left.


class _Pool(NamedTuple):
    start: SourcePosition
    samples: Samples
    rows: int  # Those that begin in it.
    cuts: Cuts
    first_token: int  # These two are counted as a position's offset is.
    end: int

    def spans_by_sample(self) -> list[np.ndarray]:
        spans = self.samples.pieces.spans(np.arange(len(self.samples)))
        starts_and_ends = np.stack([spans.starts, spans.ends], axis=1) + self.first_token
        return np.split(starts_and_ends, np.flatnonzero(np.diff(spans.sample)) + 1)


def source_class(packing: Packing) -> type[StreamedSource]:
    return StreamedSource if packing.keeps_tokens_in_place else PooledSource


def with_packing(source: StreamedSource, packing: Packing, limit: int | None) -> StreamedSource:
    return source_class(packing)(source.inputs, source.encoder, packing, limit=limit, label=source.label)


class PooledSource(StreamedSource):
    def samples(self, position: SourcePosition | None) -> Iterator[tuple[Sample, SourcePosition]]:
        position = position or start_of_scan(0, Tally(), Cuts())
        tally = Tally.from_json(position["tally"])
        cuts = position.get("cuts", Cuts())
        rows = position.get("rows_counted", 0)
        while True:
            count = position["count"]
            given = position.get("given_of_pool", 0)
            offset = position.get("offset", 0)
            for pool in self._pools(position, tally):
                offset = pool.end
                spans = pool.spans_by_sample()
                if position["round"] == 0 and not given:  # A pool that has given a sample has been counted.
                    cuts = survey.added(cuts, pool.cuts)
                    rows += pool.rows
                for index in range(given, len(pool.samples)):
                    if count == self.limit:
                        break
                    count += 1
                    after = pool.start | {"count": count, "given_of_pool": index + 1, "read": tally.to_json()}
                    next_sample = pool.samples.read(index)
                    next_sample.spans = spans[index]
                    yield next_sample, after | {"cuts": cuts, "rows_counted": rows}
                if count == self.limit or (not count and rows > _MOST_ROWS_BEFORE_A_SAMPLE):
                    break
                given = 0
            if not count:
                raise self._why_empty(cuts)
            position = start_of_scan(position["round"] + 1, tally, cuts) | {"offset": offset}

    def _why_empty(self, cuts: Cuts) -> Exception:
        if cuts.get("rows_cut"):
            return survey.nothing_to_predict(self.inputs[0].label, self.packing, cuts)
        return self.empty_error()

    def _pools(self, start: SourcePosition, tally: Tally) -> Iterator[_Pool]:
        """From `start` to the end of the data. The first scan adds the rows that it reads to `tally`."""
        buffer = TokenBuffer(self.packing)
        skip = start["skip"]
        for chunk_start, documents, chunk_tally in self.encoded_chunks(start):
            tally_before = tally.to_json()
            if start["round"] == 0:
                tally.add(chunk_tally, self.inputs[chunk_start.input].label)
            buffer_to_chunk = skip - len(buffer)  # Added to a place in the buffer, it gives the place in the chunk.
            buffer.append(documents, skip)
            skip = max(0, skip - len(documents.ids))
            while end := self._end_of_pool(buffer):
                yield self._pool(buffer, end, start)
                buffer_to_chunk += end
                start = start | {
                    "input": chunk_start.input,
                    "cursor": chunk_start.cursor,
                    "skip": buffer_to_chunk,
                    "offset": start.get("offset", 0) + end,
                    "tally": tally_before,
                    "mid_row": end not in buffer.document_ends,
                }
                buffer.drop(end)
        if len(buffer):
            yield self._pool(buffer, len(buffer), start)

    def _end_of_pool(self, buffer: TokenBuffer) -> int | None:
        """The end of the row that fills the pool, or None until that is read. A huge row spans several pools."""
        block_size = self.block_size
        is_packed = self.packing.packed or self.packing.whole
        size = min(_BLOCKS_IN_POOL * block_size, _MOST_TOKENS_IN_POOL) if is_packed else _TOKENS_IN_UNPACKED_POOL
        ends = buffer.document_ends
        last_row = int(ends.searchsorted(size))
        row_start = int(ends[last_row - 1]) if last_row else 0
        latest_end = row_start + (size // block_size + 2) * block_size
        if last_row < len(ends):
            return min(int(ends[last_row]), latest_end)
        return latest_end if latest_end < len(buffer) else None

    def _pool(self, buffer: TokenBuffer, end: int, start: SourcePosition) -> _Pool:
        """A pool that begins mid-row holds the rest of a row that the pool before has counted."""
        first = 0
        correction = Cuts()
        if start.get("mid_row"):
            rest = min([end, *buffer.document_ends[:1].tolist()])
            is_target = buffer.labels[:rest] != IGNORED
            if self.packing.too_long == SPLIT:
                counted_again = int(rest > self.block_size)
                correction = Cuts(rows_cut=-counted_again, later_pieces=1, targets_lost=int(is_target[0]))
            else:
                correction = Cuts(tokens_lost=rest, targets_lost=int(np.count_nonzero(is_target)))
                first = rest
        samples = Samples(buffer.as_corpus(first, end), self.packing)
        rows = int(buffer.document_ends.searchsorted(end)) + 1 - start.get("mid_row", False)
        cuts = survey.added(survey.survey(samples).cuts, correction)
        offset = start.get("offset", 0)
        return _Pool(start, samples, rows=rows, cuts=cuts, first_token=offset + first, end=offset + end)
