"""Paths that may be URLs. A `RemotePath` has the reading methods of a `Path`, so most code need not tell them apart."""

import errno
import fnmatch
import glob
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, BinaryIO, Literal, TypeAlias

from hf_clm.errors import UserError
from hf_clm.system.remote import blocks, clients, listings
from hf_clm.system.remote.access import Access, RemoteFile
from hf_clm.system.remote.addresses import is_url, problem_with
from hf_clm.system.remote.failures import Changed, Refused, Unreachable, retrying, without_secrets
from hf_clm.system.remote.stream import RemoteStream

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

__all__ = [
    "Access",
    "Changed",
    "DataPath",
    "Refused",
    "RemotePath",
    "Unreachable",
    "begin_job",
    "data_path",
    "filesystem",
    "is_url",
    "matches",
    "problem_with",
    "retrying",
    "size_of",
    "stamp_of",
    "without_secrets",
]


@dataclass(order=True, unsafe_hash=True)
class RemotePath:
    """It is not `os.PathLike`, so that code which would take it for a local path fails.

    Once it has been asked for its file it keeps to that version, also in a process that it is pickled to.
    """

    url: str
    _file: RemoteFile | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str | PurePosixPath) -> "RemotePath":
        return RemotePath(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parts(self) -> tuple[str, ...]:
        """The first is the scheme with the bucket."""
        scheme, _, rest = self.url.partition("://")
        bucket, *names = rest.split("/")
        return (f"{scheme}://{bucket}", *names)

    @property
    def parent(self) -> "RemotePath":
        """A bucket is its own parent."""
        return RemotePath(self.url.rpartition("/")[0]) if self.url.count("/") > 2 else self

    @property
    def parents(self) -> tuple["RemotePath", ...]:
        return () if self.parent == self else (self.parent, *self.parent.parents)

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.with_name(self.stem + suffix)

    def relative_to(self, folder: "DataPath") -> PurePosixPath:
        return PurePosixPath(self.url).relative_to(str(folder))

    def resolve(self) -> "RemotePath":
        return self

    def is_file(self) -> bool:
        return self._look_up() is not None

    def is_listed_file(self) -> bool:
        """Whether a listing has shown it. This makes no request."""
        return self.url in listings.current().files

    def is_dir(self) -> bool:
        return self._file is None and listings.current().is_folder(self.url)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["RemotePath"]:
        """In the order of their names. It lists all that lies below, so that further questions need no request."""
        return (self / name for name in listings.current().names_for(self.url, pattern="**"))

    @property
    def file(self) -> RemoteFile:
        file = self._look_up()
        if file is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.url)
        return file

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return io.BufferedReader(RemoteStream(self.file))

    def fetch_start(self) -> None:
        """Fetch the file's first bytes into the cache, without waiting."""
        blocks.fetch_ahead(self.file, [(0, blocks.REQUEST_BYTES)])

    def read_bytes(self) -> bytes:
        with self.open("rb") as stream:
            return stream.read(self.file.size)

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding)

    def _look_up(self) -> RemoteFile | None:
        if self._file is None:
            self._file = listings.current().file(self.url)
        return self._file


DataPath: TypeAlias = Path | RemotePath


def data_path(text: str | DataPath) -> DataPath:
    """The path or URL that a user gave. A URL that cannot be used is refused."""
    if isinstance(text, RemotePath):
        return text
    if not isinstance(text, str) or not is_url(text):
        return Path(text).expanduser()
    if problem := problem_with(text):
        raise UserError(problem)
    return RemotePath(text.rstrip("/"))


def matches(pattern: DataPath) -> list[DataPath]:
    """The files and folders that a glob matches, by the rules of Python's `glob`, in the order of their text."""
    if isinstance(pattern, Path):
        return [Path(match) for match in sorted(glob.glob(str(pattern), recursive=True))]
    bucket, *names = pattern.parts
    return [*sorted(_matches_below(RemotePath(bucket), names))]


def _matches_below(folder: RemotePath, names: list[str]) -> Iterator[RemotePath]:
    if not names:
        if folder.exists():
            yield folder
        return
    name, *rest = names
    if not glob.has_magic(name):
        yield from _matches_below(folder / name, rest)
        return
    present = listings.current().names_for(folder.url, pattern="/".join(names))
    if not name.startswith("."):
        present = [other for other in present if not other.startswith(".")]
    if name == "**":
        yield from _matches_below(folder, rest)
        for other in present:
            yield from _matches_below(folder / other, names)
    else:
        for other in present:
            if fnmatch.fnmatchcase(other, name):
                yield from _matches_below(folder / other, rest)


def size_of(path: DataPath) -> int:
    return path.file.size if isinstance(path, RemotePath) else path.stat().st_size


def stamp_of(path: DataPath) -> str:
    """It changes whenever the file does, and takes no reading."""
    if isinstance(path, RemotePath):
        return path.file.stamp
    status = path.stat()
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def filesystem(url: str) -> "AbstractFileSystem":
    """This process's client for the URL. Ask for it at each use, since a client does not survive a fork."""
    return clients.client_for(url, listings.current().access.token)


def begin_job(access: Access) -> None:
    """From here on, URLs are read with these settings, and listed anew."""
    clients.forget_clients()
    listings.replace(listings.Listings(access))
