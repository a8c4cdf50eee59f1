"""Where the documents lie in token files. An index states that, and in a flat file an id marks them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from hf_clm.data.store.array_builder import Builder
from hf_clm.data.store.arrays import Arrays, Built
from hf_clm.data.store.row_places import CountLineBreaks, RowPlace
from hf_clm.data.token_files.reader import Reader
from hf_clm.data.token_files.token_file import TokenFile
from hf_clm.system import console

_SECONDS_WITHOUT_A_BAR = 2


@dataclass(frozen=True)
class Marker:
    """The id that lies between the documents of flat files."""

    token_id: int
    is_start_token: bool = False

    def begins_documents_in(self, file: TokenFile) -> bool:
        """Shards are often cut within a document, and then their own ends do not tell."""
        if self.is_start_token:
            return True
        is_first = file.read_few(0, 1).item() == self.token_id
        is_last = file.read_few(file.tokens - 1, file.tokens).item() == self.token_id
        return file.marks_starts if is_first == is_last else is_first


@dataclass
class Index:
    """A `DocumentIndex` that also tells tokens' places. Without a `marker`, each flat file is one document."""

    reader: Reader
    marker: Marker | None
    arrays: Arrays  # Those of these very files, since an edit may move a document and leave the files' digest as it is.
    files_digest: str
    wants_bounds: bool  # Otherwise they are stored only once somebody asks, since they take 8 bytes a document.
    quiet: bool
    checksums = None

    @property
    def tokens(self) -> int:
        return self.reader.starts[-1]

    @property
    def documents(self) -> int:
        return int(self._counted.values["documents"])

    @property
    def empty_documents(self) -> int:
        """These have no place in the bounds."""
        return int(self._counted.values["empty"])

    @property
    def digest(self) -> str:
        return str(self._counted.values["digest"])

    @property
    def bounds(self) -> np.ndarray:
        return self._with_bounds["bounds"]

    def place_of(self, token: int, count_line_breaks: CountLineBreaks | None) -> RowPlace:
        number = self.reader.file_at(token)
        file, file_start = self.reader.files[number], self.reader.starts[number]
        if file.documents:
            unit, place = file.documents.unit, file.documents.number_at(token - file_start)
        elif self.marker:
            in_earlier_files = self.bounds.searchsorted(file_start)
            unit, place = "document", int(self.bounds.searchsorted(token, "right") - in_earlier_files)
        else:
            unit, place = "token", token - file_start + 1
        return RowPlace(str(file.path), is_file=True, unit=unit, number=place)

    @cached_property
    def _counted(self) -> Built:
        if self.wants_bounds:
            return self._with_bounds
        return self._get("count", keeps_bounds=False)

    @cached_property
    def _with_bounds(self) -> Built:
        return self._get("bounds", keeps_bounds=True)

    def _get(self, name: str, keeps_bounds: bool) -> Built:
        key = self.marker and [self.marker.token_id, self.marker.is_start_token]
        return self.arrays.get(name, lambda builder: self._build(builder, keeps_bounds), items=self.tokens, key=key)

    def _build(self, builder: Builder, keeps_bounds: bool) -> None:
        bounds = builder.growing("bounds", np.int64)
        bounds.append([0])
        digest = xxhash.xxh3_64(self.files_digest.encode())
        documents = empty = latest = 0
        bar_options = {"unit": " tokens", "unit_scale": True, "delay": _SECONDS_WITHOUT_A_BAR}
        with console.progress("Finding documents", self.tokens, disable=self.quiet, **bar_options) as progress:
            for number, file_start in enumerate(self.reader.starts[:-1]):
                for ends_in_file in self._ends_in(number):
                    all_ends = ends_in_file + file_start
                    ends = all_ends[np.diff(all_ends, prepend=latest) > 0]
                    documents += len(ends)
                    empty += len(all_ends) - len(ends)
                    digest.update(ends.data)
                    if keeps_bounds:
                        bounds.append(ends)
                    if len(ends):
                        progress.update(ends.item(-1) - latest)
                        latest = ends.item(-1)
        builder.values.update(documents=documents, empty=empty, digest=digest.hexdigest())

    def _ends_in(self, number: int) -> Iterator[np.ndarray]:
        file = self.reader.files[number]
        if file.documents:
            yield from file.documents.ends()
        elif file.tokens:
            if self.marker:
                yield from self._marked_ends(number, self.marker)
            yield np.array([file.tokens])

    def _marked_ends(self, number: int, marker: Marker) -> Iterator[np.ndarray]:
        """Those within the file."""
        file = self.reader.files[number]
        shift = 0 if marker.begins_documents_in(file) else 1
        for start, ids in self.reader.scan(number):
            ends = np.flatnonzero(ids == marker.token_id) + (start + shift)
            yield ends[(ends > 0) & (ends < file.tokens)]
