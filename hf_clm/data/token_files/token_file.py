"""One file of ids: where they lie in it, their type, and what it says of its documents."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

import numpy as np

from hf_clm.data.reading.opening import read_errors_named
from hf_clm.errors import UserError
from hf_clm.system.byte_ranges import read_few
from hf_clm.system.urls import DataPath, RemotePath

CHUNK_ITEMS = 1 << 18  # How many entries of an index are held at once.
_PARALLEL_REQUESTS = 16

Item = TypeVar("Item")
Result = TypeVar("Result")


class StatedDocuments(Protocol):
    """The documents of a file whose format tells where they lie."""

    @property
    def unit(self) -> str:
        """What the format calls one."""

    def ends(self) -> Iterator[np.ndarray]:
        """Where each ends among the file's tokens, in chunks. Empty ones are included. A damaged index raises."""

    def number_at(self, token: int) -> int:
        """That of the document which holds the token, counted from 1."""


class Head(NamedTuple):
    """The start of a file, which tells its format."""

    path: DataPath
    size: int  # Of the whole file.
    content: bytes


@dataclass(frozen=True)
class TokenFile:
    path: DataPath
    format: str  # For the plan.
    dtype: np.dtype
    tokens: int
    offset: int = 0  # The bytes before the first id.
    states_dtype: bool = True  # Otherwise it is token_dtype.
    documents: StatedDocuments | None = None  # None in a flat file, where only an id marks them.
    index: Head | None = None  # The file beside it that `documents` reads.
    mask: Head | None = None  # The file beside it with a byte for each token, which is 0 if that is no target.
    marks_starts: bool = False  # Whether its format puts that id before each document, and not after.

    def byte_of(self, token: int) -> int:
        return self.offset + token * self.dtype.itemsize

    def paths(self) -> list[DataPath]:
        return [self.path, *(head.path for head in self.companions())]

    def companions(self) -> list[Head]:
        return [head for head in (self.index, self.mask) if head]

    def read_few(self, start: int, end: int) -> np.ndarray:
        """Some ids as they are stored, unchecked."""
        return np.frombuffer(read_few_bytes(self.path, self.byte_of(start), self.byte_of(end)), self.dtype)


def read_few_bytes(path: DataPath, start: int, end: int) -> bytes:
    with read_errors_named(path):
        return read_few(path, start, end)


def read_number(path: DataPath, start: int, dtype: str) -> int:
    return np.frombuffer(read_few_bytes(path, start, start + np.dtype(dtype).itemsize), dtype).item()


def read_array(stream: BinaryIO, start: int, dtype: str, count: int) -> np.ndarray:
    """As int64. `start` counts bytes."""
    stream.seek(start)
    content = stream.read(count * np.dtype(dtype).itemsize)
    if len(content) < count * np.dtype(dtype).itemsize:
        raise EOFError("it has become shorter")
    return np.frombuffer(content, dtype).astype(np.int64, copy=False)


def map_over_files(
    function: Callable[[Item], Result], items: Sequence[Item], paths: Sequence[DataPath]
) -> list[Result]:
    """Several at once if any of `paths` is a URL, since each small read then waits for a server."""
    if not any(isinstance(path, RemotePath) for path in paths):
        return [function(item) for item in items]
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        return list(pool.map(function, items))


def check_size(head: Head, expected: int, promise: str) -> None:
    """`promise` says what leads us to expect so many bytes."""
    if head.size != expected:
        cause = "It is cut off, so copy it again." if head.size < expected else "Copy it again, or write it anew."
        raise UserError(f"{head.path} has {head.size:,} bytes, but {promise}, which makes {expected:,}. {cause}")
