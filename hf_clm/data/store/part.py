"""Opening one file of a token store as a table, and verifying it page by page."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from hf_clm.data.store import part_format
from hf_clm.data.store.index import Damaged, Index, Piece, mark_damaged
from hf_clm.errors import RunError, first_line

_INDEX_DIFFERS = "its index does not match its tokens"
_MOST_ROWS_AT_ONCE = 1 << 17


class Part:
    """A part in mapped memory. Opening it verifies all but its ids and labels."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._index = Index.read(path)
        self.size = self._index.size
        try:
            with pa.memory_map(str(path)) as file:
                self._buffer = file.read_buffer()
            self.address: int = self._buffer.address
            self._bytes = memoryview(self._buffer)
            self._table = pa.ipc.open_stream(self._buffer).read_all()
            self._table.validate()
            if self._index.page_checksums is None:
                self.page_checksums = self._add_page_checksums()
            else:
                self.page_checksums = self._index.page_checksums
            self._is_page_verified = bytearray(len(self.page_checksums))
            self._verify_all_but_tokens()
        except (OSError, pa.ArrowException, ValueError, LookupError, TypeError, AttributeError) as error:
            raise Damaged(f"it cannot be read: {first_line(error)}") from error

    def batches(self, first_row: int, end_row: int) -> Iterator[pa.RecordBatch]:
        for batch in self._table.slice(first_row, end_row - first_row).to_batches(_MOST_ROWS_AT_ONCE):
            if len(batch):
                yield batch

    def _verify(self, start: int, end: int) -> None:
        """Verify the pages that hold these bytes, unless that has been done."""
        for page in range(start // part_format.PAGE_BYTES, part_format.pages_in(end)):
            if not self._is_page_verified[page]:
                verify_page(page, self._page(page), self.page_checksums.item(page))
                self._is_page_verified[page] = True

    def _page(self, page: int) -> memoryview:
        start = page * part_format.PAGE_BYTES
        return self._bytes[start : start + part_format.PAGE_BYTES]

    def _verify_all_but_tokens(self) -> None:
        """Verify the gaps between the buffers of tokens, which hold Arrow's headers and the other columns."""
        gap_start = 0
        for batch in self._table.to_batches():
            for column in part_format.TOKEN_COLUMNS:
                _validity, tokens = batch[column].values.buffers()
                if tokens is not None and tokens.size:
                    tokens_start = tokens.address - self.address
                    self._verify(gap_start, tokens_start)
                    gap_start = tokens_start + tokens.size
        self._verify(gap_start, self.size)

    def _add_page_checksums(self) -> np.ndarray:
        """The first release stored none. We verify its part by its documents' checksums and counts, and add them."""
        self._table.validate(full=True)
        next_row = 0
        for piece in self._index.pieces:
            self._verify_piece(piece, expected_first_row=next_row)
            next_row += piece.rows
        if next_row != len(self._table):
            raise Damaged(_INDEX_DIFFERS)
        pages = range(part_format.pages_in(self.size))
        checksums = [part_format.page_checksum(self._page(page)) for page in pages]
        self._index.page_checksums = np.array(checksums, part_format.PAGE_CHECKSUM_TYPE)
        with contextlib.suppress(OSError):  # A read-only store is verified in this way whenever it is opened.
            self._index.write(self.path)
        return self._index.page_checksums

    def _verify_piece(self, piece: Piece, expected_first_row: int) -> None:
        if piece.first_row != expected_first_row:
            raise Damaged(_INDEX_DIFFERS)
        documents = 0
        tokens = 0
        largest_id = -1
        for batch in map(part_format.from_batch, self.batches(piece.first_row, piece.end_row)):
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


def verify_page(page: int, content: memoryview, checksum: int) -> None:
    if part_format.page_checksum(content) != checksum:
        first = page * part_format.PAGE_BYTES
        raise Damaged(f"its bytes {first:,} to {first + len(content) - 1:,} do not match their checksum")


def report(part: Path, damage: Damaged) -> RunError:
    """Mark the part for the next start to make again. The other ranks would time out if this one did so itself."""
    try:
        mark_damaged(part, damage)
        fix = "Run the same command again"
    except OSError:
        fix = "Remove it, or set another cache_dir, and run the same command again"
    return RunError(
        f"the token store's {part} is damaged: {damage}. "
        f"{fix}: the part is made anew from its source, and the run continues."
    )
