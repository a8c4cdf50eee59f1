"""Keeping the files of a checkpoint readable while the run that owns it may prune it."""

import os
import shutil
import weakref
from pathlib import Path

_COPIED_AT_ONCE = 2**24  # bytes


class HeldFiles:
    """The system keeps an open file's content after its name has gone. Nothing is written to `folder`."""

    def __init__(self, folder: Path) -> None:
        self._descriptors: dict[str, int] = {}
        self.release = weakref.finalize(self, _close_all, self._descriptors)
        for path in sorted(folder.rglob("*")):
            if path.is_file():
                self._descriptors[path.relative_to(folder).as_posix()] = os.open(path, os.O_RDONLY)

    @property
    def names(self) -> list[str]:
        """There are none after `release`."""
        return list(self._descriptors)

    def copy(self, name: str, destination: Path) -> None:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with open(self._descriptors[name], "rb", closefd=False) as source, open(destination, "wb") as copy:
            source.seek(0)
            shutil.copyfileobj(source, copy, _COPIED_AT_ONCE)


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])
