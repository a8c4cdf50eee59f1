"""Telling the Unicode encodings apart.

No library call does this for every file. `json.detect_encoding` goes by the first character, so it misses unmarked
UTF-16 that starts with a curly quote, and takes UTF-8 with an early NUL for UTF-16. `charset_normalizer` takes some
valid UTF-8 for a legacy code page, and gives up on UTF-16 that is cut off.
"""

from typing import NamedTuple

_BYTE_ORDER_MARK = "\ufeff"
# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")
_SAMPLE_BYTES = 1024
_MIN_ZERO_SHARE_OF_HIGH_BYTES = 0.3
_MAX_ZERO_SHARE_OF_LOW_BYTES = 0.05


class Encoding(NamedTuple):
    name: str
    mark_length: int = 0  # the bytes of the byte-order mark, which are not text


def detect_encoding(head: bytes) -> Encoding:
    """The encoding of a file that starts with `head`."""
    for name in _ENCODINGS:
        mark = _BYTE_ORDER_MARK.encode(name)
        if head.startswith(mark):
            return Encoding(name, mark_length=len(mark))
    even_bytes = head[0:_SAMPLE_BYTES:2]
    odd_bytes = head[1:_SAMPLE_BYTES:2]
    if _looks_like_utf16(high_bytes=odd_bytes, low_bytes=even_bytes):
        return Encoding("utf-16-le")
    if _looks_like_utf16(high_bytes=even_bytes, low_bytes=odd_bytes):
        return Encoding("utf-16-be")
    return Encoding("utf-8")


def _looks_like_utf16(high_bytes: bytes, low_bytes: bytes) -> bool:
    """In UTF-16, Latin letters, digits and punctuation have a high byte of zero."""
    return high_bytes.count(0) > _MIN_ZERO_SHARE_OF_HIGH_BYTES * len(high_bytes) and low_bytes.count(
        0
    ) < _MAX_ZERO_SHARE_OF_LOW_BYTES * len(low_bytes)
