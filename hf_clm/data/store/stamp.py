"""Telling that a file has been written to, without reading it."""

import os
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path | str) -> "Stamp | None":
        """None if there is no such file."""
        try:
            status = os.stat(path)
        except OSError:
            return None
        return cls(status.st_ino, status.st_size, modified_ns=status.st_mtime_ns, changed_ns=status.st_ctime_ns)
