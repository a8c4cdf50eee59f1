"""The cache as a list of entries, each a folder that can be made again, and removing those that nobody uses."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hf_clm.data.store import usage


class _Kind(NamedTuple):
    title: str
    files: str  # A pattern for the names that hf-clm writes there, beside its temporary ones.


# By the folder that holds the entries.
_KINDS = {
    "tokens-v1": _Kind("token store", r"part-\d+-\w+\.(arrow|json)|(store|recount-.+|chats-.+)\.json"),
    "arrays-v1": _Kind("arrays", r"[a-z_-]+|arrays\.json"),
    "remote-v1": _Kind("remote cache", r"tally\.json|[0-9a-f-]+"),
    "downloads-v1": _Kind("download", r"copy-.+"),
    "uploads-v1": _Kind("upload", r"[0-9a-f]+"),
}
_TEMPORARY_FILES = r"_.+|.+\.lock|\.nfs.+"
_ENTRY_NAME = re.compile("[0-9a-f]{16,}")
_BEING_REMOVED = "_removed-"


@dataclass(frozen=True)
class Entry:
    folder: Path
    kind: str
    size: int
    last_used: float  # As time.time() gives it.
    purposes: list[str]
    user: str | None  # A living process that uses it.
    foreign: Path | None  # Something that hf-clm did not put there.

    @property
    def name(self) -> str:
        return self.folder.name


class Kept(Exception):
    """An entry must not be removed. The message says why."""


def entries(cache: Path) -> list[Entry]:
    """The one that was used last comes first."""
    users = usage.users(cache)
    found = []
    for kind_folder, kind in _KINDS.items():
        for folder in (cache / kind_folder).glob("*"):
            if _ENTRY_NAME.fullmatch(folder.name) and folder.is_dir():
                with contextlib.suppress(FileNotFoundError):  # Somebody has just removed it.
                    found.append(_entry(cache, folder, kind, user=users.get(folder)))
    return sorted(found, key=lambda entry: entry.last_used, reverse=True)


def remove(cache: Path, entry: Entry) -> None:
    """It is renamed first, so no run ever sees half an entry, or waits for a large one to be deleted."""
    if entry.foreign:
        raise Kept(f"hf-clm did not write {entry.foreign}. Move that away, or delete the entry yourself")
    aside = entry.folder.with_name(_BEING_REMOVED + entry.name)
    with usage.gate(cache):
        user = usage.user_of(cache, entry.folder) or _writer_of(entry.folder)
        if user:
            raise Kept(f"it is in use by {user}")
        entry.folder.rename(aside)
        usage.forget(cache, entry.folder)
    shutil.rmtree(aside)


def finish_removals(cache: Path) -> None:
    """Delete what is left of entries whose removal was killed."""
    for kind_folder in _KINDS:
        for folder in (cache / kind_folder).glob(f"{_BEING_REMOVED}*"):
            if _ENTRY_NAME.fullmatch(folder.name.removeprefix(_BEING_REMOVED)):
                shutil.rmtree(folder, ignore_errors=True)


def _entry(cache: Path, folder: Path, kind: _Kind, user: str | None) -> Entry:
    own_names = re.compile(f"{kind.files}|{_TEMPORARY_FILES}")
    size = 0
    foreign = folder if folder.is_symlink() else None
    for file in _files_below(folder):
        with contextlib.suppress(FileNotFoundError):  # The entry may be in use.
            size += _bytes_on_disk(file.lstat())
        if not own_names.fullmatch(file.name):
            foreign = foreign or file
    return Entry(
        folder=folder,
        kind=kind.title,
        size=size,
        last_used=folder.stat().st_mtime,
        purposes=usage.purposes(cache, folder),
        user=user,
        foreign=foreign,
    )


def _files_below(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names)


def _bytes_on_disk(status: os.stat_result) -> int:
    """A sparse file takes less than its size."""
    blocks = getattr(status, "st_blocks", None)  # Windows does not tell.
    return status.st_size if blocks is None else min(status.st_size, blocks * 512)


def _writer_of(folder: Path) -> str | None:
    """An earlier release takes no lease, but it holds a lock while it fills a token store."""
    if any(usage.is_locked(lock) for lock in folder.glob("*.lock")):
        return "a process that is writing to it"
    return None
