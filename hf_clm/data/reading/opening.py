"""Any text file as a stream of UTF-8 bytes, whatever its compression and encoding."""

import codecs
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from hf_clm.data.reading.compression import COMPRESSED, is_compressed, open_bytes
from hf_clm.errors import UserError, first_line
from hf_clm.system.encoding import detect_encoding

MAX_ROW_BYTES = 256 << 20
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_BYTES >> 20} MiB. Split it into several rows."
SKIP_ADVICE = "To leave out such rows, set skip_bad_rows: true."
LONG_ROW_BYTES = 1 << 20  # a longer row is parsed in pieces, since the libraries' parsers take many times its size
_FIRST_LINE_ENDS_IN_CR = re.compile(r"[^\r\n]+\r+[^\r\n\ufffd]")
# zip, lz4, 7z, lzma, tar, and a second layer of gzip, bz2, xz or zstd.
_OTHER_ARCHIVE = re.compile(
    rb"PK\x03\x04|\x04\x22\x4d\x18|7z\xbc\xaf\x27\x1c|\x5d\x00\x00[\x00-\x80].\xff{8}|.{257}ustar(\x0000|  \x00)"
    rb"|\x1f\x8b\x08|BZh[1-9]1AY&SY|\xfd7zXZ\x00|\x28\xb5\x2f\xfd",
    re.DOTALL,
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


@contextmanager
def open_utf8(path: Path, offset: int = 0, has_header: bool = False) -> Iterator[io.BufferedReader]:
    """The file from `offset`, which counts the bytes that this stream has given before.

    Where it `has_header`, that line's end shows how lines end: Excel for Mac ends them with CR, but uses LF in cells.
    """
    with readable(path), ExitStack() as stack:
        with open_bytes(path) as file:
            head = file.read(1 << 16)
        encoding, mark = detect_encoding(head)
        if encoding == "utf-8":
            _refuse_unread_archive(path, head)
        old_mac = b"\r" in head[:-4] and b"\n" not in head
        old_mac = old_mac or (has_header and bool(_FIRST_LINE_ENDS_IN_CR.match(head.decode(encoding, "replace"))))
        stream = stack.enter_context(open_bytes(path))
        if encoding == "utf-8" and not old_mac and isinstance(stream, io.BufferedReader):
            stream.seek(mark + offset)
            yield stream
            return
        stream.read(mark)
        transcoded: io.BufferedReader[Any] = io.BufferedReader(_Transcoder(stream, encoding, old_mac), 1 << 20)
        while offset and (skipped := len(transcoded.read(min(offset, 1 << 22)))):
            offset -= skipped
        yield transcoded


def _refuse_unread_archive(path: Path, head: bytes) -> None:
    """Its bytes would pass for bad rows, and skip_bad_rows would then drop all that it holds."""
    if _OTHER_ARCHIVE.match(head):
        raise UserError(
            f"{path} is an archive, and only one layer of gzip, zstd, bz2 or xz is read. Unpack or convert it."
        )
    if path.suffix.lower() not in COMPRESSED or is_compressed(path):
        return
    if len(head) < len(b"BZh91AY&SY") or b"\0" in head or not _is_utf8(head[:1024]):
        raise OSError(f"it does not start as a {path.suffix} file does")


def _is_utf8(start: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return True


def finish_line(stream: BinaryIO, data: bytearray, start: int) -> bool:
    """Add the rest of the line to `data`. False as soon as the row that begins at `start` is past the limit."""
    while len(data) - start <= MAX_ROW_BYTES + len(b"\r\n"):
        block = stream.readline(1 << 22)
        data += block
        if not block or block.endswith(b"\n"):
            line_end = data.endswith(b"\n") + data.endswith(b"\r\n")
            return len(data) - start - line_end <= MAX_ROW_BYTES
    return False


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
