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
from typing import TYPE_CHECKING, BinaryIO, Protocol, cast

from hf_clm.system.urls import DataPath

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_GZIP_MAGIC = b"\x1f\x8b"
_MAGIC_BYTES = 16  # enough to recognise every codec
_OUTPUT_BYTES = 1 << 20
_INPUT_BYTES = 1 << 16
_LARGEST_ZSTD_WINDOW_LOG = 31  # as `zstd --long=31` writes; the library's default stops at 27
_XZ_PADDING_MULTIPLE = 4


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
    magic_pattern: bytes  # a regular expression for the file's first bytes
    new_decompressor: Callable[[], Decompressor]
    damage_error: type[Exception]  # what the decompressor raises for damaged input
    allows_padding: bool = False  # whether zeros may stand between two streams


def _new_xz_decompressor() -> Decompressor:
    return lzma.LZMADecompressor(lzma.FORMAT_XZ)


def _new_zstd_decompressor() -> Decompressor:
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _LARGEST_ZSTD_WINDOW_LOG}
    return zstd.ZstdDecompressor(options=options)


BZ2 = Codec(
    magic_pattern=rb"BZh[1-9](1AY&SY|\x17rE8P)",  # the header, then a first block or the end of an empty stream
    new_decompressor=bz2.BZ2Decompressor,
    damage_error=OSError,
)
XZ = Codec(
    magic_pattern=rb"\xfd7zXZ\x00",
    new_decompressor=_new_xz_decompressor,
    damage_error=lzma.LZMAError,
    allows_padding=True,
)
ZSTD = Codec(
    magic_pattern=rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # a frame, or a skippable frame
    new_decompressor=_new_zstd_decompressor,
    damage_error=zstd.ZstdError,
)


def codec_of(path: DataPath) -> Codec | None:
    """None for a plain file, and for gzip, whose reader in Python reports all damage itself."""
    with path.open("rb") as file:
        magic = file.read(_MAGIC_BYTES)
    for codec in (BZ2, XZ, ZSTD):
        if re.match(codec.magic_pattern, magic):
            return codec
    return None


def is_compressed(path: DataPath) -> bool:
    return _is_gzip(path) or codec_of(path) is not None


def open_bytes(path: DataPath) -> BinaryIO:
    """The file's content, decompressed. Its first bytes decide how, since names can be wrong."""
    if codec := codec_of(path):
        return io.BufferedReader(_Streams(path, codec), _OUTPUT_BYTES)
    if _is_gzip(path):
        return cast(BinaryIO, _GzipFile(path))
    return path.open("rb")


def _is_gzip(path: DataPath) -> bool:
    with path.open("rb") as file:
        return file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


class _GzipFile(gzip.GzipFile):
    """Python's own closes only a file that it has opened itself."""

    def __init__(self, path: DataPath) -> None:
        self.file = path.open("rb")
        super().__init__(fileobj=self.file, mode="rb")

    def close(self) -> None:
        super().close()
        self.file.close()


class _Streams(io.RawIOBase):
    """The content of all the streams in a file. Seeking backwards decompresses from the start again."""

    def __init__(self, path: DataPath, codec: Codec) -> None:
        self.file = path.open("rb")
        self.codec = codec
        self._rewind()

    def _rewind(self) -> None:
        self.file.seek(0)
        self.position = 0  # in the decompressed content
        self.stream_start = 0  # in the compressed file
        self.finished = False
        self.decompressor = self.codec.new_decompressor()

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
            while self._read(_OUTPUT_BYTES):
                pass
        target = offset if whence == io.SEEK_SET else self.position + offset
        if target < self.position:
            self._rewind()
        while self.position < target:
            if not self._read(target - self.position):
                break
        return self.position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer)
        data = self._read(len(target))
        target[: len(data)] = data
        return len(data)

    def _read(self, size: int) -> bytes:
        """Up to `size` bytes, however far the input expands. Empty only at the end of the file."""
        if size == 0:
            return b""
        while True:
            if self.decompressor.eof and not self._start_next_stream():
                return b""
            compressed = self._next_input()
            try:
                data = self.decompressor.decompress(compressed, min(size, _OUTPUT_BYTES))
            except self.codec.damage_error as error:
                raise OSError(f"in the stream that starts at byte {self.stream_start:,}: {error}") from error
            if data:
                self.position += len(data)
                return data

    def _next_input(self) -> bytes:
        if not self.decompressor.needs_input:
            return b""
        compressed = self.file.read(_INPUT_BYTES)
        if not compressed:
            raise EOFError(f"it ends within the stream that starts at byte {self.stream_start:,}")
        return compressed

    def _start_next_stream(self) -> bool:
        """False at the end of the file. Zeros may follow the last stream, as tapes and block devices leave them."""
        if self.finished:
            return False
        stream_end = self.file.tell() - len(self.decompressor.unused_data)
        next_start = self._find_nonzero_byte(stream_end)
        if next_start is None:
            self.finished = True
            return False
        zeros = next_start - stream_end
        is_padding = self.codec.allows_padding and zeros % _XZ_PADDING_MULTIPLE == 0
        if zeros and not is_padding:
            raise OSError(f"zeros at byte {stream_end:,}, where a stream should start")
        self.stream_start = next_start
        self.file.seek(next_start)
        self.decompressor = self.codec.new_decompressor()
        return True

    def _find_nonzero_byte(self, start: int) -> int | None:
        self.file.seek(start)
        while data := self.file.read(_INPUT_BYTES):
            if after_zeros := data.lstrip(b"\0"):
                return self.file.tell() - len(after_zeros)
        return None
