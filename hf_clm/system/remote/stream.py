"""A remote file as a stream that can seek, and that fetches ahead while it is read in order."""

import io
from typing import TYPE_CHECKING

from hf_clm.system.remote import blocks
from hf_clm.system.remote.access import RemoteFile

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class RemoteStream(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self.file = file
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.file.size}
        self.position = origins[whence] + offset
        return self.position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer).cast("B")
        data = blocks.read(self.file, self.position, self.position + len(target))
        target[: len(data)] = data
        self.position += len(data)
        return len(data)
