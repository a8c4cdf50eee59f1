"""Cutting a file into blocks of whole lines."""

from collections.abc import Iterator
from pathlib import Path

from hf_clm.data.reading.opening import TOO_LONG, finish_line, open_utf8, skip_line
from hf_clm.data.reading.rows import Cursor
from hf_clm.errors import UserError


def line_blocks(
    path: Path, size: int, cursor: Cursor, refusal: str | None
) -> Iterator[tuple[bytearray | None, int, Cursor]]:
    """Yield (block, its first line's number, the cursor after it).

    A line past the limit raises an error that ends with `refusal`. Without one, it is a block of None.
    """
    offset, line = cursor or (0, 1)
    with open_utf8(path, offset) as stream:
        while block := bytearray(stream.read(size)):
            last_line, dropped = block.rfind(b"\n") + 1, 0
            if last_line < len(block) and not finish_line(stream, block, last_line):
                if refusal is not None:  # at once, since the line's end may be terabytes away
                    number = line + block.count(b"\n", 0, last_line)
                    raise UserError(f"{path}, line {number}: {TOO_LONG} {refusal}")
                dropped = len(block) - last_line + (0 if block.endswith(b"\n") else skip_line(stream))
                del block[last_line:]
            first, offset, line = line, offset + len(block), line + block.count(b"\n")
            yield block, first, [offset, line]
            if dropped:
                offset, line = offset + dropped, line + 1
                yield None, line - 1, [offset, line]
