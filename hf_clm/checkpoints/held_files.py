"""Keeping the files of a checkpoint readable while the run that owns it may prune it."""

import os
import shutil
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from hf_clm.system import open_file_limit

_COPIED_AT_ONCE = 2**24  # bytes


class HeldFiles:
    """The system keeps an open file's content after its name has gone. Nothing is written to `folder`."""

    def __init__(self, folder: Path, names: Sequence[str] | None = None) -> None:
        """Without `names` it holds every file."""
        self._descriptors: dict[str, int] = {}
        self.release = weakref.finalize(self, _close_all, self._descriptors)
        if names is None:
            paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        else:
            paths = [folder / name for name in names]
        open_file_limit.make_room_for(len(paths))  # ZeRO-3 writes three files for each rank.
        for path in paths:
            self._descriptors[path.relative_to(folder).as_posix()] = os.open(path, os.O_RDONLY)

    def __enter__(self) -> "HeldFiles":
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    @property
    def names(self) -> list[str]:
        """There are none after `release`."""
        return list(self._descriptors)

    def open(self, name: str) -> BinaryIO:
        """Closing it leaves the file held."""
        os.lseek(self._descriptors[name], 0, os.SEEK_SET)
        return open(self._descriptors[name], "rb", closefd=False)

    def copy(self, name: str, destination: Path) -> None:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with self.open(name) as source, open(destination, "wb") as copy:
            shutil.copyfileobj(source, copy, _COPIED_AT_ONCE)


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])
