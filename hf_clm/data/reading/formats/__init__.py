"""The file formats, one module to each. A format's reader takes (path, reading, cursor) and yields chunks of rows."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from hf_clm.data.reading.compression import COMPRESSED_SUFFIXES, open_bytes
from hf_clm.data.reading.formats import columnar, delimited, json_lines, plain_text
from hf_clm.data.reading.opening import HEAD_BYTES, open_utf8, read_errors_named
from hf_clm.data.reading.rows import Chunk, Cursor, Reading
from hf_clm.errors import UserError
from hf_clm.system.urls import DataPath

# A format's name enters the fingerprint by which the token store knows a file.
READERS: dict[str, Callable[[DataPath, Reading, Cursor], Iterator[Chunk]]] = {
    "json": json_lines.read,
    "text": plain_text.read,
    "csv": delimited.read,
    "parquet": columnar.read_parquet,
    "arrow": columnar.read_arrow,
}
SUFFIXES = {
    "json": (".json", ".jsonl", ".ndjson", ".jsonlines"),
    "text": (".txt", ".text", ".md", ".rst"),
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
}


def format_of(path: DataPath) -> str:
    return format_by_name(path) or _format_by_content(path)


def format_by_name(path: DataPath) -> str | None:
    name = Path(path.name.lower())
    if name.suffix in COMPRESSED_SUFFIXES:
        name = Path(name.stem)
    for file_format, suffixes in SUFFIXES.items():
        if name.suffix in suffixes:
            return file_format
    return None


def _format_by_content(path: DataPath) -> str:
    with read_errors_named(path), open_bytes(path) as stream:
        raw_head = stream.read(HEAD_BYTES)
    if raw_head.startswith(b"PAR1") and b"\0" in raw_head:
        return "parquet"
    with open_utf8(path) as stream:
        head = stream.read(HEAD_BYTES)
    if b"\0" in head:
        raise UserError(f"{path} is not text, JSON, CSV, Parquet or Arrow. Unpack or convert it, or leave it out.")
    return "json" if _starts_with_json_rows(head.lstrip()) else "text"


def _starts_with_json_rows(head: bytes) -> bool:
    first_line, _, _ = head.partition(b"\n")
    try:
        first_value = json.loads(first_line)
    except (ValueError, RecursionError):
        # The first row may be longer than the head, or go on in the next line.
        return head.startswith((b'{"', b'[{"'))
    return isinstance(first_value, dict) or head.startswith(b"[{")
