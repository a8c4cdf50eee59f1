"""What a mirror needs of the place that holds it, and that for a folder. object_storage.py has it for a URL."""

import contextlib
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

from hf_clm.system import disk
from hf_clm.system.urls import Refused, Unreachable

SCRATCH = "_hf-clm-incoming"  # All below this name is hf-clm's.
_CHUNK_BYTES = 2**22


class Storage(ABC):
    """Keys are relative to `location`. A failure is `Unreachable` or `Refused`, and holds no secret."""

    def __init__(self, location: str) -> None:
        self.location = location

    def __str__(self) -> str:
        return self.location

    def at(self, key: str) -> str:
        return f"{self.location}/{key}"

    @abstractmethod
    def below(self, name: str) -> "Storage": ...

    @abstractmethod
    def names(self) -> list[str]:
        """What lies directly in it."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Every file at any depth, by key."""

    @abstractmethod
    def read_bytes(self, key: str) -> bytes | None:
        """None if there is no such file."""

    @abstractmethod
    def read(self, key: str, size: int) -> Iterator[bytes]:
        """A file of this size, in chunks. They end early if it is shorter, or gone."""

    @abstractmethod
    def write(self, key: str, chunks: Iterable[bytes], size: int) -> None:
        """The key shows the earlier file or all of the new one, also after a kill, or if `chunks` raises."""

    @abstractmethod
    def copy(self, source: str, destination: str) -> None: ...

    @abstractmethod
    def remove(self, key: str) -> None:
        """It need not exist."""

    def write_bytes(self, key: str, content: bytes) -> None:
        self.write(key, [content], len(content))

    def check_writing(self) -> None:
        key = f"{SCRATCH}/probe-{uuid.uuid4().hex}"
        self.write_bytes(key, b"hf-clm checks that it can write here.\n")
        self.remove(key)

    @abstractmethod
    def discard_unfinished_writes(self, keys: Iterable[str]) -> None:
        """Free what a kill has left of uploads to these keys, or to scratch."""


class Folder(Storage):
    """`anchor` is never created. Where it is missing, a disk is probably not mounted."""

    def __init__(self, path: Path, anchor: Path) -> None:
        super().__init__(str(path))
        self.path = path.absolute()  # The program may change its working folder.
        self.anchor = anchor.absolute()

    def below(self, name: str) -> "Folder":
        folder = Folder(Path(self.location, name), self.anchor)
        folder.path = self.path / name
        return folder

    def names(self) -> list[str]:
        with self._working():
            return sorted(os.listdir(self.path)) if self.path.exists() else []

    def sizes(self) -> dict[str, int]:
        """A link counts as a file, so that nothing is written through it."""
        sizes = {}
        with self._working():
            for folder, subfolders, files in os.walk(self.path):
                links = [name for name in subfolders if Path(folder, name).is_symlink()]
                for path in (Path(folder, name) for name in files + links):
                    with contextlib.suppress(FileNotFoundError):
                        sizes[path.relative_to(self.path).as_posix()] = path.lstat().st_size
        return sizes

    def read_bytes(self, key: str) -> bytes | None:
        with self._working(), contextlib.suppress(FileNotFoundError):
            return (self.path / key).read_bytes()
        return None

    def read(self, key: str, size: int) -> Iterator[bytes]:
        with self._working(), contextlib.suppress(FileNotFoundError), open(self.path / key, "rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk

    def write(self, key: str, chunks: Iterable[bytes], size: int) -> None:
        partial = self.path / SCRATCH / f"{uuid.uuid4().hex}.partial"
        destination = self.path / key
        with self._working():
            partial.parent.mkdir(parents=True, exist_ok=True)
            try:
                with open(partial, "wb") as file:
                    file.writelines(chunks)
                disk.sync(partial)
                destination.parent.mkdir(parents=True, exist_ok=True)
                partial.replace(destination)
                disk.sync(destination.parent)
            finally:
                self.remove(f"{SCRATCH}/{partial.name}")

    def copy(self, source: str, destination: str) -> None:
        with self._working():
            size = (self.path / source).stat().st_size
        self.write(destination, self.read(source, size), size)

    def remove(self, key: str) -> None:
        with self._working():
            (self.path / key).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # A folder that is not empty stays.
            for folder in Path(key).parents[:-1]:
                (self.path / folder).rmdir()

    def check_writing(self) -> None:
        """It leaves no folder behind."""
        with self._working():
            existing = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise Refused(f"{existing} is no folder that can be written to.")

    def discard_unfinished_writes(self, keys: Iterable[str]) -> None:
        """They are files in scratch, which `sizes` lists."""

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        try:
            if not self.anchor.exists():
                raise Unreachable(f"{self.anchor} does not exist. Mount or create it.")
            yield
        except (PermissionError, NotADirectoryError) as error:
            raise Refused(f"{error.filename}: {error.strerror}.") from None
        except OSError as error:
            raise Unreachable(f"{error.filename or self.location}: {error.strerror or error}.") from None
