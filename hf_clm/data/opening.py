"""Any text file as a stream of UTF-8 bytes, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from ..encoding import detect_encoding
from ..errors import UserError, first_line

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
MAX_ROW_BYTES = 256 << 20
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_BYTES >> 20} MiB. Split it into several rows."
_OPENERS: tuple[tuple[bytes, Any], ...] = (
    (rb"\x1f\x8b", gzip.open),
    (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    (rb"\xfd7zXZ\x00", lzma.open),
    (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", lambda path: pa.CompressedInputStream(str(path), "zstd")),
)


@contextmanager
def readable(path: Path) -> Iterator[None]:
    """Name the file in the errors that reading it can raise."""
    try:
        yield
    except (PermissionError, FileNotFoundError) as error:
        raise UserError(f"{path}: {error.strerror}. Check the file and its permissions.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise UserError(f"{path} is damaged or cut off ({first_line(error)}). Copy it again.") from error


def open_bytes(path: Path) -> Any:
    """The file's content, decompressed. Its first bytes decide how, since names can be wrong."""
    with open(path, "rb") as file:
        magic = file.read(16)
    opener = next((opener for pattern, opener in _OPENERS if re.match(pattern, magic)), None)
    return opener(path) if opener else open(path, "rb")


@contextmanager
def open_utf8(path: Path, offset: int = 0) -> Iterator[BinaryIO]:
    """The file from `offset`, which counts the bytes that this stream has given before."""
    with readable(path), ExitStack() as stack:
        with open_bytes(path) as file:
            head = file.read(1 << 16)
        encoding, mark = detect_encoding(head)
        old_mac = b"\r" in head[:-4] and b"\n" not in head
        stream = stack.enter_context(open_bytes(path))
        if encoding == "utf-8" and not old_mac and isinstance(stream, io.BufferedReader):
            stream.seek(mark + offset)
        else:
            stream.read(mark)
            stream = io.BufferedReader(_Transcoder(stream, encoding, old_mac), 1 << 20)
            while offset and (skipped := len(stream.read(min(offset, 1 << 22)))):
                offset -= skipped
        yield stream


def rest_of_line(stream: BinaryIO) -> bytes | None:
    """Read up to the next line end. None if that is past the limit; the stream then stands within the line."""
    line = stream.readline(MAX_ROW_BYTES + 1)
    return None if len(line) > MAX_ROW_BYTES else line


def skip_line(stream: BinaryIO) -> int:
    skipped = 0
    while block := stream.readline(1 << 22):
        skipped += len(block)
        if block.endswith(b"\n"):
            break
    return skipped


class _Transcoder(io.RawIOBase):
    def __init__(self, source: Any, encoding: str, old_mac: bool) -> None:
        self.source, self.old_mac, self.pending = source, old_mac, memoryview(b"")
        # Damage is passed on as invalid UTF-8, so that it is reported with its line.
        self.decoder = None if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)("surrogatepass")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self.pending:
            raw = self.source.read(1 << 20)
            data = self._decode(raw)
            self.pending = memoryview(data.replace(b"\r", b"\n") if self.old_mac else data)
            if not raw:
                break
        size = min(len(buffer), len(self.pending))
        buffer[:size], self.pending = self.pending[:size], self.pending[size:]
        return size

    def _decode(self, raw: bytes) -> bytes:
        if self.decoder is None:
            return raw
        try:
            return self.decoder.decode(raw, final=not raw).encode("utf-8", "surrogatepass")
        except UnicodeDecodeError as error:
            if raw:
                raise OSError(f"invalid {error.encoding}") from error
            self.decoder.reset()
            return b"\xff"
