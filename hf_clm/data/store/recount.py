"""Completing the account of tokens that the first release stored, without tokenizing again.

That release did not count blank lines, and stopped in silence at what it could not parse in a bz2 or xz file.
"""

import contextlib
import io
import lzma
from collections.abc import Sequence
from pathlib import Path

from hf_clm.data.reading.compression import BZ2, XZ, codec_of, open_bytes
from hf_clm.data.reading.inputs import FileInput, StoredInput
from hf_clm.data.reading.opening import read_errors_named
from hf_clm.data.reading.rows import Reading
from hf_clm.data.store.tally import Tally
from hf_clm.errors import UserError
from hf_clm.system import disk


def uncounted(file: StoredInput, reading: Reading, stored: Sequence[Tally], memo: Path) -> Tally:
    """The rows of `file` that its `stored` tallies lack. The file is read once, and `memo` keeps the answer."""
    if not isinstance(file, FileInput) or all(tally.counts_blank_lines for tally in stored):
        return Tally()
    if not isinstance(file.path, Path):  # That release read no URLs, so it stored a local copy of this file.
        return Tally()
    blank_lines_are_rows = file.format == "csv" or (file.format == "text" and reading.text_split == "line")
    with read_errors_named(file.path):
        may_be_partly_stored = codec_of(file.path) in (BZ2, XZ)
    if not blank_lines_are_rows and not may_be_partly_stored:
        return Tally()

    rows = _remembered_rows(memo)
    if rows is None:
        if may_be_partly_stored:
            _check_wholly_stored(file.path)
        rows = _count_rows(file, reading) if blank_lines_are_rows else 0
        with contextlib.suppress(OSError):  # A read-only store still opens.
            disk.write_json(memo, {"rows": rows})

    rows_counted = sum(tally.documents + tally.skipped.total() for tally in stored)
    lacking = Tally()
    if rows > rows_counted:
        lacking.skipped["empty"] = rows - rows_counted
    return lacking


def _remembered_rows(memo: Path) -> int | None:
    try:
        return disk.read_json(memo)["rows"]
    except (OSError, ValueError, KeyError):
        return None


def _count_rows(file: FileInput, reading: Reading) -> int:
    count = 0
    for chunk in file.chunks(reading, None):
        rows = chunk.parse()
        count += len(rows.numbers) + len(rows.bad) + rows.skipped.total()
    return count


def _check_wholly_stored(path: Path) -> None:
    """Raise if the file is damaged, or holds more than the first release saw, as xz with padding between streams."""
    with read_errors_named(path), open_bytes(path) as stream:
        size = stream.seek(0, io.SEEK_END)  # Reading to the end raises if the file is damaged.
        if codec_of(path) is BZ2:
            return
    with read_errors_named(path), lzma.open(path) as as_first_released:
        size_seen = as_first_released.seek(0, io.SEEK_END)
    if size_seen != size:
        raise UserError(
            f"{path}: an earlier hf-clm stored the tokens of only its first streams. "
            "Set overwrite_cache: true once, to read them all."
        )
