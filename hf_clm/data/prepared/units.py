"""A unit: the documents of some consecutive input, in one file that any worker can write.

Its body holds the arrays. Then come the checksums of the body's pages, a footer of JSON, and the footer's length and
checksum.
"""

import contextlib
import json
import re
import shutil
import struct
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from types import TracebackType
from typing import IO, Self

import numpy as np
import xxhash

from hf_clm.data.prepared import damage, layout
from hf_clm.data.prepared.endings import EndedDocuments
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.layout import PAGE_BYTES, UnitShape, unit_name
from hf_clm.data.store.documents import Documents
from hf_clm.errors import UserError
from hf_clm.system.types import Json

_TAIL = struct.Struct("<QQ")  # The footer's length and checksum.
_LARGEST_ROW_NUMBER = 2**32 - 1  # A later row is stored as number 0, which stands for none.
_IDS_COPIED_AT_ONCE = 1 << 20
_USUAL_FOOTER_BYTES = 1 << 14
_UNIT_NAME = re.compile(r"\d+/(\d+)\.unit")


@dataclass(frozen=True)
class Footer:
    shape: UnitShape
    pages_digest: str
    notes: Json  # The writer's own.


class UnitWriter:
    """Use it in a `with`. It keeps no tokens in memory, and leaves nothing behind unless `finish` is called."""

    def __init__(self, folder: CorpusFolder, number: int, scratch: Path | None = None) -> None:
        self._folder = folder
        self._number = number
        self._scratch = scratch
        self._tokens = 0
        self._entries = 0
        self._id_type: np.dtype | None = None
        self._labels: IO[bytes] | None = None
        self._given: IO[bytes] | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._cleanup:
            self._staged = self._cleanup.enter_context(self._folder.staging(self._scratch))
            self._file = self._cleanup.enter_context(open(self._staged, "w+b"))
            self._entries_file = self._nameless_file()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._cleanup.close()
        # Another worker has written this unit too, finished the corpus, and removed what was being staged.
        return isinstance(error, FileNotFoundError) and self._is_staged_file(error) and self._is_published()

    def add(self, documents: Documents) -> None:
        if not len(documents.lengths):
            return
        self._id_type = layout.ID_TYPES[documents.ids.dtype.name]
        if documents.labels is not None and self._labels is None:
            self._labels = self._ids_so_far_as_labels(self._id_type)
        self._file.write(np.ascontiguousarray(documents.ids, self._id_type).data)
        if self._labels is not None:
            self._labels.write(np.ascontiguousarray(documents.tokens.labels_or_ids, layout.LABEL_TYPE).data)
        self._entries_file.write(_entries_of(documents).tobytes())
        if isinstance(documents, EndedDocuments):
            self._given = self._given or self._nameless_file()
            self._given.write(documents.given_checksums.astype(layout.CHECKSUM_TYPE).data)
        self._tokens += len(documents.ids)
        self._entries += len(documents.lengths)

    def finish(self, notes: Json) -> None:
        shape = UnitShape(
            tokens=self._tokens,
            entries=self._entries,
            id_bytes=0 if self._id_type is None else self._id_type.itemsize,
            has_labels=self._labels is not None,
            has_given=self._given is not None,
        )
        self._append(self._labels, at=shape.labels_at)
        self._append(self._entries_file, at=shape.entries_at)
        self._append(self._given, at=shape.given_at)
        self._file.seek(0)
        checksums = [layout.page_checksum(self._file.read(PAGE_BYTES)) for _ in range(shape.pages)]
        self._file.write(trailer(self._number, shape, np.array(checksums, layout.CHECKSUM_TYPE), notes))
        self._file.close()
        self._folder.publish(self._staged, unit_name(self._number))

    def _nameless_file(self) -> IO[bytes]:
        return self._cleanup.enter_context(tempfile.TemporaryFile(dir=self._staged.parent))

    def _ids_so_far_as_labels(self, id_type: np.dtype) -> IO[bytes]:
        labels = self._nameless_file()
        self._file.seek(0)
        while ids := self._file.read(_IDS_COPIED_AT_ONCE * id_type.itemsize):
            labels.write(np.frombuffer(ids, id_type).astype(layout.LABEL_TYPE).data)
        return labels

    def _append(self, array_file: IO[bytes] | None, at: int) -> None:
        self._file.write(bytes(at - self._file.tell()))
        if array_file is not None:
            array_file.seek(0)
            shutil.copyfileobj(array_file, self._file)

    def _is_staged_file(self, error: FileNotFoundError) -> bool:
        return str(error.filename).startswith(str(self._staged.parent))

    def _is_published(self) -> bool:
        return self._folder.exists(unit_name(self._number))


def trailer(number: int, shape: UnitShape, page_checksums: np.ndarray, notes: Json) -> bytes:
    """All that follows a unit's body."""
    pages = page_checksums.tobytes()
    stored = {
        "format_version": layout.FORMAT_VERSION,
        "number": number,
        "shape": asdict(shape),
        "pages_digest": layout.digest_of_bytes(pages),
        "notes": notes,
    }
    footer = json.dumps(stored, sort_keys=True).encode()
    return pages + footer + _TAIL.pack(len(footer), xxhash.xxh3_64_intdigest(footer))


def whole_units(folder: CorpusFolder) -> set[int]:
    """A unit gets its name only when it is whole, so one listing tells."""
    return numbers_in(folder.names_under(layout.UNITS))


def numbers_in(names: Iterable[str]) -> set[int]:
    """Of the units among these files of the units' folder."""
    matches = [_UNIT_NAME.fullmatch(name) for name in names]
    return {int(match[1]) for match in matches if match}


def remove_unit(folder: CorpusFolder, number: int) -> None:
    folder.remove(unit_name(number))


def unit_notes(folder: CorpusFolder, number: int) -> Json:
    return read_footer(folder, number).notes


def read_footer(folder: CorpusFolder, number: int) -> Footer:
    name = unit_name(number)
    label = folder.label_of(name)
    try:
        size = folder.size(name)
        end = folder.read_bytes(name, max(0, size - _USUAL_FOOTER_BYTES), size) if size else b""
    except FileNotFoundError:
        raise damage.missing(label) from None
    length, checksum = _TAIL.unpack(end[-_TAIL.size :]) if len(end) >= _TAIL.size else (size, 0)
    footer_at = size - _TAIL.size - length
    if footer_at < 0:
        raise damage.damaged(label, "it is cut off")
    if length + _TAIL.size > len(end):
        end = folder.read_bytes(name, footer_at, size)
    footer = end[-_TAIL.size - length : -_TAIL.size]
    if xxhash.xxh3_64_intdigest(footer) != checksum:
        raise damage.damaged(label, "its footer does not match its checksum")
    stored = json.loads(footer)
    if stored["format_version"] > layout.FORMAT_VERSION:
        raise UserError(f"{label} was written by a later hf-clm. Give all workers the same version.")
    shape = UnitShape(**stored["shape"])
    if stored["number"] != number:
        raise damage.damaged(label, f"it holds unit {stored['number']}")
    if footer_at != shape.body_bytes + shape.pages * layout.CHECKSUM_TYPE.itemsize:
        raise damage.damaged(label, "it has another size than its footer states")
    return Footer(shape, pages_digest=stored["pages_digest"], notes=stored["notes"])


@dataclass(frozen=True)
class UnitIndex:
    """All of a unit but its tokens."""

    shape: UnitShape
    entries: np.ndarray
    given_checksums: np.ndarray | None
    page_checksums: np.ndarray


def read_index(folder: CorpusFolder, number: int) -> UnitIndex:
    name = unit_name(number)
    footer = read_footer(folder, number)
    shape = footer.shape
    first_page = shape.entries_at // PAGE_BYTES
    start = first_page * PAGE_BYTES
    end = shape.body_bytes + shape.pages * layout.CHECKSUM_TYPE.itemsize
    content = memoryview(folder.read_bytes(name, start, end) if end else b"")
    body, pages = content[: shape.body_bytes - start], content[shape.body_bytes - start :]
    if layout.digest_of_bytes(pages) != footer.pages_digest:
        raise damage.damaged(folder.label_of(name), "its checksums have changed")
    page_checksums = np.frombuffer(pages, layout.CHECKSUM_TYPE)
    for offset, checksum in zip(range(0, len(body), PAGE_BYTES), page_checksums[first_page:].tolist(), strict=True):
        if layout.page_checksum(body[offset : offset + PAGE_BYTES]) != checksum:
            raise damage.damaged(folder.label_of(name), "its list of documents does not match its checksum")
    entries = np.frombuffer(body[shape.entries_at - start : shape.given_at - start], layout.ENTRY_TYPE)
    given = np.frombuffer(body[shape.given_at - start :], layout.CHECKSUM_TYPE) if shape.has_given else None
    return UnitIndex(shape, entries=entries, given_checksums=given, page_checksums=page_checksums)


def _entries_of(documents: Documents) -> np.ndarray:
    assert documents.numbers is not None
    entries = np.zeros(len(documents.lengths), layout.ENTRY_TYPE)
    entries["length"] = documents.lengths
    entries["checksum"] = documents.checksums
    entries["number"] = np.where(documents.numbers.values <= _LARGEST_ROW_NUMBER, documents.numbers.values, 0)
    flags = documents.continues * layout.CONTINUES + documents.numbers.are_lines * layout.IS_LINE
    if isinstance(documents, EndedDocuments):
        flags += (documents.given_lengths != documents.lengths) * layout.END_ADDED
        flags += (documents.given_lengths == 0) * layout.ONLY_WITH_END
    entries["flags"] = flags
    return entries
