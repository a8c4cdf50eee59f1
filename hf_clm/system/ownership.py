"""The record that a run keeps in its folder of the files that it wrote there.

The record is a JSON Lines file that only grows. A file is entered with its checksum before it gets its name, so the
record is right after a kill, and a file that someone has since changed or replaced is no longer the run's.
"""

import functools
import io
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from hf_clm.errors import UserError
from hf_clm.system import disk, unrecorded
from hf_clm.system.run_files import MANIFEST, RECORD
from hf_clm.system.types import JsonObject
from hf_clm.system.written import Written

FORMAT_VERSION = 1
_FORMAT = "the files that hf-clm wrote here"
_TRACKER_FOLDERS = ("wandb", "runs")  # wandb and TensorBoard write these themselves, so the record lacks them.
_SIGNS_OF_A_RUN = (RECORD, "ledger.json", "run.json", MANIFEST)
_DEEPEST_NESTING = 3  # of folders between a run folder and a file that the run wrote

_last_parsed = (b"", Written(Path()))  # The start of a record, and what it says.


def read(folder: Path) -> Written:
    """What a run wrote here. A folder of a release that kept no record is judged by its files' content."""
    path = folder / RECORD
    if not os.path.lexists(path):
        return unrecorded.recognise(folder)

    content = path.read_bytes() if path.is_file() else b""
    header = next(_entries(content), {})
    if header.get("format") != _FORMAT:
        raise UserError(f"{path} is not hf-clm's record of its files. Move it away, or choose another output_dir.")
    version = header["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer hf-clm (format {version}). Upgrade hf-clm.")

    # Each save reads the record many times and makes it longer, so only the lines that are new are parsed.
    global _last_parsed
    parsed, written = _last_parsed
    if not content.startswith(parsed):
        parsed, written = b"", Written(folder)
    whole_lines, line_break, last_line = content[len(parsed) :].rpartition(b"\n")
    if line_break:
        written = _extended(written, whole_lines, folder)
        _last_parsed = (parsed + whole_lines + line_break, written)
    return _extended(written, last_line, folder)


def _extended(earlier: Written, lines: bytes, folder: Path) -> Written:
    """`earlier` stays as it is."""
    new = Written(folder, scratch=set(earlier.scratch))
    for entry in _entries(lines):
        new.add(entry.get("files", {}))
        new.scratch.update(entry.get("opened", []))
        new.scratch.difference_update(entry.get("closed", []))
    changed = {name: earlier.checksums.get(name, set()) | checksums for name, checksums in new.checksums.items()}
    return Written(folder, checksums=earlier.checksums | changed, scratch=new.scratch)


def _entries(lines: bytes) -> Iterator[JsonObject]:
    for line in io.BytesIO(lines):
        try:
            entry = json.loads(line)
        except ValueError:  # A kill cut the line short, before the file that it names was written.
            continue
        if isinstance(entry, dict):
            yield entry


# Only RunFolder calls the next four functions, since they write in the run folder.


def ensure_record(folder: Path) -> None:
    """Start the record if there is none, with every file that is recognised as an earlier release's."""
    if (folder / RECORD).exists():
        return
    earlier = read(folder)
    lines: list[JsonObject] = [
        {"format": _FORMAT, "format_version": FORMAT_VERSION},
        {"opened": sorted(earlier.scratch)},
    ]
    for name, checksums in earlier.checksums.items():
        lines += [{"files": {name: checksum}} for checksum in sorted(checksums)]
    folder.mkdir(parents=True, exist_ok=True)
    disk.write_text(folder / RECORD, "\n".join(json.dumps(line) for line in lines))
    disk.sync(folder / RECORD)


def record_files(folder: Path, checksums: Mapping[str, str]) -> None:
    """Enter files, by name, before they are written."""
    _append(folder, {"files": checksums})


def record_scratch_opened(folder: Path, name: str) -> None:
    _append(folder, {"opened": [name]})


def record_scratch_closed(folder: Path, name: str) -> None:
    _append(folder, {"closed": [name]})


def _append(folder: Path, entry: JsonObject) -> None:
    ensure_record(folder)
    with open(folder / RECORD, "a", encoding="utf-8") as file:
        # The line break comes first, so that a line that was cut short cannot spoil this one.
        file.write("\n" + json.dumps(entry))
    disk.sync(folder / RECORD)


def written_by_a_run(path: Path) -> bool:
    """Whether a run in a folder above `path` wrote this file or folder, or one that it lies in."""
    path = path.absolute()
    for entry in (path, *path.parents[:_DEEPEST_NESTING]):
        if entry.name == RECORD:
            return True
        folder = entry.parent
        if not may_hold_a_run(folder):
            continue
        written = _read_through_cache(folder)
        if entry.name in written.scratch:
            return True
        if entry.name in _TRACKER_FOLDERS and written.knows("run.json"):
            return True
        name = path.relative_to(folder).as_posix()
        if written.knows(name) and (path.is_dir() or written.owns(name)):
            return True
    return False


def may_hold_a_run(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in _SIGNS_OF_A_RUN)


def _read_through_cache(folder: Path) -> Written:
    """A corpus may have a million files to ask about, so a folder is read again only when it has changed."""
    record = folder / RECORD
    record_size = record.stat().st_size if record.exists() else 0
    return _read_version(folder, folder.stat().st_mtime_ns, record_size)


@functools.lru_cache(maxsize=16)
def _read_version(folder: Path, modified: int, record_size: int) -> Written:
    """The last two arguments serve only as the cache's key."""
    return read(folder)
