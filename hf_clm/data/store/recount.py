"""Completing the account of tokens that an earlier release stored, without tokenizing again.

That release did not count blank lines, and stopped in silence at what it could not parse in a bz2 or xz file.
"""

import contextlib
import io
import lzma
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hf_clm.data.reading.compression import BZ2, XZ, codec_of, open_bytes
from hf_clm.data.reading.inputs import FileInput, StoredInput
from hf_clm.data.reading.opening import readable
from hf_clm.data.reading.rows import Reading
from hf_clm.data.store.documents import Tally
from hf_clm.errors import UserError
from hf_clm.system import disk


def uncounted(source: StoredInput, reading: Reading, stored: Sequence[Tally], memo: Path) -> Tally:
    """The rows of `source` that its `stored` tallies lack. The file is read once, and `memo` keeps the answer."""
    if not isinstance(source, FileInput) or all(tally.counts_blank_lines for tally in stored):
        return Tally()
    has_blank_rows = source.format == "csv" or (source.format == "text" and reading.text_split == "line")
    with readable(source.path):
        may_be_partial = codec_of(source.path) in (BZ2, XZ)
    if not has_blank_rows and not may_be_partial:
        return Tally()
    with contextlib.suppress(OSError, ValueError, KeyError):
        rows = disk.read_json(memo)["rows"]
        return _lacking(rows, stored)
    if may_be_partial:
        _check_whole(source.path)
    rows = _count_rows(source, reading) if has_blank_rows else 0
    with contextlib.suppress(OSError):  # a read-only store still opens
        disk.write_json(memo, {"rows": rows})
    return _lacking(rows, stored)


def _lacking(rows: int, stored: Sequence[Tally]) -> Tally:
    counted = sum(tally.documents + tally.skipped.total() for tally in stored)
    return Tally(skipped=+Counter(empty=rows - counted))


def _count_rows(source: FileInput, reading: Reading) -> int:
    parsed = (chunk.parse() for chunk in source.chunks(reading, None))
    return sum(len(rows.numbers) + len(rows.bad) + rows.skipped.total() for rows in parsed)


def _check_whole(path: Path) -> None:
    """Raise if the file is damaged, or holds more than the earlier reader saw, as xz with padding between streams."""
    with readable(path), open_bytes(path) as stream:
        size = stream.seek(0, io.SEEK_END)
        if codec_of(path) is BZ2:
            return
    with readable(path), lzma.open(path) as earlier:
        whole = earlier.seek(0, io.SEEK_END) == size
    if not whole:
        raise UserError(
            f"{path}: an earlier hf-clm stored the tokens of only its first streams. "
            "Set overwrite_cache: true once, to read them all."
        )
