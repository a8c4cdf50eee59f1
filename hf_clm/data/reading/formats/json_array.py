"""A JSON array of rows, or indented objects one after another, read a piece at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from hf_clm.data.reading.formats import long_json
from hf_clm.data.reading.formats.json_checks import RepeatedKey, check_depth, unique_keys
from hf_clm.data.reading.opening import LONG_ROW_BYTES, MAX_ROW_BYTES, TOO_LONG, open_utf8
from hf_clm.data.reading.rows import IDS, MESSAGES, TEXT, TOO_DEEP, Chunk, Cursor, Reading, Rows, ready
from hf_clm.errors import UserError

_GAP = re.compile(r"[\s,]*")
_CUT_OFF = "invalid JSON: the file ends in the middle. Is it cut off?"


def holds(head: bytes) -> bool:
    """Whether a file that starts so is ours, and not one row to a line."""
    return bool(re.match(rb'\[\s*([{"\]]|\Z)|\{[ \t\r]*\n|\[[ \t\r]*\n', head))


def read(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    offset, line, inside = cursor or (0, 1, False)
    repeats: list[str] = []
    columns = (reading.text_column or TEXT, IDS, MESSAGES, "labels")

    def note_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        try:
            return unique_keys([pair for pair in pairs if pair[0] in columns]) | dict(pairs)
        except ValueError as error:
            repeats.append(str(error))
            return {}

    parser = json.JSONDecoder(object_pairs_hook=note_repeats)
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    text, more = "", True
    with open_utf8(path, offset) as stream:
        while more:
            if len(text) > LONG_ROW_BYTES and text[0] in '{["':  # the start of a row, which goes on
                data = bytearray(text.encode("utf-8", "surrogateescape") + decoder.getstate()[0])
                decoder.reset()
                rows, size = _long_row(path, line, data, stream, reading)
                offset, line, text = offset + size, line + data.count(b"\n", 0, size), ""
                inside = inside and all(reason != _CUT_OFF for _, reason in rows.bad)  # it is reported once
                block, data = bytes(data[size:]), bytearray()
                yield ready(rows, [offset, line, inside], size)
                block = block or stream.read(reading.chunk_bytes)
            else:
                block = stream.read(max(reading.chunk_bytes, len(text)))
            more = bool(block)
            text += decoder.decode(block, final=not more)
            rows, at = Rows(reading), 0
            while True:
                start = _GAP.match(text, at).end()  # type: ignore[union-attr]
                line, at = line + text.count("\n", at, start), start
                if at == len(text):
                    break
                if text[at] == "[]"[inside]:
                    inside, at = not inside, at + 1
                    continue
                try:
                    repeats.clear()
                    record, end = parser.raw_decode(text, at)
                    check_depth(record)
                except json.JSONDecodeError as error:
                    if error.pos < len(text) - 16 and not error.msg.startswith("Unterminated"):
                        raise _syntax_error(path, line + text.count("\n", at, error.pos), error.msg) from None
                    if len(text) - at > MAX_ROW_BYTES:
                        raise UserError(f"{path}, line {line}: {TOO_LONG}") from None
                    break
                except (RecursionError, ValueError) as error:
                    raise _unreadable(path, line, error) from None
                if end == len(text) and more:  # a number may go on
                    break
                if repeats:
                    rows.bad.append((line, repeats[0]))
                else:
                    rows.add(line, record)
                line, at = line + text.count("\n", at, end), end
            offset, text = offset + len(text[:at].encode("utf-8", "surrogateescape")), text[at:]
            if not more and (text or inside):
                rows.bad.append((line, _CUT_OFF))
                offset, inside = offset + len(text.encode("utf-8", "surrogateescape")), False
            yield ready(rows, [offset, line, inside])


def _long_row(path: Path, line: int, data: bytearray, stream: BinaryIO, reading: Reading) -> tuple[Rows, int]:
    """Read on into `data` until it holds the row that it starts with. Also gives the row's size."""
    rows, scanner = Rows(reading), long_json.Scanner()
    while (size := scanner.find_end(data)) is None and len(data) <= MAX_ROW_BYTES:
        if not (block := stream.read(LONG_ROW_BYTES)):
            break
        data += block
    if (size or len(data)) > MAX_ROW_BYTES:
        raise UserError(f"{path}, line {line}: {TOO_LONG} If it is not that long, it lacks a closing quote or bracket.")
    size = size or len(data)
    try:
        rows.add(line, long_json.parse(memoryview(data)[:size], reading, errors="surrogateescape"))
    except long_json.InvalidJson as error:
        if not error.cut_off:
            raise _syntax_error(path, line + data.count(b"\n", 0, error.position), str(error)) from None
        rows.bad.append((line, _CUT_OFF))
    except RepeatedKey as error:
        rows.bad.append((line, str(error)))
    except (RecursionError, ValueError) as error:
        raise _unreadable(path, line, error) from None
    return rows, size


def _syntax_error(path: Path, line: int, problem: str) -> UserError:
    return UserError(
        f"{path}, line {line}: invalid JSON: {problem}. Correct it. "
        "skip_bad_rows cannot, since the next row's start is unknown."
    )


def _unreadable(path: Path, line: int, error: Exception) -> UserError:
    reason = TOO_DEEP if isinstance(error, RecursionError) else "a number is too long to read."
    return UserError(f"{path}, line {line}: {reason} Remove the row.")
