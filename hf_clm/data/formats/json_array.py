"""A JSON array of rows, or indented objects one after another, read a piece at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import UserError
from ..opening import MAX_ROW_BYTES, TOO_LONG, open_utf8
from ..rows import IDS, MAX_NESTING, TOO_DEEP, Chunk, Cursor, Reading, Rows, ready

_GAP = re.compile(r"[\s,]*")
_COLUMNS = ("text", IDS, "messages", "labels")


def holds(head: bytes) -> bool:
    """Whether a file that starts so is ours, and not one row to a line."""
    return bool(re.match(rb'\[\s*([{"\]]|\Z)|\{[ \t\r]*\n|\[[ \t\r]*\n', head))


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(record, key=keys.count)!r} occurs twice, so one value would be lost.")
    return record


def check_depth(value: Any, depth: int = 1) -> None:
    if depth > MAX_NESTING:
        raise RecursionError
    if isinstance(value, dict | list):
        if isinstance(value, list) and value and type(value[0]) is int:
            return
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, dict | list):
                check_depth(item, depth + 1)


def read(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
    offset, line, inside = cursor or (0, 1, False)
    repeats: list[str] = []

    def note_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        try:
            return unique_keys([pair for pair in pairs if pair[0] in _COLUMNS]) | dict(pairs)
        except ValueError as error:
            repeats.append(str(error))
            return {}

    parser = json.JSONDecoder(object_pairs_hook=note_repeats)
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    text, more = "", True
    with open_utf8(path, offset) as stream:
        while more:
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
                        where = line + text.count("\n", at, error.pos)
                        raise UserError(
                            f"{path}, line {where}: invalid JSON: {error.msg}. Correct it. "
                            "skip_bad_rows cannot, since the next row's start is unknown."
                        ) from None
                    if len(text) - at > MAX_ROW_BYTES:
                        raise UserError(f"{path}, line {line}: {TOO_LONG}") from None
                    break
                except (RecursionError, ValueError) as error:
                    reason = TOO_DEEP if isinstance(error, RecursionError) else "a number is too long to read."
                    raise UserError(f"{path}, line {line}: {reason} Remove the row.") from None
                if end == len(text) and more:  # a number may go on
                    break
                if repeats:
                    rows.bad.append((line, repeats[0]))
                else:
                    rows.add(line, record)
                line, at = line + text.count("\n", at, end), end
            offset, text = offset + len(text[:at].encode("utf-8", "surrogateescape")), text[at:]
            if not more and (text or inside):
                rows.bad.append((line, "invalid JSON: the file ends in the middle. Is it cut off?"))
                offset, inside = offset + len(text.encode("utf-8", "surrogateescape")), False
            yield ready(rows, [offset, line, inside])
