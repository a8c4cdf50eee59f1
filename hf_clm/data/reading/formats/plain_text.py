"""Plain text, where a document is the file, a paragraph or a line."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

from hf_clm.data.reading.cutting import CONTEXT_CHARACTERS, SEAM_SEARCH_CHARACTERS, find_seam, last_seam
from hf_clm.data.reading.formats.lines import line_chunks, line_chunks_within, read_lines
from hf_clm.data.reading.formats.spans import PlacedChunk, Span
from hf_clm.data.reading.opening import MAX_ROW_BYTES, TOO_LONG, finish_line, open_utf8, skip_line
from hf_clm.data.reading.rows import Chunk, Cursor, Fragment, Reading, Rows, parsed_chunk
from hf_clm.data.reading.values import NOT_UTF8
from hf_clm.errors import UserError
from hf_clm.system.urls import DataPath

_DAMAGE = re.compile("[\udc80-\udcff\0]")  # an invalid byte as "surrogateescape" decodes it, or a NUL
_BLANK_LINE = re.compile(rb"\n[ \t\r]*\n")
_BETWEEN_PARAGRAPHS = re.compile(rb"\n[ \t\r\n]*(?:\n|\Z)")
_LEADING_BLANK_LINES = re.compile(rb"[ \t\r\n]*(?:\n|\Z)")
_SEARCH_OVERLAP_BYTES = 256  # A blank line may begin this far back in the lines that were searched before.
_SKIMMED_BYTES = 1 << 20  # how much of one line is read at a time
# A text that begins within a character seems up to three characters longer.
_SHORTEST_CUT_BY_ITS_END = 2 * SEAM_SEARCH_CHARACTERS + 3
_WHOLE_FILE_ADVICE = "Or set text_split: file."


def read(path: DataPath, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    readers = {"file": _read_whole_file, "paragraph": _read_by_paragraph, "line": _read_by_line}
    return readers[reading.text_split](path, reading, cursor)


def read_span(path: DataPath, reading: Reading, span: Span) -> Iterator[PlacedChunk]:
    if reading.text_split == "line":
        return line_chunks_within(path, reading, span, parse=_parse_lines)
    if reading.text_split == "paragraph":
        return _paragraphs_within(path, reading, span)
    return _fragments_within(path, reading, span)


def _read_by_line(path: DataPath, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    return line_chunks(path, reading, cursor, parse=_parse_lines)


def _parse_lines(data: bytearray, first_line: int, reading: Reading) -> Rows:
    rows = Rows(reading)
    # The lines are split as bytes, since a str may take four times the room.
    lines = data.replace(b"\r\n", b"\n").split(b"\n")
    if not lines[-1]:  # What follows the last line break is no line.
        lines.pop()
    for number, line in enumerate(lines, first_line):
        if line.strip(b" \t\r"):
            _add_document(rows, number, line.decode("utf-8", "surrogateescape"))
        else:
            rows.skipped["empty"] += 1
    return rows


def _read_by_paragraph(path: DataPath, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    """The cursor is [byte offset, line number]."""

    def chunk_of(data: bytearray, first_line: int, end: Cursor) -> Chunk:
        return Chunk(partial(_parse_paragraphs, data, first_line, reading), end=end, size=len(data), label=str(path))

    pending = bytearray()  # the last paragraph read, which may go on in the next lines
    pending_line = 0
    pending_end = cursor
    for lines in read_lines(path, cursor, size=reading.chunk_bytes, too_long_advice=_WHOLE_FILE_ADVICE):
        if not pending:
            pending_line = lines.first_line
        search_start = max(0, len(pending) - _SEARCH_OVERLAP_BYTES)
        pending += lines.data
        pending_end = lines.end

        cut = _end_of_last_blank_line(pending, search_start)
        if cut is not None:
            # The whole paragraphs keep the buffer, since they may be too long to copy.
            whole_paragraphs = pending
            pending = pending[cut:]
            del whole_paragraphs[cut:]
            end_offset, _ = lines.end
            next_line = pending_line + whole_paragraphs.count(b"\n")
            yield chunk_of(whole_paragraphs, pending_line, end=[end_offset - len(pending), next_line])
            pending_line = next_line
        if len(pending) > MAX_ROW_BYTES + len(b"\r\n"):
            raise UserError(f"{path}, line {pending_line}: {TOO_LONG} {_WHOLE_FILE_ADVICE}")
    if pending:
        yield chunk_of(pending, pending_line, end=pending_end)


def _paragraphs_within(path: DataPath, reading: Reading, span: Span) -> Iterator[PlacedChunk]:
    """A chunk ends with a blank line, and where that line begins is the position of the next chunk."""
    position = 0
    line = 1
    offset = max(0, span.start - 1)
    with open_utf8(path, offset) as stream:
        if span.start:
            position, offset = _skip_paragraph(stream, offset + skip_line(stream))
        while not span.ends_by(position):
            data = bytearray(stream.read(max(0, span.stop_after(position, reading.chunk_bytes) - offset)))
            blank_line_start = _finish_paragraph(stream, data, path, first_line=line)
            if not data:
                return
            covers = range(offset, offset + len(data))
            lines = range(line, line + data.count(b"\n"))
            make_rows = partial(_parse_paragraphs, data, line, reading)
            chunk = Chunk(make_rows, end=[covers.stop, lines.stop], size=len(data), label=str(path))
            yield PlacedChunk(chunk, position, covers=covers, lines=lines)
            position = offset + blank_line_start
            offset = covers.stop
            line = lines.stop


def _skip_paragraph(stream: BinaryIO, offset: int) -> tuple[int, int]:
    """From the start of a line at `offset`, read past the next blank line. Returns where that begins and ends."""
    line_start = offset
    is_blank = True
    while piece := stream.readline(_SKIMMED_BYTES):
        offset += len(piece)
        is_blank = is_blank and not piece.strip(b" \t\r\n")
        if piece.endswith(b"\n"):
            if is_blank:
                return line_start, offset
            line_start = offset
            is_blank = True
    return offset, offset


def _finish_paragraph(stream: BinaryIO, data: bytearray, path: DataPath, first_line: int) -> int:
    """Add lines to `data`, up to the first blank one that begins after it. Returns where in `data` that begins."""
    paragraph_start = _end_of_last_blank_line(data, 0) or 0
    within_limit = not data or data.endswith(b"\n") or finish_line(stream, data, row_start=paragraph_start)
    while within_limit:
        line_start = len(data)
        within_limit = finish_line(stream, data, row_start=line_start)
        if len(data) == line_start or _LEADING_BLANK_LINES.fullmatch(data, line_start):
            return line_start
        within_limit = within_limit and len(data) - paragraph_start <= MAX_ROW_BYTES + len(b"\r\n")
    long_line = first_line + data.count(b"\n", 0, paragraph_start)
    raise UserError(f"{path}, line {long_line}: {TOO_LONG} {_WHOLE_FILE_ADVICE}")


def _end_of_last_blank_line(data: bytearray, start: int) -> int | None:
    return max((match.end() for match in _BLANK_LINE.finditer(data, start)), default=None)


def _parse_paragraphs(data: bytearray, first_line: int, reading: Reading) -> Rows:
    """Blank lines only separate documents here, so they are not rows."""
    rows = Rows(reading)
    if b"\r" in data:  # `replace` would copy the data even where it changes nothing.
        data = data.replace(b"\r\n", b"\n")
    leading_blank_lines = _LEADING_BLANK_LINES.match(data)
    start = leading_blank_lines.end() if leading_blank_lines else 0
    line = first_line + data.count(b"\n", 0, start)
    while start < len(data):
        gap = _BETWEEN_PARAGRAPHS.search(data, start)
        end = gap.start() if gap else len(data)
        next_start = gap.end() if gap else len(data)
        _add_document(rows, line, str(memoryview(data)[start:end], "utf-8", "surrogateescape"))
        line += data.count(b"\n", start, next_start)
        start = next_start
    return rows


def _add_document(rows: Rows, first_line: int, text: str) -> None:
    if damage := _find_damage(text):
        damaged_line = first_line + text.count("\n", 0, damage.start())
        rows.add_bad(damaged_line, _describe_damage(damage))
    else:
        rows.add_text(first_line, text)


class _FileChunk(NamedTuple):
    chunk: Chunk
    # Whether its last characters alone decided where it is cut, so that it ends there wherever it begins.
    is_cut_by_its_end: bool
    characters: int


def _read_whole_file(path: DataPath, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    """One document, in fragments if it fills several chunks.

    The cursor is [byte offset, line number, the text just ahead of that place].
    """
    return (each.chunk for each in _file_chunks(path, reading, cursor))


def _fragments_within(path: DataPath, reading: Reading, span: Span) -> Iterator[PlacedChunk]:
    """The very fragments that reading from the start gives, since a document's checksum depends on them.

    A fragment's position is where its reading began, a multiple of `chunk_bytes`. Two fragments ahead of the span
    nearly always suffice to fall into step: the first ends at the right cut, and the second gives the right context.
    """
    size = reading.chunk_bytes
    first_position = -(-span.start // size) * size
    if span.ends_by(first_position):
        return
    for run_up_start in (max(0, first_position - 2 * size), 0):
        position = offset = run_up_start
        line = 1
        knows_cut = is_in_step = run_up_start == 0
        for each in _file_chunks(path, reading, [offset, line, " "] if offset else None):
            end_offset, end_line, _ = each.chunk.end
            if position < first_position:
                is_in_step = is_in_step or (knows_cut and each.characters >= CONTEXT_CHARACTERS)
                knows_cut = knows_cut or each.is_cut_by_its_end
            elif not is_in_step:
                break
            else:
                yield PlacedChunk(each.chunk, position, covers=range(offset, end_offset), lines=range(line, end_line))
            position += size
            offset, line = end_offset, end_line
            if span.ends_by(position):
                return
        else:
            return


def _file_chunks(path: DataPath, reading: Reading, cursor: Cursor) -> Iterator[_FileChunk]:
    offset, line, text_before = cursor or (0, 1, "")
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    pending = ""  # decoded, and not yet handed on
    with open_utf8(path, offset) as stream:
        data = stream.read(reading.chunk_bytes)
        if offset and not data:
            return
        is_last = False
        while not is_last:
            next_data = stream.read(reading.chunk_bytes)
            is_last = not next_data
            pending += decoder.decode(data, final=is_last)
            cut = len(pending) if is_last else _end_of_fragment(pending)
            is_cut_by_its_end = _has_seam_near_its_end(pending)
            text = pending[:cut]
            pending = pending[cut:]
            data = next_data

            rows = Rows(reading)
            is_whole_file = offset == 0 and is_last
            first_line = line
            offset += len(text.encode("utf-8", "surrogateescape"))
            line += text.count("\n")

            damaged_lines = _damaged_lines(text, first_line)
            if damaged_lines:
                text = _without_damaged_lines(text)
            text = text.replace("\r\n", "\n")
            if not is_whole_file:
                # Earlier fragments may be stored by now, so such a file loses only its damaged lines.
                rows.bad = damaged_lines
                rows.add_text(first_line, Fragment(text, before=text_before, continues=not is_last))
            elif damaged_lines:
                rows.bad = damaged_lines[:1]
            else:
                rows.add_text(first_line, text)

            # It must not be empty, since that marks a document's first fragment.
            text_before = (text_before + text)[-CONTEXT_CHARACTERS:] or " "
            chunk = parsed_chunk(rows, end=[offset, line, text_before])
            yield _FileChunk(chunk, is_cut_by_its_end=is_cut_by_its_end, characters=len(text))


def _has_seam_near_its_end(text: str) -> bool:
    return len(text) > _SHORTEST_CUT_BY_ITS_END and find_seam(text, len(text) - SEAM_SEARCH_CHARACTERS) is not None


def _end_of_fragment(text: str) -> int:
    cut = last_seam(text)
    splits_line_end = text[cut - 1 : cut + 1] == "\r\n"
    return cut - 1 if splits_line_end else cut


def _find_damage(text: str) -> re.Match[str] | None:
    if text.isascii() and "\0" not in text:  # This is much faster than the search.
        return None
    return _DAMAGE.search(text)


def _describe_damage(damage: re.Match[str]) -> str:
    return "this holds a NUL byte, so it is not text." if damage.group() == "\0" else NOT_UTF8


def _damaged_lines(text: str, first_line: int) -> list[tuple[int, str]]:
    """Each damaged line's number and what is wrong with it, as `Rows.bad` holds them."""
    if not _find_damage(text):
        return []
    damaged_lines = []
    for number, line in enumerate(text.split("\n"), first_line):
        if damage := _DAMAGE.search(line):
            damaged_lines.append((number, _describe_damage(damage)))
    return damaged_lines


def _without_damaged_lines(text: str) -> str:
    return "\n".join(line for line in text.split("\n") if not _DAMAGE.search(line))
