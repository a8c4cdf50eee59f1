"""The folder of a prepared corpus, on a disk or at a URL. A file appears in it whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from hf_clm.data.prepared.layout import PARTIAL
from hf_clm.system import disk


class CorpusFolder:
    """Names are relative to it, with slashes."""

    def __init__(self, location: str) -> None:
        self.label = location.rstrip("/") or location
        self._path = Path(location).expanduser().absolute()
        self.is_remote = False

    def label_of(self, name: str) -> str:
        return f"{self.label}/{name}"

    def exists(self, name: str) -> bool:
        return os.path.exists(self._path / name)

    def size(self, name: str) -> int:
        return (self._path / name).stat().st_size

    def read_bytes(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with open(self._path / name, "rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def names_under(self, subfolder: str) -> list[str]:
        """The files at any depth, relative to the subfolder."""
        top = self._path / subfolder
        names = []
        for folder, _, files in os.walk(top):
            prefix = Path(folder).relative_to(top).as_posix()
            names += files if prefix == "." else [f"{prefix}/{file}" for file in files]
        return sorted(names)

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.staging(scratch=None) as staged:
            staged.write_bytes(content)
            self.publish(staged, name)

    @contextlib.contextmanager
    def staging(self, scratch: Path | None) -> Iterator[Path]:
        """A local path to write to and then to `publish`. For a URL it lies in `scratch`."""
        staged = self._path / PARTIAL / uuid.uuid4().hex
        staged.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield staged
        finally:
            staged.unlink(missing_ok=True)

    def publish(self, staged: Path, name: str) -> None:
        path = self._path / name
        disk.sync(staged)
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(path)
        disk.sync(path.parent)

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def remove_tree(self, subfolder: str) -> None:
        shutil.rmtree(self._path / subfolder, ignore_errors=True)
