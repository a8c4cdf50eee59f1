"""The folder of a prepared corpus, on a disk or at a URL. A file appears in it whole or not at all."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from hf_clm.data.prepared.layout import PARTIAL
from hf_clm.system import disk, urls

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Result = TypeVar("Result")


class CorpusFolder:
    """Names are relative to it, with slashes. It remembers no answer, since other workers may be writing."""

    def __init__(self, location: str) -> None:
        path = urls.data_path(location)
        self.label = location.rstrip("/") or location
        self.path = path.absolute() if isinstance(path, Path) else path
        self.is_remote = not isinstance(path, Path)

    def label_of(self, name: str) -> str:
        return f"{self.label}/{name}"

    def exists(self, name: str) -> bool:
        try:
            self.size(name)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def size(self, name: str) -> int:
        if isinstance(self.path, Path):
            return (self.path / name).stat().st_size
        return int(self._request(name, lambda client, key: client.info(key))["size"] or 0)

    def read_bytes(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        if isinstance(self.path, Path):
            with open(self.path / name, "rb") as file:
                file.seek(start)
                return file.read(-1 if end is None else end - start)
        return bytes(self._request(name, lambda client, key: client.cat_file(key, start=start or None, end=end)))

    def names_under(self, subfolder: str) -> list[str]:
        """The files at any depth, relative to the subfolder."""
        if not isinstance(self.path, Path):
            return self._remote_names_under(subfolder)
        top = self.path / subfolder
        names = []
        for folder, _, files in os.walk(top, followlinks=True):
            prefix = Path(folder).relative_to(top).as_posix()
            names += files if prefix == "." else [f"{prefix}/{file}" for file in files]
        return sorted(names)

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.staging(scratch=None) as staged:
            staged.write_bytes(content)
            self.publish(staged, name)

    def create_bytes(self, name: str, content: bytes) -> bool:
        """Write it unless it is there already, and tell whether it was written. Of several workers, one succeeds."""
        try:
            if isinstance(self.path, Path):
                self._create_locally(self.path / name, content)
                return True
            return self._request(name, lambda client, key: _create_remotely(client, key, content))
        except FileExistsError:
            return False

    def modified(self, name: str) -> float:
        """In seconds since the epoch."""
        if isinstance(self.path, Path):
            return (self.path / name).stat().st_mtime
        return float(self._request(name, lambda client, key: client.modified(key)).timestamp())

    @contextlib.contextmanager
    def staging(self, scratch: Path | None) -> Iterator[Path]:
        """A local path to write to and then to `publish`. For a URL it lies in `scratch`."""
        parent = self.path / PARTIAL if isinstance(self.path, Path) else scratch or Path(tempfile.gettempdir())
        parent.mkdir(parents=True, exist_ok=True)
        staged = parent / uuid.uuid4().hex
        try:
            yield staged
        finally:
            staged.unlink(missing_ok=True)

    def publish(self, staged: Path, name: str) -> None:
        if not isinstance(self.path, Path):
            self._request(name, lambda client, key: client.put_file(str(staged), key))
            return
        path = self.path / name
        disk.sync(staged)
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(path)
        disk.sync(path.parent)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if isinstance(self.path, Path):
                (self.path / name).unlink()
            else:
                self._request(name, lambda client, key: client.rm_file(key))

    def remove_tree(self, subfolder: str) -> None:
        if isinstance(self.path, Path):
            shutil.rmtree(self.path / subfolder, ignore_errors=True)
            return
        for name in self.names_under(subfolder):
            self.remove(f"{subfolder}/{name}")

    def _create_locally(self, path: Path, content: bytes) -> None:
        with self.staging(scratch=None) as staged:
            staged.write_bytes(content)
            disk.sync(staged)
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                raise FileExistsError(path)
            with disk.where_supported():
                os.link(staged, path)
                return
            staged.replace(path)

    def _remote_names_under(self, subfolder: str) -> list[str]:
        try:
            keys = self._request(subfolder, lambda client, key: client.find(key))
        except FileNotFoundError:
            return []
        prefix = self._key(subfolder) + "/"
        return sorted(key.removeprefix(prefix) for key in keys if key.startswith(prefix) and not key.endswith("/"))

    def _key(self, name: str) -> str:
        return f"{self.path}/{name}".partition("://")[2].rstrip("/")

    def _request(self, name: str, request: Callable[["AbstractFileSystem", str], Result]) -> Result:
        url = self.label_of(name)
        return urls.retrying(url, lambda: request(urls.filesystem(url), self._key(name)))


def _create_remotely(client: "AbstractFileSystem", key: str, content: bytes) -> bool:
    try:
        client.pipe_file(key, content, mode="create")
    except FileExistsError:
        return False
    return True
