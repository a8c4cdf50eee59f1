"""Some rows of a store's parts as one run of tokens. Where each token lies is worked out once, and then mapped."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hf_clm.data.store import part_format
from hf_clm.data.store.allowance import Allowance
from hf_clm.data.store.array_builder import Builder
from hf_clm.data.store.arrays import Built
from hf_clm.data.store.document_index import IndexWriter
from hf_clm.data.store.documents import Tokens
from hf_clm.data.store.index import Damaged
from hf_clm.data.store.part import Part
from hf_clm.data.store.verifier import PartFacts, Verifier

_PARTS_KEPT_OPEN = 16  # While the layout is built.
_VERIFIED_IN_ALL_SOURCES = Allowance(4 << 30)
_LABEL_TYPE = np.dtype(np.int32)
_NO_LABELS = -1


@dataclass
class RowRange:
    part: str
    first_row: int
    end_row: int


class DamagedParts(Exception):
    def __init__(self, damaged: dict[Path, Damaged]) -> None:
        self.damaged = damaged


class _Segment(NamedTuple):
    """Tokens that follow each other both in the corpus and in a part: a batch, or some of its rows."""

    start: int
    end: int
    part: int
    id_type: int  # The code of numpy's character for it.
    ids_at: int  # In the part's bytes.
    labels_at: int


def part_names(ranges: Sequence[RowRange]) -> list[str]:
    """A part's number is its place among these."""
    return sorted({rows.part for rows in ranges})


def write_layout(builder: Builder, folder: Path, ranges: Sequence[RowRange]) -> None:
    """The documents' index, and the arrays that `StoredTokens` needs. This verifies all but the tokens."""
    writer = _LayoutWriter(builder, part_names(ranges))
    open_part: Callable[[Path], Part] = functools.lru_cache(_PARTS_KEPT_OPEN)(Part)
    damaged = {}
    for rows in ranges:
        path = folder / rows.part
        if path in damaged:
            continue
        try:
            writer.add(open_part(path), rows)
        except Damaged as damage:
            damaged[path] = damage
    if damaged:
        raise DamagedParts(damaged)
    writer.finish()


class _LayoutWriter:
    def __init__(self, builder: Builder, names: list[str]) -> None:
        self._builder = builder
        self._numbers = {name: number for number, name in enumerate(names)}
        self._segments = builder.growing("segments", np.int64, columns=len(_Segment._fields))
        self._segment_ends = builder.growing("segment-ends", np.int64)
        self._page_checksums = builder.growing("page-checksums", part_format.PAGE_CHECKSUM_TYPE)
        self._index = IndexWriter(builder)
        self._facts: dict[int, PartFacts] = {}
        self._pages_in_use: dict[int, int] = {}  # For each part, a number with a bit for each page.
        self._tokens = 0
        builder.values["has_labels"] = False

    def add(self, part: Part, rows: RowRange) -> None:
        number = self._numbers[rows.part]
        if number not in self._facts:
            self._facts[number] = PartFacts(part.size, first_page=len(self._page_checksums), pages_in_use=0)
            self._pages_in_use[number] = 0
            self._page_checksums.append(part.page_checksums)
        for batch in part.batches(rows.first_row, rows.end_row):
            documents = part_format.from_batch(batch)
            self._index.add(documents.lengths, documents.checksums, documents.continues)
            if len(documents.ids):
                self._add_segment(number, part, documents.tokens)

    def finish(self) -> None:
        table = self._builder.growing("parts", np.int64, columns=len(PartFacts._fields))
        for number, facts in sorted(self._facts.items()):
            table.append(facts._replace(pages_in_use=self._pages_in_use[number].bit_count()))
        self._index.finish()

    def _add_segment(self, number: int, part: Part, tokens: Tokens) -> None:
        labels_at = _NO_LABELS
        if tokens.labels is not None:
            assert tokens.labels.dtype == _LABEL_TYPE
            labels_at = self._use(number, part, tokens.labels)
            self._builder.values["has_labels"] = True
        segment = _Segment(
            start=self._tokens,
            end=self._tokens + len(tokens.ids),
            part=number,
            id_type=ord(tokens.ids.dtype.char),
            ids_at=self._use(number, part, tokens.ids),
            labels_at=labels_at,
        )
        self._segments.append(segment)
        self._segment_ends.append([segment.end])
        self._tokens = segment.end

    def _use(self, number: int, part: Part, view: np.ndarray) -> int:
        """Count the pages of this view as in use, and tell where in the part it starts."""
        start = view.ctypes.data - part.address
        end_page = part_format.pages_in(start + view.nbytes)
        self._pages_in_use[number] |= (1 << end_page) - (1 << start // part_format.PAGE_BYTES)
        return start


class StoredTokens:
    """The token store's `TokenReader`. `layout` is what `write_layout` built for these parts."""

    def __init__(self, paths: list[Path], layout: Built) -> None:
        self._paths = paths
        self._segments = layout["segments"]
        self._segment_ends = layout["segment-ends"]
        self._parts = layout["parts"]
        self._verifier = Verifier(paths, facts=self._parts, page_checksums=layout["page-checksums"])
        self.has_labels: bool = layout.values["has_labels"]

    @property
    def verified(self) -> bool:
        return self._verifier.complete

    def verify_first_parts(self, most_bytes: int) -> None:
        damaged = {}
        most_bytes = min(most_bytes, _VERIFIED_IN_ALL_SOURCES.left)
        verified_bytes = 0
        for number, facts in enumerate(self._parts.tolist()):
            size = PartFacts(*facts).size
            if verified_bytes + size <= most_bytes:
                verified_bytes += size
                try:
                    self._verifier.verify_whole(number)
                except Damaged as damage:
                    damaged[self._paths[number]] = damage
        if damaged:
            raise DamagedParts(damaged)
        _VERIFIED_IN_ALL_SOURCES.take(verified_bytes, owner=self)
        self._verifier.note_if_complete()

    def read(self, start: int, end: int) -> Tokens:
        number = int(self._segment_ends.searchsorted(start, "right"))
        views = []
        while start < end:
            segment_start, segment_end, part, id_type, ids_at, labels_at = self._segments[number].tolist()
            first = start - segment_start
            last = min(end, segment_end) - segment_start
            ids = self._view(part, ids_at, _type_of(id_type), first, last)
            labels = None if labels_at == _NO_LABELS else self._view(part, labels_at, _LABEL_TYPE, first, last)
            views.append(Tokens(ids, labels))
            number += 1
            start = segment_end
        return views[0] if len(views) == 1 else Tokens.join(views)

    def notice_changes(self) -> None:
        self._verifier.notice_changes()

    def fetch_ahead(self, starts: np.ndarray, ends: np.ndarray) -> None:
        """The parts are local."""

    def _view(self, part: int, array_at: int, dtype: np.dtype, first: int, last: int) -> np.ndarray:
        width = dtype.itemsize
        return self._verifier.read(part, array_at + first * width, array_at + last * width).view(dtype)


@functools.cache
def _type_of(code: int) -> np.dtype:
    return np.dtype(chr(code))
