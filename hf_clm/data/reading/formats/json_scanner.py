"""Finding the end of a long JSON value, and the commas between its members, without parsing it."""

from typing import NamedTuple

import numpy as np

_PIECE_BYTES = 1 << 16
_QUOTE = ord('"')
_COMMA = ord(",")
_NO_COMMAS = np.empty(0, int)
# What each byte does to the depth of nesting, where it stands outside a string.
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1


class Scan(NamedTuple):
    """What one piece showed. Positions count from the start of the value."""

    commas: np.ndarray  # those between the value's own members
    size: int | None = None  # the value's size, if it ends in this piece


class Scanner:
    """Follows the quotes and brackets of one string, list or object through consecutive pieces."""

    def __init__(self) -> None:
        self.scanned_bytes = 0
        self.depth = 0
        self.max_depth = 0
        self.in_string = False
        self.next_byte_is_escaped = False

    def find_end(self, data: bytearray) -> int | None:
        """The value's size, if it ends within `data`, which starts with it and may have grown since the last call."""
        for start in range(self.scanned_bytes, len(data), _PIECE_BYTES):
            size = self.scan(data[start : start + _PIECE_BYTES]).size
            if size is not None:
                return size
        return None

    def scan(self, piece: bytes | bytearray) -> Scan:
        piece_start = self.scanned_bytes
        self.scanned_bytes += len(piece)
        piece = self._blank_out_escapes(piece)
        is_all_within_string = self.in_string and b'"' not in piece
        if not piece or is_all_within_string:
            return Scan(_NO_COMMAS)

        codes = np.frombuffer(piece, np.uint8)
        # A piece of nothing but numbers is common among ids, and changes neither the depth nor the quoting.
        if self.depth and not self.in_string and not any(code in piece for code in b'"[]{}'):
            if self.depth != 1:
                return Scan(_NO_COMMAS)
            return Scan(piece_start + np.flatnonzero(codes == _COMMA))

        # Both arrays hold the state after each byte.
        in_string = np.logical_xor.accumulate(codes == _QUOTE) ^ self.in_string
        depth = self.depth + np.cumsum(_DEPTH_CHANGE[codes] * ~in_string, dtype=np.int32)
        self.in_string = bool(in_string[-1])
        self.depth = int(depth[-1])

        is_closed = (depth == 0) & ~in_string
        ends_here = bool(is_closed.any())
        end = int(is_closed.argmax()) + 1 if ends_here else len(piece)
        self.max_depth = max(self.max_depth, int(depth[:end].max()))
        separates_members = (codes == _COMMA) & (depth == 1) & ~in_string
        commas = piece_start + np.flatnonzero(separates_members[:end])
        return Scan(commas, size=piece_start + end if ends_here else None)

    def _blank_out_escapes(self, piece: bytes | bytearray) -> bytes | bytearray:
        """The piece with as many bytes, in which every quote that is left opens or closes a string."""
        if self.next_byte_is_escaped:
            piece = b"_" + piece[1:]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self.next_byte_is_escaped = piece.endswith(b"\\")
        return piece
