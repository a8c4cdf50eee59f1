"""One source of a stream: its rows are tokenized and cut into samples as they are needed, without end."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from hf_clm.data.reading.inputs import FileInput, Input
from hf_clm.data.reading.rows import Cursor
from hf_clm.data.sampling import survey
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.packing import Packing, Sample, sample
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.sampling.source_label import SourceLabel
from hf_clm.data.sampling.survey import Cuts
from hf_clm.data.store.documents import Documents, Tokens
from hf_clm.data.store.encoder import EncodedChunk, Encoder, TaggedChunk
from hf_clm.data.store.tally import StoredTally, Tally
from hf_clm.errors import UserError

_FILES_FETCHED_AHEAD = 4


class SourcePosition(TypedDict):
    """The place just after a sample. Checkpoints store it, so its keys never change."""

    round: int  # The scans of the source that are finished.
    input: int  # The number of the input in which the sample ends.
    cursor: Cursor  # The start of the chunk in which the sample ends.
    skip: int  # The tokens of that chunk that have been used.
    count: int  # The samples that this scan has given.
    tally: StoredTally  # The account of the rows before that chunk.
    read: StoredTally  # The account with that chunk's rows.
    cuts: NotRequired[Cuts]  # What became of the long rows among those that have been read.
    open_row: NotRequired[int]  # The tokens read so far of a row that goes on after that chunk.
    offset: NotRequired[int]  # The tokens before the place that input, cursor and skip give, over all scans.
    # Only a PooledSource has these. Its input, cursor and skip give the start of the sample's pool.
    given_of_pool: NotRequired[int]
    rows_counted: NotRequired[int]  # Those that `cuts` covers, which may be fewer than have been read.
    mid_row: NotRequired[bool]  # Whether the pool begins within a row.


def start_of_scan(scan: int, tally: Tally, cuts: Cuts) -> SourcePosition:
    return SourcePosition(
        round=scan, input=0, cursor=None, skip=0, count=0, tally=tally.to_json(), read=tally.to_json(), cuts=cuts
    )


class _ChunkStart(NamedTuple):
    input: int
    cursor: Cursor


class TokenBuffer:
    """The tokens that have been read, and that no sample has taken yet."""

    def __init__(self, packing: Packing) -> None:
        self.packing = packing
        self.ids: np.ndarray = np.empty(0, np.int32)
        self.labels: np.ndarray = np.empty(0, np.int32)
        self.document_ends: np.ndarray = np.empty(0, int)

    def __len__(self) -> int:
        return len(self.ids)

    def append(self, documents: Documents, skip: int) -> None:
        """Take all but the first `skip` tokens of the documents."""
        ends = np.cumsum(documents.lengths)[~documents.continues] - skip
        self.document_ends = np.concatenate([self.document_ends, len(self) + ends[ends > 0]])
        self.ids = np.concatenate([self.ids, documents.ids[skip:]])
        self.labels = np.concatenate([self.labels, documents.tokens.labels_or_ids[skip:]])

    def drop(self, count: int) -> None:
        """Forget the first `count` tokens."""
        self.ids = self.ids[count:]
        self.labels = self.labels[count:]
        self.document_ends = self.document_ends[self.document_ends > count] - count

    def as_corpus(self, start: int, end: int) -> Corpus:
        ends = self.document_ends
        bounds = np.unique(np.concatenate([[start], ends[(start < ends) & (ends < end)], [end]])) - start
        return _unstored_corpus([Tokens(self.ids[start:end], self.labels[start:end])], bounds)

    def finished_samples(self) -> Iterator[tuple[Sample, int]]:
        """The samples that later tokens cannot change, each with the place in the buffer where it ends."""
        # If the last document has ended, these bounds have an empty one after it, which gives no sample.
        document_bounds = np.concatenate([[0], self.document_ends, [len(self)]])
        spans = list(itertools.pairwise(self.packing.sample_bounds(document_bounds).tolist()))
        if spans and self._may_grow(*spans[-1]):
            spans.pop()
        isolates = self.packing.isolates
        for start, end in spans:
            starts = self.packing.document_starts(document_bounds, start, end) if isolates else None
            yield sample(self.ids[start:end], self.labels[start:end], starts), end

    def _may_grow(self, start: int, end: int) -> bool:
        if end - start == self.packing.block_size:
            return False
        return self.packing.packed or end not in self.document_ends


def _unstored_corpus(segments: list[Tokens], bounds: np.ndarray) -> Corpus:
    return Corpus.of_segments(segments, bounds)


@dataclass
class _CutCounter:
    """Counts the rows that are split, each when its end is read."""

    packing: Packing
    cuts: Cuts
    open_row: int

    def add(self, documents: Documents) -> None:
        if self.packing.packed or not len(documents.lengths):
            return
        if documents.continues[-1]:  # A fragment is alone in its chunk.
            self.open_row += len(documents.ids)
            return
        if self.open_row:  # Fragments are of text, which has no labels, so their length tells all.
            corpus = _unstored_corpus([], bounds=np.array([0, self.open_row + len(documents.ids)]))
            self.open_row = 0
        else:
            corpus = Corpus.of_batches([documents])
        self.cuts = survey.added(self.cuts, survey.survey(Samples(corpus, self.packing)).cuts)


@dataclass
class StreamedSource:
    """It keeps every token in its place. For any other packing, there is PooledSource."""

    inputs: Sequence[Input]
    encoder: Encoder
    packing: Packing
    limit: int | None = None  # A scan ends after so many samples.
    label: SourceLabel = field(default_factory=SourceLabel)
    # Where ranks tokenize together, this takes the place of the encoder's `encode_all`.
    encode_all: Callable[[Iterator[TaggedChunk[_ChunkStart]]], Iterator[EncodedChunk[_ChunkStart]]] | None = None

    @property
    def block_size(self) -> int:
        return self.packing.block_size

    @property
    def packed(self) -> bool:
        return self.packing.packed

    @property
    def isolate(self) -> bool:
        return self.packing.isolates

    @property
    def default_weight(self) -> float:
        """Its tokens are not known, so its bytes stand in for them."""
        return max(1, sum(item.size for item in self.inputs))

    def samples(self, position: SourcePosition | None) -> Iterator[tuple[Sample, SourcePosition]]:
        """The samples after `position`, each with the position after it. At the end of the data it starts again."""
        position = position or start_of_scan(0, Tally(), Cuts())
        tally = Tally.from_json(position["tally"])
        counter = _CutCounter(self.packing, cuts=position.get("cuts", Cuts()), open_row=position.get("open_row", 0))
        # The buffer outlasts a scan, so the next scan's first tokens fill up a short last block.
        buffer = TokenBuffer(self.packing)
        offset = position.get("offset", 0)
        while True:
            for next_sample, after in self._scan(position, buffer, tally, counter):
                end = offset + len(next_sample["input_ids"])
                next_sample.spans = np.array([[offset, end]])
                offset = after["offset"] = end
                yield next_sample, after
            position = start_of_scan(position["round"] + 1, tally, counter.cuts)

    def first_samples(self, count: int) -> list[tuple[Sample, SourcePosition]]:
        """Looking at them uses up no rows."""
        looking_ahead = replace(self.encoder.reading, looks_ahead=True)
        source = replace(self, encoder=replace(self.encoder, reading=looking_ahead))
        return list(itertools.islice(source.samples(position=None), count))

    def empty_error(self) -> UserError:
        return UserError(f"{self.inputs[0].label}: the data set is empty, or all its rows were skipped.")

    def _scan(
        self, start: SourcePosition, buffer: TokenBuffer, tally: Tally, counter: _CutCounter
    ) -> Iterator[tuple[Sample, SourcePosition]]:
        """The samples from `start` to the end of the data. The first scan adds the rows that it reads to `tally`."""
        scan = start["round"]
        skip = start["skip"]
        count = start["count"]
        has_tokens = False
        is_counted = count > 0  # The position after a sample has counted the rows of that sample's chunk.
        for chunk_start, documents, chunk_tally in self.encoded_chunks(start):
            tally_before = tally.to_json()
            if scan == 0:
                tally.add(chunk_tally, self.inputs[chunk_start.input].label)
                if not is_counted:
                    counter.add(documents)
            is_counted = False
            tally_after = tally.to_json()
            if not len(documents.ids):
                continue
            has_tokens = True

            buffer_to_chunk = skip - len(buffer)  # Added to a place in the buffer, it gives the place in the chunk.
            buffer.append(documents, skip)
            skip = max(0, skip - len(documents.ids))
            finished = buffer.finished_samples()
            if self.limit is not None:
                finished = itertools.islice(finished, max(0, self.limit - count))
            end = 0
            for next_sample, end in finished:
                count += 1
                position: SourcePosition = {
                    "round": scan,
                    "input": chunk_start.input,
                    "cursor": chunk_start.cursor,
                    "skip": end + buffer_to_chunk,
                    "count": count,
                    "tally": tally_before,
                    "read": tally_after,
                    "cuts": counter.cuts,
                    "open_row": counter.open_row,
                }
                yield next_sample, position
            if self.limit is not None and count >= self.limit:
                buffer.drop(len(buffer))
                return
            buffer.drop(end)

        scanned_everything = start["input"] == 0 and start["cursor"] is None and start["skip"] == 0
        if scanned_everything and not has_tokens:
            raise self.empty_error()

    def encoded_chunks(self, start: SourcePosition) -> Iterator[EncodedChunk[_ChunkStart]]:
        encode_all = self.encode_all or self.encoder.encode_all
        return encode_all(self.chunks(start))

    def chunks(self, start: SourcePosition) -> Iterator[TaggedChunk[_ChunkStart]]:
        cursor = start["cursor"]
        for number in range(start["input"], len(self.inputs)):
            current = self.inputs[number]
            self._fetch_files_after(number)
            for chunk in current.chunks(self.encoder.reading, cursor):
                yield TaggedChunk(_ChunkStart(number, cursor), current.label, chunk)
                cursor = chunk.end
            cursor = None

    def _fetch_files_after(self, number: int) -> None:
        """Each of many small files at a URL would otherwise cost a round trip."""
        if self.encoder.reading.looks_ahead:
            return
        for following in self.inputs[number + 1 : number + 1 + _FILES_FETCHED_AHEAD]:
            if isinstance(following, FileInput):
                following.fetch_ahead()
