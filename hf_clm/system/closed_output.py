"""Outliving a closed terminal or pipe for long enough to save."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

_closed: set[int] = set()  # file descriptors


def is_closed() -> bool:
    return bool(_closed)


class Survivor:
    """A stream that notes when its reader has gone, and writes to nowhere from then on."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self._attempt(lambda: self.stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self.stream.flush)

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            _closed.add(self.stream.fileno())
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())


@contextlib.contextmanager
def survived() -> Iterator[None]:
    """Within this, no `print` fails for a closed output, be it a library's or the user's."""
    survivors = {name: Survivor(getattr(sys, name)) for name in ("stdout", "stderr")}
    for name, survivor in survivors.items():
        setattr(sys, name, survivor)
    try:
        yield
    finally:
        for name, survivor in survivors.items():
            if getattr(sys, name) is survivor:
                setattr(sys, name, survivor.stream)
