"""Outliving a closed terminal or pipe for long enough to save."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import TextIO

# A write fails with the first when a pipe's reader has gone, and with the second when the terminal has.
_READER_IS_GONE = (errno.EPIPE, errno.EIO)

_closed_descriptors: set[int] = set()


def is_closed() -> bool:
    """Whether a write has found that nobody reads the output any more."""
    return bool(_closed_descriptors)


class TolerantStream:
    """A stream that notes when its reader has gone, and discards what is written from then on."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        with self._tolerating_a_closed_output():
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._tolerating_a_closed_output():
            self.stream.flush()

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)

    @contextlib.contextmanager
    def _tolerating_a_closed_output(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _READER_IS_GONE:
                raise
            descriptor = self.stream.fileno()
            _closed_descriptors.add(descriptor)
            # The descriptor itself is redirected, because native code and Python's last flush write to it too.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)


@contextlib.contextmanager
def tolerated() -> Iterator[None]:
    """Within this, no `print` fails for a closed output, be it a library's or the user's."""
    stdout = TolerantStream(sys.stdout)
    stderr = TolerantStream(sys.stderr)
    sys.stdout = stdout
    sys.stderr = stderr
    try:
        yield
    finally:
        # A library such as wandb may have put its own stream there meanwhile, and that one stays.
        if sys.stdout is stdout:
            sys.stdout = stdout.stream
        if sys.stderr is stderr:
            sys.stderr = stderr.stream
