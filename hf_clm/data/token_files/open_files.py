"""Plain reads at scattered places of large files. Through a map, the system would read megabytes around each."""

import functools
import os

_MOST_OPEN = 32  # For the whole process.


class _OpenFile:
    """It is closed once no thread reads from it and it is not among those last used."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._close = os.close  # The module may be gone when the interpreter shuts down.

    def __del__(self) -> None:
        self._close(self.descriptor)


@functools.lru_cache(_MOST_OPEN)
def _opened(path: str, owner: object) -> _OpenFile:
    return _OpenFile(os.open(path, os.O_RDONLY))


def read(path: str, start: int, end: int, owner: object) -> bytes:
    """Fewer bytes if the file ends before `end`. Owners share no file, since a later one may mean a newer file."""
    file = _opened(path, owner)
    content = os.pread(file.descriptor, end - start, start)
    while len(content) < end - start:
        more = os.pread(file.descriptor, end - start - len(content), start + len(content))
        if not more:
            break
        content += more
    return content
