"""Writing a source's arrays from its units, one unit at a time."""

import contextlib
from pathlib import Path

import numpy as np
import xxhash

from hf_clm.data.prepared import layout
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.manifest import Counts, StoredFile
from hf_clm.data.prepared.units import UnitIndex
from hf_clm.system import disk

_READ_BYTES = 1 << 20


class StagedFiles(contextlib.ExitStack):
    """The files of one folder of the corpus. They grow on a local disk until they are published."""

    def __init__(self, folder: CorpusFolder, subfolder: str, scratch: Path | None) -> None:
        super().__init__()
        self._folder = folder
        self._subfolder = subfolder
        self._scratch = scratch
        self.paths: dict[str, Path] = {}

    def append(self, name: str, content: bytes) -> None:
        is_new = name not in self.paths
        if is_new:
            self.paths[name] = self.enter_context(self._folder.staging(self._scratch))
        with open(self.paths[name], "wb" if is_new else "r+b") as file:
            file.seek(0, 2)
            file.write(content)

    def publish(self) -> dict[str, StoredFile]:
        files = {}
        for name, path in sorted(self.paths.items()):
            files[name] = StoredFile(bytes=path.stat().st_size, digest=disk.file_digest(path))
            self._folder.publish(path, f"{self._subfolder}/{name}")
        return files


class _DocumentArrays:
    def __init__(self, files: StagedFiles, bounds_name: str, checksums_name: str) -> None:
        self._files = files
        self._names = (bounds_name, checksums_name)
        self.documents = 0
        self.tokens = 0
        files.append(bounds_name, np.zeros(1, layout.POSITION_TYPE).tobytes())
        files.append(checksums_name, b"")

    def add(self, ends: np.ndarray, checksums: np.ndarray) -> None:
        if not len(ends):
            return
        bounds_name, checksums_name = self._names
        self._files.append(bounds_name, ends.astype(layout.POSITION_TYPE).tobytes())
        self._files.append(checksums_name, checksums.astype(layout.CHECKSUM_TYPE).tobytes())
        self.documents += len(ends)
        self.tokens = int(ends[-1])

    def counts(self) -> Counts:
        """The digest is that of any corpus with these documents."""
        digest = xxhash.xxh3_64()
        for name in self._names:
            with open(self._files.paths[name], "rb") as file:
                while block := file.read(_READ_BYTES):
                    digest.update(block)
        return Counts(documents=self.documents, tokens=self.tokens, digest=digest.hexdigest())


class IndexWriter:
    def __init__(self, files: StagedFiles, has_given: bool) -> None:
        self._files = files
        self._stored = _DocumentArrays(files, layout.BOUNDS, layout.CHECKSUMS)
        self._given = _DocumentArrays(files, layout.GIVEN_BOUNDS, layout.GIVEN_CHECKSUMS) if has_given else None
        self._position = 0
        self._unfinished_checksum = np.zeros(1, np.uint32)  # Of the entries of a document that is still going on.
        self.has_labels = False
        self.body_bytes = 0
        for name in (layout.UNIT_TABLE, layout.PAGES):
            files.append(name, b"")
        if has_given:
            files.append(layout.GIVEN_STARTS, b"")

    def add(self, number: int, unit: UnitIndex) -> None:
        shape = unit.shape
        row = np.array([(number, shape.tokens, shape.entries, shape.has_labels)], layout.UNIT_TYPE)
        self._files.append(layout.UNIT_TABLE, row.tobytes())
        self._files.append(layout.PAGES, unit.page_checksums.tobytes())
        self.has_labels |= shape.has_labels
        self.body_bytes += shape.body_bytes
        if not shape.entries:
            return
        ends = self._position + np.cumsum(unit.entries["length"], dtype=np.int64)
        self._position = int(ends[-1])
        self._add_stored(unit.entries, ends)
        if self._given is not None:
            assert unit.given_checksums is not None, "rows of ids must come from an EndingEncoder"
            self._add_given(self._given, unit.entries, ends, unit.given_checksums)

    def counts(self) -> Counts:
        assert self._stored.tokens == self._position, "the last document does not end"
        return self._stored.counts()

    def given_counts(self) -> Counts | None:
        return None if self._given is None else self._given.counts()

    def _add_stored(self, entries: np.ndarray, ends: np.ndarray) -> None:
        """A very long document has several entries, and its checksum is the sum of theirs."""
        ends_document = entries["flags"] & layout.CONTINUES == 0
        running_sums = np.cumsum(entries["checksum"], dtype=np.uint32) + self._unfinished_checksum
        sums_at_ends = np.concatenate([np.zeros(1, np.uint32), running_sums[ends_document]])
        self._stored.add(ends[ends_document], np.diff(sums_at_ends))
        self._unfinished_checksum = running_sums[-1:] - sums_at_ends[-1:]

    def _add_given(self, given: _DocumentArrays, entries: np.ndarray, ends: np.ndarray, checksums: np.ndarray) -> None:
        is_given = entries["flags"] & layout.ONLY_WITH_END == 0
        lengths = entries["length"].astype(np.int64)
        given_lengths = lengths - (entries["flags"] & layout.END_ADDED != 0)
        given.add(given.tokens + np.cumsum(given_lengths[is_given]), checksums[is_given])
        starts = (ends - lengths)[is_given]
        self._files.append(layout.GIVEN_STARTS, starts.astype(layout.POSITION_TYPE).tobytes())
