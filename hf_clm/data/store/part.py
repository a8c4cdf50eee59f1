"""Opening one file of a token store, and verifying it page by page."""

import contextlib
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hf_clm.data.store import part_format
from hf_clm.data.store.documents import Documents
from hf_clm.data.store.index import Damaged, Index, Piece
from hf_clm.errors import first_line

_INDEX_DIFFERS = "its index does not match its tokens"


class _FileStamp(NamedTuple):
    """It changes whenever the file is written to."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> "_FileStamp":
        status = path.stat()
        return cls(
            inode=status.st_ino, size=status.st_size, modified_ns=status.st_mtime_ns, changed_ns=status.st_ctime_ns
        )


class Part:
    """A part in mapped memory. Opening it verifies all but its ids and labels, which `verify` does page by page."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._index = Index.read(path)
        self.size = self._index.size
        try:
            self._stamp: _FileStamp | None = _FileStamp.of(path)
            with pa.memory_map(str(path)) as file:
                self._buffer = file.read_buffer()
            self.address: int = self._buffer.address
            self._bytes = memoryview(self._buffer)
            self._table = pa.ipc.open_stream(self._buffer).read_all()
            self._table.validate()
            if self._index.page_checksums is None:
                self._page_checksums = self._add_page_checksums()
            else:
                self._page_checksums = self._index.page_checksums
            self._is_page_verified = bytearray(len(self._page_checksums))
            self._verify_all_but_tokens()
        except (OSError, pa.ArrowException, ValueError, LookupError, TypeError, AttributeError) as error:
            raise Damaged(f"it cannot be read: {first_line(error)}") from error

    @property
    def verified(self) -> bool:
        return False not in self._is_page_verified

    def documents(self, first_row: int, end_row: int) -> list[Documents]:
        batches = self._table.slice(first_row, end_row - first_row).to_batches()
        return [part_format.from_batch(batch) for batch in batches if len(batch)]

    def verify(self, start: int, end: int) -> None:
        """Verify the pages that hold these bytes, unless that has been done."""
        first_page = start // part_format.PAGE_BYTES
        end_page = math.ceil(end / part_format.PAGE_BYTES)
        for page in range(first_page, end_page):
            if not self._is_page_verified[page]:
                self._verify_page(page)
                self._is_page_verified[page] = True

    def notice_changes(self) -> None:
        """If the file has been written to, verify again all that may have been read from it."""
        try:
            stamp = _FileStamp.of(self.path)
        except OSError:
            stamp = None  # The file has been removed, which its mapped memory outlives.
        if stamp == self._stamp:
            return
        if stamp is not None and stamp.size < self.size:
            # Touching the pages that are lost would kill the process.
            raise Damaged(f"it has {stamp.size} bytes, and not {self.size}")
        for page, is_verified in enumerate(self._is_page_verified):
            if is_verified:
                self._verify_page(page)
        self._stamp = stamp

    def _page(self, page: int) -> memoryview:
        start = page * part_format.PAGE_BYTES
        return self._bytes[start : start + part_format.PAGE_BYTES]

    def _verify_page(self, page: int) -> None:
        content = self._page(page)
        if part_format.page_checksum(content) != self._page_checksums[page]:
            first = page * part_format.PAGE_BYTES
            last = first + len(content) - 1
            raise Damaged(f"its bytes {first:,} to {last:,} do not match their checksum")

    def _verify_all_but_tokens(self) -> None:
        """Verify the gaps between the buffers of tokens, which hold Arrow's headers and the other columns."""
        gap_start = 0
        for batch in self._table.to_batches():
            for column in part_format.TOKEN_COLUMNS:
                _validity, tokens = batch[column].values.buffers()
                if tokens is not None and tokens.size:
                    tokens_start = tokens.address - self.address
                    self.verify(gap_start, tokens_start)
                    gap_start = tokens_start + tokens.size
        self.verify(gap_start, self.size)

    def _add_page_checksums(self) -> np.ndarray:
        """The first release stored none. We verify its part by its documents' checksums and counts, and add them."""
        self._table.validate(full=True)
        next_row = 0
        for piece in self._index.pieces:
            self._verify_piece(piece, expected_first_row=next_row)
            next_row += piece.rows
        if next_row != len(self._table):
            raise Damaged(_INDEX_DIFFERS)
        pages = range(math.ceil(self.size / part_format.PAGE_BYTES))
        checksums = [part_format.page_checksum(self._page(page)) for page in pages]
        self._index.page_checksums = np.array(checksums, part_format.PAGE_CHECKSUM_TYPE)
        with contextlib.suppress(OSError):  # A read-only store is verified in this way at every start.
            self._index.write(self.path)
        return self._index.page_checksums

    def _verify_piece(self, piece: Piece, expected_first_row: int) -> None:
        if piece.first_row != expected_first_row:
            raise Damaged(_INDEX_DIFFERS)
        documents = 0
        tokens = 0
        largest_id = -1
        for batch in self.documents(expected_first_row, expected_first_row + piece.rows):
            if not np.array_equal(batch.computed_checksums(), batch.checksums):
                raise Damaged("its tokens do not match their checksums")
            documents += batch.count
            tokens += len(batch.ids)
            for values in (batch.ids, batch.labels):
                if values is not None and len(values):
                    largest_id = max(largest_id, int(values.max()))
        tally = piece.tally
        if documents != tally.documents or tokens != tally.tokens or largest_id != tally.largest_id:
            raise Damaged(_INDEX_DIFFERS)
