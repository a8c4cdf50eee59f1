"""A file that the manifest lists. It is fetched, verified and mapped only when it is first needed."""

import time
from pathlib import Path
from typing import SupportsIndex

import numpy as np

from hf_clm.data.prepared import damage, layout
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.manifest import StoredFile
from hf_clm.data.store.arrays import Arrays
from hf_clm.data.store.stamp import Stamp
from hf_clm.errors import UserError
from hf_clm.system import byte_ranges, disk, urls

_BYTES_VERIFIED_AT_EACH_START = 1 << 28  # Of a larger file, the cache remembers that it was sound.
_SECONDS_BETWEEN_LOOKS = 0.05


class ListedFile:
    """Pickling it copies none of its bytes."""

    def __init__(self, folder: CorpusFolder, name: str, listed: StoredFile, memory: Arrays | None = None) -> None:
        self.path = folder.path / name
        self.label = folder.label_of(name)
        self._listed = listed
        self._memory = memory
        self._mapped: _ArrayOfFile | None = None
        self._local: Path | None = None
        self._stamp: Stamp | None = None
        self._next_look = 0.0

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_mapped": None, "_next_look": 0.0}

    def check_size(self) -> None:
        with damage.reading(self.label):
            self._check_size(urls.size_of(self.path))

    def read(self) -> bytes:
        """For a small file."""
        with damage.reading(self.label):
            content = self.path.read_bytes()
        self._check_size(len(content))
        self._check_digest(layout.digest_of_bytes(content))
        return content

    def array(self, dtype: np.dtype) -> np.ndarray:
        if self._mapped is None:
            with damage.reading(self.label):
                self.check_size()
                self._local = byte_ranges.local_copy(self.path)
                self._stamp = Stamp.of(self._local)
                self._verify_once(self._local)
                self._mapped = byte_ranges.mapped(self._local).view(dtype).view(_ArrayOfFile)
            self._mapped.file = self
        return self._mapped

    def verify(self) -> None:
        with damage.reading(self.label):
            self._verify(byte_ranges.local_copy(self.path))

    def notice_changes(self) -> None:
        """If a mapped file has been written to, verify it again. A map outlives its file's removal."""
        if self._mapped is None or self._local is None or time.monotonic() < self._next_look:
            return
        stamp = Stamp.of(self._local)
        if stamp is not None and stamp != self._stamp:
            try:
                self._verify(self._local)
            except UserError as error:
                raise damage.during_run(error) from None
        self._stamp = stamp
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def _verify_once(self, local: Path) -> None:
        size = self._listed["bytes"]
        if self._memory is None or size <= _BYTES_VERIFIED_AT_EACH_START:
            self._verify(local)
        else:
            self._memory.value("verified", lambda: self._verify(local), items=size, key=[self._listed, self._stamp])

    def _verify(self, local: Path) -> None:
        try:
            self._check_size(local.stat().st_size)
            self._check_digest(disk.file_digest(local))
        except damage.DamagedCorpus:
            if local != self.path:  # The download may be at fault, so the next start makes another.
                local.unlink(missing_ok=True)
            raise

    def _check_size(self, size: int) -> None:
        if size != self._listed["bytes"]:
            raise damage.damaged(self.label, f"it has {size:,} bytes, and not {self._listed['bytes']:,}")

    def _check_digest(self, digest: str) -> None:
        if digest != self._listed["digest"]:
            raise damage.damaged(self.label, "it does not match its checksum")


class _ArrayOfFile(np.ndarray):
    """It is pickled as its file, so a spawned worker maps it and gets no copy."""

    file: ListedFile | None = None  # A slice has none.

    def __array_wrap__(  # type: ignore[override]
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> np.ndarray | np.generic:
        """What is computed from it is a plain array, or a plain number."""
        plain = array.view(np.ndarray)
        return plain[()] if return_scalar else plain

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if self.file is None:
            return self.view(np.ndarray).__reduce_ex__(protocol)
        return ListedFile.array, (self.file, self.dtype)
