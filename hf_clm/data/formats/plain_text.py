"""Plain text, where a document is the file, a paragraph or a line."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ...errors import UserError
from ..cutting import CONTEXT, last_seam
from ..opening import MAX_ROW_BYTES, TOO_LONG, open_utf8
from ..rows import NOT_UTF8, Chunk, Cursor, Fragment, Reading, Rows, ready
from .lines import line_blocks

_DAMAGE = re.compile("[\udc80-\udcff\0]")
_BLANK_LINE = re.compile(rb"\n[ \t\r]*\n")


def read(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    if reading.text_split == "file":
        yield from _whole(path, reading, cursor)
        return
    held, first = b"", 0
    end = cursor
    for block, line, end in line_blocks(path, reading.chunk_bytes, cursor):
        if reading.text_split == "line":
            yield Chunk(partial(_split, block, line, reading), end)
            continue
        if block is None or len(held) > MAX_ROW_BYTES:
            raise UserError(f"{path}, line {first if held else line}: {TOO_LONG} Or set text_split: file.")
        # The last paragraph may go on in the next block.
        first, searched, held = first if held else line, max(0, len(held) - 256), held + block
        if cut := max((match.end() for match in _BLANK_LINE.finditer(held, searched)), default=0):
            block, held = held[:cut], held[cut:]
            after = first + block.count(b"\n")
            yield Chunk(partial(_split, block, first, reading), [end[0] - len(held), after])
            first = after
    if held:
        yield Chunk(partial(_split, held, first, reading), end)


def _split(block: bytes | None, first_line: int, reading: Reading) -> Rows:
    """Blank lines only separate documents here, so they are not rows."""
    rows = Rows(reading)
    if block is None:
        rows.bad.append((first_line, TOO_LONG))
        return rows
    documents: list[tuple[int, list[str]]] = []
    joins = False
    for number, line in enumerate(_unix(block.decode("utf-8", "surrogateescape")).split("\n"), first_line):
        blank = not line.strip(" \t\r")
        if not blank and joins:
            documents[-1][1].append(line)
        elif not blank:
            documents.append((number, [line]))
        joins = not blank and reading.text_split == "paragraph"
    for number, lines in documents:
        text = "\n".join(lines)
        if damaged := _damaged_lines(text, number):
            rows.bad.append(damaged[0])
        else:
            rows.add_text(number, text)
    return rows


def _whole(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    offset, line, before = cursor or (0, 1, "")
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    held = ""
    with open_utf8(path, offset) as stream:
        block = stream.read(reading.chunk_bytes)
        while block or not offset:
            following = stream.read(reading.chunk_bytes)
            held += decoder.decode(block, final=not following)
            cut = last_seam(held) if following else len(held)
            cut -= held[cut - 1 : cut + 1] == "\r\n"
            text, held, block = held[:cut], held[cut:], following
            rows, alone = Rows(reading), not offset and not following
            offset += len(text.encode("utf-8", "surrogateescape"))
            damaged, first, line = _damaged_lines(text, line), line, line + text.count("\n")
            # A file in several chunks is partly stored by now, so it loses only its damaged lines.
            rows.bad = damaged[:1] if alone else damaged
            if damaged:
                text = "\n".join(part for part in text.split("\n") if not _DAMAGE.search(part))
            text = _unix(text)
            if not (damaged and alone):
                rows.add_text(first, text if alone else Fragment(text, before, bool(following)))
            before = (before + text)[-CONTEXT:] or " "
            yield ready(rows, [offset, line, before])
            if not following:
                return


def _unix(text: str) -> str:
    return text.replace("\r\n", "\n")


def _damaged_lines(text: str, first_line: int) -> list[tuple[int, str]]:
    if ("\0" not in text and text.isascii()) or not _DAMAGE.search(text):
        return []
    return [
        (number, "this holds a NUL byte, so it is not text." if match.group() == "\0" else NOT_UTF8)
        for number, line in enumerate(text.split("\n"), first_line)
        if (match := _DAMAGE.search(line))
    ]
