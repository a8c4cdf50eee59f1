"""Cutting a file into blocks of whole lines."""

from collections.abc import Iterator
from pathlib import Path

from ..opening import MAX_ROW_BYTES, open_utf8, rest_of_line, skip_line
from ..rows import Cursor


def line_blocks(path: Path, size: int, cursor: Cursor) -> Iterator[tuple[bytes | None, int, Cursor]]:
    """Yield (block, its first line's number, the cursor after it). A line past the limit is a block of None."""
    offset, line = cursor or (0, 1)
    with open_utf8(path, offset) as stream:
        while block := stream.read(size):
            rest = b"" if block.endswith(b"\n") else rest_of_line(stream)
            dropped = 0
            if rest is None:
                whole = block.rfind(b"\n") + 1
                block, dropped = block[:whole], len(block) - whole + MAX_ROW_BYTES + 1
            block += rest or b""
            first, offset, line = line, offset + len(block), line + block.count(b"\n")
            yield block, first, [offset, line]
            if dropped:
                offset, line = offset + dropped + skip_line(stream), line + 1
                yield None, line - 1, [offset, line]
