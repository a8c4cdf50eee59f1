"""Knowing inputs by their content, without ever hashing an unchanged file twice.

A file's stamp, such as its inode with its size and times, does not depend on how its path is spelled. One memo for
the whole cache maps stamps to digests. It is spread over some files, to which each digest is appended as soon as it is
known. So a kill loses one file's hashing, and a start reads and locks only the parts that it needs.
"""

import contextlib
import functools
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeGuard

import filelock
import xxhash

from hf_clm.data.reading.inputs import FileInput, StoredInput
from hf_clm.system import disk

_MEMO_PARTS = 64
_BYTES_UNDER_ONE_LOCK = 64 << 20  # Locking costs more than hashing a small file, and other starts must not wait long.
_DIGEST = re.compile("[0-9a-f]{32}")
# Whatever else a part holds is passed over. A damaged digest is that of no file, so at worst it is tokenized again.
_MEMO_LINE = re.compile(rb"([0-9a-f]{32}) ([0-9a-f]{32})\n")
_FORMER_MEMO = re.compile(r"[0-9a-f]{16}\.json")
_WHOLE_SECONDS = "0" * 9  # the end of a stamp whose time has no nanoseconds


def fingerprints_of(inputs: Sequence[StoredInput], memo_folder: Path, use_memo: bool) -> list[str]:
    """Without `use_memo`, files are hashed even if they seem unchanged."""
    files = [item for item in inputs if _is_local_file(item)]
    of_files = _memo_in(memo_folder.absolute()).fingerprints(files, use_memo)
    # No other input is known by hashing a file.
    return [of_files[item] if _is_local_file(item) else item.fingerprint({}) for item in inputs]


def _is_local_file(item: StoredInput) -> TypeGuard[FileInput]:
    return isinstance(item, FileInput) and isinstance(item.path, Path)


class _StampedFile(NamedTuple):
    file: FileInput
    stamp: str
    key: str  # in the memo


class _MemoPart:
    """A file with a key and a digest on each line, and what this process has read of it."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.digests: dict[str, str] = {}
        self._bytes_read = 0

    def read_new_lines(self) -> None:
        try:
            with open(self.file, "rb") as stream:
                if stream.seek(0, os.SEEK_END) < self._bytes_read:  # It has been deleted, and begun again.
                    self._bytes_read = 0
                stream.seek(self._bytes_read)
                new = stream.read()
        except OSError:
            return
        self._bytes_read += new.rfind(b"\n") + 1
        self.digests |= {key.decode(): digest.decode() for key, digest in _MEMO_LINE.findall(new)}

    def add(self, key: str, digest: str) -> None:
        self.digests[key] = digest
        # A read-only store still opens.
        with contextlib.suppress(OSError), open(self.file, "a", encoding="ascii", newline="") as stream:
            stream.write(f"{key} {digest}\n")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Where the cache cannot be written or locked, two processes may hash the same file."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self.file.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.file.with_suffix(".lock"), fallback_to_soft=False))
            yield


class _Memo:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._has_listed_former_memos = False
        self._parts = [_MemoPart(folder / f"files-{number:02}.txt") for number in range(_MEMO_PARTS)]
        self._former_memos: set[str] = set()
        self._former_digests: dict[str, str] = {}  # by stamp

    def fingerprints(self, files: Sequence[FileInput], use_memo: bool) -> dict[StoredInput, str]:
        self._has_listed_former_memos = False
        found: dict[StoredInput, str] = {}
        unknown: dict[_MemoPart, deque[_StampedFile]] = defaultdict(deque)
        for file in files:
            stamp = file.stamp()
            key = _key(file, stamp)
            part = self._parts[int(key, 16) % _MEMO_PARTS]
            if key not in part.digests and part not in unknown:
                part.read_new_lines()
            if use_memo and key in part.digests:
                found[file] = file.fingerprint({stamp: part.digests[key]})
            else:
                unknown[part].append(_StampedFile(file, stamp, key))

        for part, waiting in unknown.items():
            while waiting:
                with part.locked():
                    part.read_new_lines()  # Another process may have hashed the files while this one waited.
                    hashed_bytes = 0
                    while waiting and hashed_bytes < _BYTES_UNDER_ONE_LOCK:
                        stamped = waiting.popleft()
                        found[stamped.file] = self._learn(stamped, part, use_memo)
                        hashed_bytes += stamped.file.size
        return found

    def _learn(self, stamped: _StampedFile, part: _MemoPart, use_memo: bool) -> str:
        """The file's fingerprint. It is remembered unless the file is too new for its stamp to be trusted."""
        file, stamp, key = stamped
        digest = (part.digests.get(key) or self._former_digest(stamp)) if use_memo else None
        known = {stamp: digest} if digest else {}
        fingerprint = file.fingerprint(known)
        if stamp in known and known[stamp] != part.digests.get(key):
            part.add(key, known[stamp])
        return fingerprint

    def _former_digest(self, stamp: str) -> str | None:
        """Earlier releases kept a memo for each working folder and first file. Their stamps serve from anywhere."""
        if not self._has_listed_former_memos:
            self._has_listed_former_memos = True
            with contextlib.suppress(OSError):
                for name in set(os.listdir(self.folder)) - self._former_memos:
                    if _FORMER_MEMO.fullmatch(name):
                        self._former_memos.add(name)
                        self._former_digests |= _read_former_memo(self.folder / name)
        return self._former_digests.get(stamp)


@functools.lru_cache(maxsize=1)
def _memo_in(folder: Path) -> _Memo:
    """All the sources of a mixture share it, so that each line is read once."""
    return _Memo(folder)


def _key(file: FileInput, stamp: str) -> str:
    # Disk images number their inodes alike and may give all their files one time, so the path must tell them apart.
    paths = [os.path.realpath(path) for path in file.files()] if stamp.endswith(_WHOLE_SECONDS) else []
    return xxhash.xxh3_128_hexdigest(repr([stamp, *paths]).encode())


def _read_former_memo(memo: Path) -> dict[str, str]:
    try:
        return {stamp: digest for stamp, digest in disk.read_json(memo).items() if _DIGEST.fullmatch(digest)}
    except (OSError, ValueError, AttributeError, TypeError):
        return {}
