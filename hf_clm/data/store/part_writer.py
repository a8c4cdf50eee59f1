"""Writing one file of a token store. It gets its name, and then its index, only when it is whole."""

import time
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa

from hf_clm.data.store import part_format
from hf_clm.data.store.documents import Documents
from hf_clm.data.store.index import Index, Piece, remove_part
from hf_clm.system import disk

_BATCH_TOKENS = 1 << 20


def remove_unfinished_parts(folder: Path, job: str) -> None:
    """Remove what a killed process left of the same job. The caller holds the job's lock."""
    for path in folder.glob(f"_{job}-*"):
        path.unlink()


class PartWriter:
    """`job` is a digest of the inputs that are being tokenized."""

    def __init__(self, folder: Path, job: str) -> None:
        self.opened_at = time.monotonic()
        self.tokens = 0
        self._rows = 0
        self._folder = folder
        self._unique_suffix = uuid.uuid4().hex[:8]
        self._unfinished_path = folder / f"_{job}-{self._unique_suffix}"
        self._pieces: list[Piece] = []
        self._unwritten: list[Documents] = []
        self._tokens_written = 0
        self._stream: pa.ipc.RecordBatchStreamWriter | None = None

    def add(self, piece: Piece, documents: Documents) -> None:
        """The writer takes the piece over. It sets its `first_row`, or merges it with the piece before."""
        if self._pieces and self._pieces[-1].input == piece.input:
            previous = self._pieces[-1]
            previous.end = piece.end
            previous.complete = piece.complete
            previous.rows += piece.rows
            previous.tally.add(piece.tally)
        else:
            piece.first_row = self._rows
            self._pieces.append(piece)
        self._unwritten.append(documents)
        self._rows += len(documents.lengths)
        self.tokens += len(documents.ids)
        if self.tokens - self._tokens_written >= _BATCH_TOKENS:
            self._write_batch()

    def finish(self) -> None:
        if self._unwritten:
            self._write_batch()
        if self._stream is None:  # Nothing was added.
            return
        self._stream.close()
        self._stream = None
        disk.sync(self._unfinished_path)
        page_checksums = _page_checksums(self._unfinished_path)
        # The time in the name sorts the parts by age.
        part = self._folder / f"part-{time.time_ns()}-{self._unique_suffix}.arrow"
        self._unfinished_path.replace(part)
        try:
            Index(size=part.stat().st_size, pieces=self._pieces, page_checksums=page_checksums).write(part)
        except OSError:
            # The disk may be full, and a part without an index would only take up room.
            remove_part(part)
            raise

    def discard(self) -> None:
        """Remove the file, unless it has been finished."""
        self._stream = None
        self._unfinished_path.unlink(missing_ok=True)

    def _write_batch(self) -> None:
        batch = part_format.to_batch(Documents.join(self._unwritten))
        if self._stream is None:
            self._stream = pa.ipc.new_stream(str(self._unfinished_path), batch.schema)
        self._stream.write_batch(batch)
        self._unwritten = []
        self._tokens_written = self.tokens


def _page_checksums(path: Path) -> np.ndarray:
    checksums = []
    with open(path, "rb") as file:
        while page := file.read(part_format.PAGE_BYTES):
            checksums.append(part_format.page_checksum(page))
    return np.array(checksums, part_format.PAGE_CHECKSUM_TYPE)
