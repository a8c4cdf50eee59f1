"""One module to a format. Each has `read(path, reading, cursor)`, which yields chunks of rows."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from hf_clm.data.reading.compression import COMPRESSED, open_bytes
from hf_clm.data.reading.formats import columnar, delimited, json_lines, plain_text
from hf_clm.data.reading.opening import open_utf8, readable
from hf_clm.data.reading.rows import Chunk, Cursor, Reading
from hf_clm.errors import UserError

READERS: dict[str, Callable[[Path, Reading, Cursor], Iterator[Chunk]]] = {
    "json": json_lines.read,
    "text": plain_text.read,
    "csv": delimited.read,
    "parquet": columnar.read_parquet,
    "arrow": columnar.read_arrow,
}
SUFFIXES = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
}


def named_format(path: Path) -> str | None:
    name = Path(path.name.lower())
    return SUFFIXES.get(Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix)


def format_of(path: Path) -> str:
    """The format that the name gives, or else the content."""
    if named := named_format(path):
        return named
    with readable(path), open_bytes(path) as stream:
        raw = stream.read(1 << 16)
    if raw.startswith(b"PAR1") and b"\0" in raw:
        return "parquet"
    with open_utf8(path) as stream:
        head = stream.read(1 << 16)
    if b"\0" in head:
        raise UserError(f"{path} is not text, JSON, CSV, Parquet or Arrow. Unpack or convert it, or leave it out.")
    try:
        first = json.loads(head.lstrip().partition(b"\n")[0])
    except (ValueError, RecursionError):
        return "json" if head.lstrip().startswith((b'{"', b'[{"')) else "text"
    return "json" if isinstance(first, dict) or head.lstrip().startswith(b"[{") else "text"
