"""Which files in a folder a run wrote, by a record that the run keeps there.

The record is a JSON Lines file that only grows. A file is entered with its checksum before it gets its name, so the
record is right after a kill, and a file that someone has since changed or replaced is no longer the run's.
"""

import functools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from hf_clm.errors import UserError
from hf_clm.system import disk

FORMAT_VERSION = 1
RECORD = "_hf-clm-files.jsonl"
MANIFEST = "manifest.json"
LOGS = ("metrics.jsonl", "samples.jsonl")
STEP_KEY = b'"optimizer_step": '  # in every line of a log
CHECKPOINT = re.compile(r"checkpoint-(0|[1-9]\d*)")
NUMBERED = re.compile(r"(checkpoint|epoch)-(0|[1-9]\d*)")
SCRATCH = re.compile(r"_(partial|replaced|removed)-((checkpoint|epoch)-\d+|model)")
_FORMAT = "the files that hf-clm wrote here"
_TRACKERS = ("wandb", "runs")  # wandb and TensorBoard look after these folders themselves


@dataclass
class Written:
    """The record, as read. Names are relative to `folder`, with forward slashes."""

    folder: Path
    checksums: dict[str, set[str]] = field(default_factory=dict)  # of each content that the run gave a file
    scratch: set[str] = field(default_factory=set)  # folders for work in progress; all in them is the run's

    def add(self, files: Mapping[str, str]) -> None:
        for name, value in files.items():
            self.checksums.setdefault(name, set()).add(value)

    def knows(self, name: str) -> bool:
        """Whether the run ever wrote a file of this name, or into a folder of this name."""
        return name in self.checksums or any(known.startswith(name + "/") for known in self.checksums)

    def owns(self, name: str) -> bool:
        """Whether this file is there, and as the run left it."""
        path = self.folder / name
        if name not in self.checksums or not path.is_file():
            return False
        parts = Path(name).parts
        if any(step.is_symlink() for step in (path, *path.parents[: len(parts) - 1])):
            return False
        # A checkpoint is too large to read at each pruning, and its damaged files are still the run's. So either of
        # two small files vouches for all that the run put there.
        if CHECKPOINT.fullmatch(parts[0]) and parts[-1] != "README.md":
            for witness in (f"{parts[0]}/{MANIFEST}", f"{parts[0]}/trainer_state.json"):
                if self._is_unchanged(witness):
                    return True
        return self._is_unchanged(name) and (name not in LOGS or _holds_only_records(path))

    def _is_unchanged(self, name: str) -> bool:
        path = self.folder / name
        return name in self.checksums and path.is_file() and checksum(path) in self.checksums[name]


def checksum(path: Path) -> str:
    """A log grows, so its first line stands for it."""
    if path.name in LOGS:
        with open(path, "rb") as file:
            return checksum_of(file.readline(1 << 24))
    return disk.file_digest(path)


def _holds_only_records(log: Path) -> bool:
    """A kill may cut the last line short, and a power cut may leave zeros."""
    with open(log, "rb") as file:
        return all(STEP_KEY in line or b"\0" in line or not line.endswith(b"\n") for line in file)


def checksum_of(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def read(folder: Path) -> Written:
    from hf_clm.system.unrecorded import recognise

    path = folder / RECORD
    if not os.path.lexists(path):
        return recognise(folder)
    header, *entries = _lines(path) or [{}]
    if header.get("format") != _FORMAT:
        raise UserError(f"{path} is not hf-clm's record of its files. Move it away, or choose another output_dir.")
    if header["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer hf-clm (format {header['format_version']}). Upgrade hf-clm.")
    written = Written(folder)
    for entry in entries:
        written.add(entry.get("files", {}))
        written.scratch.update(entry.get("opened", []))
        written.scratch.difference_update(entry.get("closed", []))
    return written


def _lines(path: Path) -> list[dict]:
    entries = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            entry = json.loads(line)
        except ValueError:  # a kill cut it short, before the file that it names was written
            continue
        if isinstance(entry, dict):
            entries.append(entry)
    return entries


def enter(
    folder: Path, *, files: Mapping[str, str] | None = None, opened: str | None = None, closed: str | None = None
) -> None:
    """Add files, by name and checksum, or the beginning or end of a scratch folder. Only RunFolder calls this."""
    path = folder / RECORD
    if not path.exists():
        before = read(folder)
        lines: list[dict] = [{"format": _FORMAT, "format_version": FORMAT_VERSION}, {"opened": sorted(before.scratch)}]
        lines += [{"files": {name: value}} for name, values in before.checksums.items() for value in sorted(values)]
        folder.mkdir(parents=True, exist_ok=True)
        disk.write_text(path, "\n".join(map(json.dumps, lines)))
    entry = {"files": files, "opened": opened and [opened], "closed": closed and [closed]}
    with open(path, "a", encoding="utf-8") as file:
        # The line break comes first, so that a line that was cut short cannot spoil this one.
        file.write("\n" + json.dumps({key: value for key, value in entry.items() if value}))
    disk.sync(path)


def written_by_a_run(path: Path) -> bool:
    """Whether the run in the folder above wrote this file or folder, or one that it lies in."""
    path = path.absolute()
    for entry in (path, *path.parents[:3]):
        if entry.name == RECORD:
            return True
        if not _may_hold_a_run(entry.parent):
            continue
        record = entry.parent / RECORD
        written = _read_once(entry.parent, entry.parent.stat().st_mtime_ns, record.exists() and record.stat().st_size)
        if entry.name in written.scratch or (entry.name in _TRACKERS and written.knows("run.json")):
            return True
        name = path.relative_to(entry.parent).as_posix()
        if written.knows(name) and (path.is_dir() or written.owns(name)):
            return True
    return False


@functools.lru_cache(maxsize=16)
def _read_once(folder: Path, modified: int, record_size: int) -> Written:
    """A corpus may have a million files to ask about. The other arguments change when the answer does."""
    return read(folder)


def _may_hold_a_run(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in (RECORD, "ledger.json", "run.json", MANIFEST))
