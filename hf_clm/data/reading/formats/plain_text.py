"""Plain text, where a document is the file, a paragraph or a line."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hf_clm.data.reading.cutting import CONTEXT, last_seam
from hf_clm.data.reading.formats.lines import line_blocks
from hf_clm.data.reading.opening import MAX_ROW_BYTES, SKIP_ADVICE, TOO_LONG, open_utf8
from hf_clm.data.reading.rows import NOT_UTF8, Chunk, Cursor, Fragment, Reading, Rows, ready
from hf_clm.errors import UserError

_DAMAGE = re.compile("[\udc80-\udcff\0]")
_BLANK_LINE = re.compile(rb"\n[ \t\r]*\n")
_BETWEEN_PARAGRAPHS = re.compile(rb"\n[ \t\r\n]*(?:\n|\Z)")
_LEADING_BLANK_LINES = re.compile(rb"(?:[ \t\r\n]*(?:\n|\Z))?")
_WHOLE_INSTEAD = "Or set text_split: file."


def read(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    reader = {"file": _whole, "paragraph": _by_paragraph, "line": _by_line}[reading.text_split]
    return reader(path, reading, cursor)


def _by_line(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    refusal = None if reading.skip_bad_rows else SKIP_ADVICE
    for block, line, end in line_blocks(path, reading.chunk_bytes, cursor, refusal):
        yield Chunk(partial(_lines, block, line, reading), end, len(block or b""))


def _lines(block: bytearray | None, first_line: int, reading: Reading) -> Rows:
    rows = Rows(reading)
    if block is None:
        rows.bad.append((first_line, TOO_LONG))
        return rows
    lines = block.replace(b"\r\n", b"\n").split(b"\n")  # as bytes, since a str may take four times the room
    if not lines[-1]:  # what follows the last line break is no line
        lines.pop()
    for number, line in enumerate(lines, first_line):
        if line.strip(b" \t\r"):
            _add(rows, number, line.decode("utf-8", "surrogateescape"))
        else:
            rows.skipped["empty"] += 1
    return rows


def _by_paragraph(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    held, first = bytearray(), 0
    end = cursor
    for block, line, end in line_blocks(path, reading.chunk_bytes, cursor, _WHOLE_INSTEAD):
        # The last paragraph may go on in the next block.
        first, searched = first if held else line, max(0, len(held) - 256)
        held += block or b""
        if cut := max((match.end() for match in _BLANK_LINE.finditer(held, searched)), default=0):
            whole, held = held, held[cut:]
            del whole[cut:]
            after = first + whole.count(b"\n")
            yield Chunk(partial(_paragraphs, whole, first, reading), [end[0] - len(held), after], len(whole))
            first = after
        if len(held) > MAX_ROW_BYTES + len(b"\r\n"):
            raise UserError(f"{path}, line {first}: {TOO_LONG} {_WHOLE_INSTEAD}")
    if held:
        yield Chunk(partial(_paragraphs, held, first, reading), end, len(held))


def _paragraphs(block: bytearray, first_line: int, reading: Reading) -> Rows:
    """Blank lines only separate documents here, so they are not rows."""
    rows = Rows(reading)
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n")
    start = _LEADING_BLANK_LINES.match(block).end()  # type: ignore[union-attr]
    number = first_line + block.count(b"\n", 0, start)
    while start < len(block):
        gap = _BETWEEN_PARAGRAPHS.search(block, start)
        end, following = gap.span() if gap else (len(block), len(block))
        _add(rows, number, str(memoryview(block)[start:end], "utf-8", "surrogateescape"))
        number, start = number + block.count(b"\n", start, following), following
    return rows


def _add(rows: Rows, number: int, text: str) -> None:
    if damage := _first_damage(text):
        rows.bad.append((number + text.count("\n", 0, damage.start()), _why(damage)))
    else:
        rows.add_text(number, text)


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


def _first_damage(text: str) -> re.Match[str] | None:
    return None if text.isascii() and "\0" not in text else _DAMAGE.search(text)


def _why(damage: re.Match[str]) -> str:
    return "this holds a NUL byte, so it is not text." if damage.group() == "\0" else NOT_UTF8


def _damaged_lines(text: str, first_line: int) -> list[tuple[int, str]]:
    if not _first_damage(text):
        return []
    lines = enumerate(text.split("\n"), first_line)
    return [(number, _why(damage)) for number, line in lines if (damage := _DAMAGE.search(line))]
