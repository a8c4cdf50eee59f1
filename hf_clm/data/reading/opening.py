"""Any text file as a stream of UTF-8 bytes, whatever its compression and encoding."""

import codecs
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

import pyarrow as pa

from hf_clm.data.reading.compression import COMPRESSED_SUFFIXES, is_compressed, open_bytes
from hf_clm.errors import UserError, first_line
from hf_clm.system.encoding import detect_encoding
from hf_clm.system.urls import DataPath

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_ROW_BYTES = 256 << 20
LONG_ROW_BYTES = 1 << 20  # A longer row is parsed in pieces, since the libraries' parsers take many times its size.
HEAD_BYTES = 1 << 16  # how much of a file's start tells its encoding, its line ends and its format
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_BYTES >> 20} MiB. Split it into several rows."
SKIP_ADVICE = "To leave out such rows, set skip_bad_rows: true."

_READ_BYTES = 4 << 20
_TRANSCODE_BYTES = 1 << 20
_LONGEST_CHARACTER_BYTES = 4
_LONGEST_MAGIC_BYTES = 10  # A shorter file may be an archive that is cut off within its magic number.
_UTF8_CHECK_BYTES = 1024
_INVALID_UTF8 = b"\xff"
# U+FFFD after the CR may stand for an LF that the end of the head has cut in two.
_FIRST_LINE_ENDS_IN_CR = re.compile(r"[^\r\n]+\r+[^\r\n\ufffd]")
_UNSUPPORTED_ARCHIVE = re.compile(
    rb"PK\x03\x04"  # zip
    rb"|\x04\x22\x4d\x18"  # lz4
    rb"|7z\xbc\xaf\x27\x1c"  # 7z
    rb"|\x5d\x00\x00[\x00-\x80].\xff{8}"  # lzma
    rb"|.{257}ustar(\x0000|  \x00)"  # tar
    rb"|\x1f\x8b\x08|BZh[1-9]1AY&SY|\xfd7zXZ\x00|\x28\xb5\x2f\xfd",  # a second layer of gzip, bz2, xz or zstd
    re.DOTALL,
)


@contextmanager
def read_errors_named(path: DataPath) -> Iterator[None]:
    """Name the file in the errors that reading it can raise."""
    try:
        yield
    except (PermissionError, FileNotFoundError) as error:
        raise UserError(f"{path}: {error.strerror}. Check the file and its permissions.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise UserError(f"{path} is damaged or cut off ({first_line(error)}). Copy it again.") from error


@contextmanager
def open_utf8(path: DataPath, offset: int = 0, has_header: bool = False) -> Iterator[io.BufferedReader]:
    """The file from `offset`, which counts bytes of this stream and not of the file. Its lines end in LF or CRLF."""
    with read_errors_named(path):
        with open_bytes(path) as file:
            head = file.read(HEAD_BYTES)
        encoding = detect_encoding(head)
        if encoding.name == "utf-8":
            _refuse_unreadable_archive(path, head)
        lines_end_in_cr = _lines_end_in_cr(head, encoding.name, has_header)
        needs_transcoding = encoding.name != "utf-8" or lines_end_in_cr

        with open_bytes(path) as stream:
            if isinstance(stream, io.BufferedReader) and not needs_transcoding:
                stream.seek(encoding.mark_length + offset)
                yield stream
            else:
                stream.read(encoding.mark_length)
                transcoder = _Transcoder(stream, encoding.name, lines_end_in_cr)
                transcoded: io.BufferedReader = io.BufferedReader(transcoder, _TRANSCODE_BYTES)
                _skip_bytes(transcoded, offset)
                yield transcoded


def finish_line(stream: BinaryIO, data: bytearray, row_start: int) -> bool:
    """Add the rest of the line to `data`. False as soon as the row that begins at `row_start` is past the limit."""
    while len(data) - row_start <= MAX_ROW_BYTES + len(b"\r\n"):
        piece = stream.readline(_READ_BYTES)
        data += piece
        if not piece or piece.endswith(b"\n"):
            return len(data) - row_start - _line_end_length(data) <= MAX_ROW_BYTES
    return False


def skip_line(stream: BinaryIO) -> int:
    """Read past the rest of the line, and return its size."""
    skipped = 0
    while piece := stream.readline(_READ_BYTES):
        skipped += len(piece)
        if piece.endswith(b"\n"):
            break
    return skipped


def _line_end_length(data: bytearray) -> int:
    for line_end in (b"\r\n", b"\n"):
        if data.endswith(line_end):
            return len(line_end)
    return 0


def _skip_bytes(stream: BinaryIO, count: int) -> None:
    while count > 0:
        skipped = stream.read(min(count, _READ_BYTES))
        if not skipped:
            return
        count -= len(skipped)


def _lines_end_in_cr(head: bytes, encoding: str, has_header: bool) -> bool:
    # A CR in the head's last character proves nothing, since an LF may follow it.
    if b"\r" in head[:-_LONGEST_CHARACTER_BYTES] and b"\n" not in head:
        return True
    # Excel for Mac ends lines with CR but uses LF within cells, so in a table the header's end decides.
    return has_header and bool(_FIRST_LINE_ENDS_IN_CR.match(head.decode(encoding, "replace")))


def _refuse_unreadable_archive(path: DataPath, head: bytes) -> None:
    """An archive's bytes would be taken for bad rows, and skip_bad_rows would then drop all that it holds."""
    if _UNSUPPORTED_ARCHIVE.match(head):
        raise UserError(
            f"{path} is an archive, and only one layer of gzip, zstd, bz2 or xz is read. Unpack or convert it."
        )
    only_named_as_compressed = path.suffix.lower() in COMPRESSED_SUFFIXES and not is_compressed(path)
    if only_named_as_compressed and not _looks_like_text(head):
        raise OSError(f"it does not start as a {path.suffix} file does")


def _looks_like_text(head: bytes) -> bool:
    if len(head) < _LONGEST_MAGIC_BYTES or b"\0" in head:
        return False
    decoder = codecs.getincrementaldecoder("utf-8")()  # It allows the bytes to end within a character.
    try:
        decoder.decode(head[:_UTF8_CHECK_BYTES])
    except UnicodeDecodeError:
        return False
    return True


class _Transcoder(io.RawIOBase):
    """Gives UTF-8. Damage is passed on as invalid UTF-8, so that the format's reader reports it with its line."""

    def __init__(self, source: BinaryIO, encoding: str, lines_end_in_cr: bool) -> None:
        self.source = source
        self.lines_end_in_cr = lines_end_in_cr
        self.decoder = None if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)("surrogatepass")
        self.pending = memoryview(b"")  # transcoded, and not yet handed on

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        self._fill_pending()
        target = memoryview(buffer)
        size = min(len(target), len(self.pending))
        target[:size] = self.pending[:size]
        self.pending = self.pending[size:]
        return size

    def _fill_pending(self) -> None:
        while not self.pending:
            raw = self.source.read(_TRANSCODE_BYTES)
            data = self._to_utf8(raw)
            if self.lines_end_in_cr:
                data = data.replace(b"\r", b"\n")
            self.pending = memoryview(data)
            if not raw:
                return

    def _to_utf8(self, raw: bytes) -> bytes:
        if self.decoder is None:
            return raw
        is_end_of_file = not raw
        try:
            return self.decoder.decode(raw, final=is_end_of_file).encode("utf-8", "surrogatepass")
        except UnicodeDecodeError as error:
            if not is_end_of_file:
                raise OSError(f"invalid {error.encoding}") from error
            # The file ends within a character.
            self.decoder.reset()
            return _INVALID_UTF8
