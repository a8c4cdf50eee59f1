"""A remote file as a stream that can seek, and that fetches ahead while it is read in order."""

import errno
import io
import os
from typing import TYPE_CHECKING

from hf_clm.system.remote import blocks
from hf_clm.system.remote.access import RemoteFile
from hf_clm.system.remote.blocks import LARGE_BLOCK_BYTES, REQUEST_BYTES

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_MOST_BYTES_GUESSED = 8 << 20  # beyond what the reader has asked for
_MOST_BYTES_AHEAD = 64 << 20
_SHARE_OF_THE_CACHE_AHEAD = 1 / 8


class RemoteStream(io.RawIOBase):
    """It fetches more the longer it has been read in order, so a look at a file's start costs little."""

    def __init__(self, file: RemoteFile) -> None:
        self.file = file
        self.position = 0
        self._piece = b""  # whole blocks
        self._piece_start = 0
        self._in_order_from = 0
        self._hinted_to = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.file.size}
        if origins[whence] + offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self.position = origins[whence] + offset
        return self.position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer).cast("B")
        if self.position >= self.file.size:
            return 0
        if not self._piece_start <= self.position < self._piece_start + len(self._piece):
            self._read_piece(wanted_end=self.position + len(target))
        offset = self.position - self._piece_start
        data = memoryview(self._piece)[offset : offset + len(target)]
        target[: len(data)] = data
        self.position += len(data)
        return len(data)

    def _read_piece(self, wanted_end: int) -> None:
        start = _round_down(self.position, LARGE_BLOCK_BYTES)
        if start != self._piece_start + len(self._piece):
            self._in_order_from = self._hinted_to = start
        likely_end = max(wanted_end, start + min(start - self._in_order_from, _MOST_BYTES_GUESSED))
        # Requests end at multiples of their size, so that processes which read the same file make the same ones.
        request_end = _round_down(start, REQUEST_BYTES) + REQUEST_BYTES
        end = min(_round_down(likely_end - 1, LARGE_BLOCK_BYTES) + LARGE_BLOCK_BYTES, request_end)

        most_ahead = min(_MOST_BYTES_AHEAD, int(self.file.access.cache_bytes * _SHARE_OF_THE_CACHE_AHEAD))
        hint_start = max(self._hinted_to, request_end)
        hint_end = _round_down(min(likely_end, end + most_ahead), REQUEST_BYTES)
        if hint_start < hint_end:
            blocks.fetch_ahead(self.file, [(hint_start, hint_end)])
            self._hinted_to = hint_end
        self._piece = blocks.read(self.file, start, end)
        self._piece_start = start


def _round_down(number: int, multiple: int) -> int:
    return number - number % multiple
