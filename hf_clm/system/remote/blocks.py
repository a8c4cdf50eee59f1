"""Reading remote files in blocks."""

from collections.abc import Iterable

from hf_clm.system.remote import clients
from hf_clm.system.remote.access import RemoteFile

BLOCK_BYTES = 256 << 10


def read(file: RemoteFile, start: int, end: int, block_bytes: int = BLOCK_BYTES) -> bytes:
    end = min(end, file.size)
    return clients.fetch(file, start, end) if start < end else b""


def fetch_ahead(file: RemoteFile, ranges: Iterable[tuple[int, int]], block_bytes: int = BLOCK_BYTES) -> None:
    pass
