"""Compressed files, read to their last byte or refused.

A file may hold several streams, as parallel compressors and `cat` write them. Python's own bz2 and xz readers stop
without an error at anything after the first stream that they cannot parse, so we go from stream to stream ourselves.
"""

import bz2
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol, cast

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_BLOCK = 1 << 20
_INPUT_BLOCK = 1 << 16
_LARGEST_ZSTD_WINDOW_LOG = 31  # `zstd --long=31`; the library's default stops at 27


class Decompressor(Protocol):
    """Decompresses one stream."""

    @property
    def eof(self) -> bool: ...

    @property
    def needs_input(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int) -> bytes: ...


@dataclass(frozen=True)
class Codec:
    magic: bytes  # a pattern for the first bytes
    start_stream: Callable[[], tuple[Decompressor, type[Exception]]]  # with the error that damage raises
    pads_between_streams: bool = False


def _zstd_stream() -> tuple[Decompressor, type[Exception]]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _LARGEST_ZSTD_WINDOW_LOG}
    return zstd.ZstdDecompressor(options=options), zstd.ZstdError


_GZIP_MAGIC = b"\x1f\x8b"
BZ2 = Codec(rb"BZh[1-9](1AY&SY|\x17rE8P)", lambda: (bz2.BZ2Decompressor(), OSError))
XZ = Codec(rb"\xfd7zXZ\x00", lambda: (lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError), pads_between_streams=True)
ZSTD = Codec(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd_stream)


def codec_of(path: Path) -> Codec | None:
    """None for a plain file, and for gzip, whose reader in Python lets no damage pass."""
    with open(path, "rb") as file:
        magic = file.read(16)
    return next((codec for codec in (BZ2, XZ, ZSTD) if re.match(codec.magic, magic)), None)


def is_compressed(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(2) == _GZIP_MAGIC or codec_of(path) is not None


def open_bytes(path: Path) -> BinaryIO:
    """The file's content, decompressed. Its first bytes decide how, since names can be wrong."""
    if codec := codec_of(path):
        return io.BufferedReader(_Streams(path, codec), _BLOCK)
    if is_compressed(path):
        return cast(BinaryIO, gzip.open(path))
    return open(path, "rb")


class _Streams(io.RawIOBase):
    """The content of all the streams in a file. Seeking backwards decompresses from the start again."""

    def __init__(self, path: Path, codec: Codec) -> None:
        self.file, self.codec = open(path, "rb"), codec  # noqa: SIM115
        self._rewind()

    def _rewind(self) -> None:
        self.file.seek(0)
        self.position, self.stream_start, self.finished = 0, 0, False
        self.decompressor, self.damage = self.codec.start_stream()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def close(self) -> None:
        self.file.close()
        super().close()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            while self._read(_BLOCK):
                pass
        target = offset if whence == io.SEEK_SET else self.position + offset
        if target < self.position:
            self._rewind()
        while self.position < target and self._read(target - self.position):
            pass
        return self.position

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _read(self, size: int) -> bytes:
        """Up to `size` bytes, however far the input expands. Empty only at the end of the file."""
        while size:
            if self.decompressor.eof and not self._start_next_stream():
                break
            compressed = b""
            if self.decompressor.needs_input and not (compressed := self.file.read(_INPUT_BLOCK)):
                raise EOFError(f"it ends within the stream that starts at byte {self.stream_start:,}")
            try:
                data = self.decompressor.decompress(compressed, min(size, _BLOCK))
            except self.damage as error:
                raise OSError(f"in the stream that starts at byte {self.stream_start:,}: {error}") from error
            if data:
                self.position += len(data)
                return data
        return b""

    def _start_next_stream(self) -> bool:
        """False at the end of the file. Zeros may follow the last stream, as tapes and block devices leave them."""
        if self.finished:
            return False
        stream_end = self.file.tell() - len(self.decompressor.unused_data)
        self.file.seek(stream_end)
        rest = b""
        while not rest and (block := self.file.read(_INPUT_BLOCK)):
            rest = block.lstrip(b"\0")
        self.stream_start = self.file.tell() - len(rest)
        if not rest:
            self.finished = True
            return False
        zeros = self.stream_start - stream_end
        if zeros and not (self.codec.pads_between_streams and zeros % 4 == 0):
            raise OSError(f"zeros at byte {stream_end:,}, where a stream should start")
        self.file.seek(self.stream_start)
        self.decompressor, self.damage = self.codec.start_stream()
        return True
