"""A prepared source's tokens and documents, as a `Corpus` asks for them."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hf_clm.data.prepared import damage, layout
from hf_clm.data.prepared.layout import UnitShape
from hf_clm.data.prepared.manifest import Counts
from hf_clm.data.prepared.pages import UnitPages
from hf_clm.data.prepared.stored_file import ListedFile
from hf_clm.data.store.documents import Tokens
from hf_clm.data.store.protocols import TokenReader
from hf_clm.errors import UserError


class StoredIndex:
    """A `DocumentIndex`."""

    def __init__(self, counts: Counts, bounds: ListedFile, checksums: ListedFile) -> None:
        self.documents = counts["documents"]
        self.tokens = counts["tokens"]
        self.digest = counts["digest"]
        self.files = [bounds, checksums]

    @property
    def bounds(self) -> np.ndarray:
        return self.files[0].array(layout.POSITION_TYPE)

    @property
    def checksums(self) -> np.ndarray:
        return self.files[1].array(layout.CHECKSUM_TYPE)


class UnitTokens:
    """A `TokenReader`. `watched` are the mapped files that decide what is read."""

    def __init__(
        self, pages: UnitPages, shapes: Sequence[UnitShape], id_type: np.dtype, watched: Sequence[ListedFile]
    ) -> None:
        self.has_labels = any(shape.has_labels for shape in shapes)
        self._pages = pages
        self._id_type = id_type
        self._bounds = [0, *itertools.accumulate(shape.tokens for shape in shapes)]
        self._labels_at = [shape.labels_at if shape.has_labels else None for shape in shapes]
        self._watched = watched

    @property
    def verified(self) -> bool:
        return self._pages.is_quick

    def read(self, start: int, end: int) -> Tokens:
        try:
            unit = bisect.bisect_right(self._bounds, start) - 1
            if end <= self._bounds[unit + 1]:
                return self._read_in(unit, start - self._bounds[unit], end - start)
            spans = _spans(self._bounds, start, end)
            return Tokens.join([self._read_in(unit, first, last - first) for unit, first, last in spans])
        except UserError as error:
            raise damage.during_run(error) from None

    def notice_changes(self) -> None:
        for file in self._watched:
            file.notice_changes()

    def fetch_ahead(self, starts: np.ndarray, ends: np.ndarray) -> None:
        if not self._pages.is_remote:
            return
        id_bytes, label_bytes = self._id_type.itemsize, layout.LABEL_TYPE.itemsize
        ranges = []
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            for unit, first, last in _spans(self._bounds, start, end):
                ranges.append((unit, first * id_bytes, last * id_bytes))
                if (labels_at := self._labels_at[unit]) is not None:
                    ranges.append((unit, labels_at + first * label_bytes, labels_at + last * label_bytes))
        self._pages.fetch_ahead(ranges)

    def _read_in(self, unit: int, first: int, count: int) -> Tokens:
        ids = self._pages.read(unit, first * self._id_type.itemsize, count, self._id_type)
        labels_at = self._labels_at[unit]
        if labels_at is None:
            return Tokens(ids, None)
        labels = self._pages.read(unit, labels_at + first * layout.LABEL_TYPE.itemsize, count, layout.LABEL_TYPE)
        return Tokens(ids, labels)


@dataclass
class GivenTokens:
    """A `TokenReader` of rows of ids as they were given, which leaves out the end-of-text tokens that were added."""

    stored: TokenReader
    index: StoredIndex
    starts: ListedFile  # Of each document, among the stored tokens.

    @property
    def has_labels(self) -> bool:
        return self.stored.has_labels

    @property
    def verified(self) -> bool:
        return self.stored.verified

    def stored_position(self, token: int) -> int:
        document = self._document_of(token)
        return int(self._starts[document] + token - self.index.bounds[document])

    def read(self, start: int, end: int) -> Tokens:
        first = self._document_of(start)
        bounds = self.index.bounds
        stored_start = self._starts.item(first) + start - bounds.item(first)
        if end <= bounds.item(first + 1):
            return self.stored.read(stored_start, stored_start + end - start)
        end_document = self._document_of(end - 1) + 1
        lengths = np.diff(bounds[first : end_document + 1].clip(start, end))
        shifts = self._starts[first:end_document] - bounds[first:end_document] - stored_start
        places = np.arange(start, end) + np.repeat(shifts, lengths)
        ids, labels = self.stored.read(stored_start, stored_start + int(places[-1]) + 1)
        return Tokens(ids[places], None if labels is None else labels[places])

    def notice_changes(self) -> None:
        self.stored.notice_changes()

    def fetch_ahead(self, starts: np.ndarray, ends: np.ndarray) -> None:
        if not self.verified:
            self.stored.fetch_ahead(self._stored_positions(starts), self._stored_positions(ends - 1) + 1)

    @property
    def _starts(self) -> np.ndarray:
        return self.starts.array(layout.POSITION_TYPE)

    def _document_of(self, token: int) -> int:
        return int(self.index.bounds.searchsorted(token, "right")) - 1

    def _stored_positions(self, tokens: np.ndarray) -> np.ndarray:
        documents = self.index.bounds.searchsorted(tokens, "right") - 1
        return np.asarray(self._starts[documents] + tokens - self.index.bounds[documents])


class JoinedTokens:
    """A `TokenReader` of several corpora laid end to end."""

    def __init__(self, readers: Sequence[TokenReader], lengths: Sequence[int]) -> None:
        self.has_labels = any(reader.has_labels for reader in readers)
        self.verified = all(reader.verified for reader in readers)
        self._readers = readers
        self._bounds = [0, *itertools.accumulate(lengths)]

    def read(self, start: int, end: int) -> Tokens:
        stretches = [
            self._readers[number].read(first, last) for number, first, last in _spans(self._bounds, start, end)
        ]
        return stretches[0] if len(stretches) == 1 else Tokens.join(stretches)

    def notice_changes(self) -> None:
        for reader in self._readers:
            reader.notice_changes()

    def fetch_ahead(self, starts: np.ndarray, ends: np.ndarray) -> None:
        for reader, (first, last) in zip(self._readers, itertools.pairwise(self._bounds), strict=True):
            if not reader.verified and (overlaps := (starts < last) & (ends > first)).any():
                reader.fetch_ahead(starts[overlaps].clip(min=first) - first, ends[overlaps].clip(max=last) - first)


def _spans(bounds: list[int], start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each item that holds some of these tokens, with their start and end within it."""
    while start < end:
        item = bisect.bisect_right(bounds, start) - 1
        stop = min(end, bounds[item + 1])
        yield item, start - bounds[item], stop - bounds[item]
        start = stop
