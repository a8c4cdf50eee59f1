"""Arrays and small values that follow from a corpus. They are built once, and then mapped by every process.

Those that are built together lie in a folder `CACHE/arrays-v1/DIGEST/NAME-KEY/`, which gets its name when it is whole.
Nothing here is precious: what is missing or damaged is built again.
"""

import contextlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, cast

import filelock
import numpy as np

from hf_clm.data.store import usage
from hf_clm.data.store.allowance import Allowance
from hf_clm.data.store.array_builder import Builder
from hf_clm.data.store.array_file import ArrayFile, ArrayRecord
from hf_clm.data.store.index import Damaged
from hf_clm.data.store.location import is_read_only, spare_cache, writing_to
from hf_clm.errors import RunError
from hf_clm.system import console, disk
from hf_clm.system.types import JsonObject

FORMAT_VERSION = 1
_RECORD = "arrays.json"
# Arrays of up to so many items are built in the heap at each start, while the allowance of bytes lasts.
_MOST_ITEMS_IN_HEAP = 1 << 15
_IN_HEAP = Allowance(1 << 24)
_ITEMS_WORTH_A_NOTE = 30_000_000  # Going through so many takes some seconds.
_LATEST_KEPT_OPEN = 2  # Of a name that has a `keep`.
_PAUSE_SECONDS_PER_FILE = 0.004

Value = TypeVar("Value")


@dataclass
class Built:
    """Arrays that were built together. They are read-only, and pickling copies none that is mapped."""

    arrays: dict[str, np.ndarray]
    values: JsonObject
    files: list[ArrayFile] = field(default_factory=list)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]


class Arrays:
    """Those of the corpus with this digest. Without a cache, they are all in the heap.

    `parent` has the arrays that this corpus is itself made of, which are watched and verified with its own.
    `used_for` names the data in the listing of the cache.
    """

    def __init__(
        self, cache: Path | None = None, digest: str = "", parent: "Arrays | None" = None, used_for: str = ""
    ) -> None:
        self._cache = cache
        self._digest = digest
        self._parent = parent
        self._used_for = used_for
        self._built: dict[str, Built] = {}
        self._may_be_removed: set[str] = set()  # The names that have a `keep`.
        self._next_look = 0.0

    def child(self, digest: str) -> "Arrays":
        """For a corpus that is made of these arrays."""
        return Arrays(self._cache, digest, parent=self, used_for=self._used_for)

    def get(
        self, name: str, build: Callable[[Builder], None], *, items: int, key: object = None, keep: int | None = None
    ) -> Built:
        """Call `build`, unless some process has done so for this name and key.

        `key` is JSON, and holds all that the result depends on beside the corpus. If a release builds something else
        under the same name, it needs another key. `items` is about how many documents or samples `build` goes through.
        With `keep`, only so many results of this name stay, those last used. A process that maps another keeps its map.
        """
        label = f"{name}-{disk.digest_of(key)}"
        built = self._built.pop(label, None)
        if built is None:
            if self._cache is None:
                built = _build_in_heap(build)
            elif items <= _MOST_ITEMS_IN_HEAP and _IN_HEAP.left > 0:
                built = _build_in_heap(build)
                _IN_HEAP.take(sum(array.nbytes for array in built.arrays.values()), owner=built)
            else:
                folder, built = self._open_or_build(self._cache, label, build, items=items)
                if keep is not None:
                    _keep_last_used(folder, name, keep)
        self._built[label] = built
        if keep is not None:
            self._may_be_removed.add(name)
            for old in [each for each in list(self._built) if _name_in(each) == name][:-_LATEST_KEPT_OPEN]:
                self._built.pop(old, None)
        return built

    def value(
        self, name: str, compute: Callable[[], Value], *, items: int, key: object = None, keep: int | None = None
    ) -> Value:
        """As `get`, for one JSON value."""

        def build(builder: Builder) -> None:
            builder.values[name] = compute()

        return cast(Value, self.get(name, build, items=items, key=key, keep=keep).values[name])

    def notice_changes(self) -> None:
        """Raise if a file has been damaged since it was opened. Call it before reading a sample or a batch."""
        if time.monotonic() < self._next_look:
            return
        files = self._files()
        for file in files:
            file.notice_changes()
        self._next_look = time.monotonic() + _PAUSE_SECONDS_PER_FILE * len(files)

    def verify_whole(self) -> None:
        """Call it before something lasting is made of these arrays."""
        for file in self._files():
            file.notice_changes()
            file.verify_whole()

    def __getstate__(self) -> dict[str, object]:
        lasting = {label: built for label, built in self._built.items() if _name_in(label) not in self._may_be_removed}
        return {**self.__dict__, "_built": lasting, "_next_look": 0.0}

    def _files(self) -> list[ArrayFile]:
        files = [file for built in list(self._built.values()) for file in built.files]
        return files + self._parent._files() if self._parent else files

    def _open_or_build(
        self, cache: Path, label: str, build: Callable[[Builder], None], items: int
    ) -> tuple[Path, Built]:
        entry = cache / f"arrays-v{FORMAT_VERSION}" / self._digest
        usage.hold(cache, entry, self._used_for)
        with contextlib.suppress(Damaged):
            return entry / label, _open(entry / label)
        if is_read_only(entry):
            spare = spare_cache(cache)
            entry = spare / entry.relative_to(cache)
            usage.hold(spare, entry, self._used_for)
        folder = entry / label
        with writing_to(entry, "the cache's"):
            entry.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(entry / f"{label}.lock"):
                try:
                    return folder, _open(folder)  # Another process may have built it while this one waited.
                except Damaged as damage:
                    if (folder / _RECORD).exists():
                        console.warn(f"the cache's {folder} is damaged: {damage}. It is made again.")
                if items >= _ITEMS_WORTH_A_NOTE:
                    console.note(f"indexing {self._used_for or 'the data'}. The result is kept in {entry.parent}.")
                self.verify_whole()
                _build_in_folder(folder, build)
                try:
                    return folder, _open(folder)
                except Damaged as damage:
                    problem = f"the cache's {folder} is damaged as soon as it is written: {damage}"
                    raise RunError(f"{problem}. Set cache_dir.") from None


def _name_in(label: str) -> str:
    return label.rpartition("-")[0]


def _build_in_heap(build: Callable[[Builder], None]) -> Built:
    builder = Builder(folder=None)
    build(builder)
    # Values go through JSON here too, so that a tuple is a list whatever the corpus's size.
    return Built(builder.finish_in_heap(), json.loads(json.dumps(builder.values)))


def _build_in_folder(folder: Path, build: Callable[[Builder], None]) -> None:
    """The caller holds the folder's lock, so any unfinished one is of a process that was killed."""
    for unfinished in folder.parent.glob(f"_{folder.name}.*"):
        shutil.rmtree(unfinished, ignore_errors=True)
    unfinished = folder.with_name(f"_{folder.name}.{uuid.uuid4().hex[:8]}")
    unfinished.mkdir()
    try:
        builder = Builder(unfinished)
        build(builder)
        _write_record(unfinished, builder.finish_files(), builder.values)
        if folder.exists():
            shutil.rmtree(folder)
        os.replace(unfinished, folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _keep_last_used(folder: Path, name: str, keep: int) -> None:
    """`folder` is being used. The others are those of the same name beside it."""
    with contextlib.suppress(OSError):  # The cache may be read-only, or another process may be doing the same.
        os.utime(folder)
        namesakes = [path for path in folder.parent.iterdir() if re.fullmatch(rf"{name}-[0-9a-f]+", path.name)]
        for old in sorted(namesakes, key=lambda path: (path == folder, path.stat().st_mtime_ns))[:-keep]:
            (old / _RECORD).unlink(missing_ok=True)
            shutil.rmtree(old)
            old.with_suffix(".lock").unlink(missing_ok=True)


def _write_record(folder: Path, arrays: dict[str, ArrayRecord], values: JsonObject) -> None:
    record = json.loads(json.dumps({"format_version": FORMAT_VERSION, "arrays": arrays, "values": values}))
    disk.write_text(folder / _RECORD, json.dumps({**record, "checksum": disk.digest_of(record)}))


def _open(folder: Path) -> Built:
    try:
        record = disk.read_json(folder / _RECORD)
        is_sound = record.pop("checksum") == disk.digest_of(record) and record["format_version"] == FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"its {_RECORD} cannot be read") from error
    if not is_sound:
        raise Damaged(f"its {_RECORD} has changed")
    files = {}
    for name, array_record in record["arrays"].items():
        try:
            files[name] = ArrayFile(folder / name, array_record)
        except Damaged as damage:
            raise Damaged(f"{name}: {damage}") from None
    current = {name: file.record for name, file in files.items()}
    if current != record["arrays"]:
        # They have been copied, say, and so were verified whole. The next start need not do that again.
        with contextlib.suppress(OSError):
            _write_record(folder, current, record["values"])
    return Built({name: file.array() for name, file in files.items()}, record["values"], list(files.values()))
