"""A first look at token files: a digest of their content, and a check of their ids before the weights load.

Small files are read whole, and of large ones only some stretches. Those follow from the sizes alone, so the digest
is the same wherever the files lie. It enters the identity of stored runs, and so the choice never changes.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import xxhash

from hf_clm.data.reading.opening import read_errors_named
from hf_clm.data.store.arrays import Arrays
from hf_clm.data.token_files.reader import check_ids, version_of
from hf_clm.data.token_files.token_file import TokenFile, map_over_files, read_few_bytes
from hf_clm.system import console, disk
from hf_clm.system.urls import DataPath, stamp_of

_MOST_BYTES_READ_WHOLE = 64 << 20  # Of a source's ids, and again of its indexes and masks.
_STRETCHES = 256  # Spread over all its files, beside the start and the end of each.
_STRETCH_BYTES = 4096
_CHUNK_BYTES = 1 << 20
_FILE_TIME_TICK_SECONDS = 0.05
_FEWEST_IDS_JUDGED = 64
_LARGEST_HIGH_HALF = 7  # Of an id in any vocabulary, at 16 bits a half.


class Survey(TypedDict):
    digest: str
    is_whole: bool  # Whether the digest is of every byte.
    warnings: list[str]


class _Stretch(NamedTuple):
    """Some bytes of a file."""

    path: DataPath
    start: int
    end: int
    file: TokenFile | None  # None in an index or a mask.

    def read(self) -> bytes:
        if self.end - self.start <= _STRETCH_BYTES:
            return read_few_bytes(self.path, self.start, self.end)
        with read_errors_named(self.path), self.path.open("rb") as stream:
            stream.seek(self.start)
            return stream.read(self.end - self.start)


def survey(files: Sequence[TokenFile], vocab_size: int, cache: Path, label: str) -> Survey:
    """The cache remembers it for as long as no file changes."""
    paths = [path for file in files for path in file.paths()]
    key = disk.digest_of([[stamp_of(path) for path in paths], [file.dtype.str for file in files]])
    arrays = Arrays(cache if all(map(_has_reliable_stamp, paths)) else None, key, used_for=label)

    def take() -> Survey:
        result = _take(files, vocab_size)
        if not result["is_whole"]:
            _warn_if_rewritten(paths, Arrays(cache, result["digest"], used_for=label))
        return result

    return arrays.value("survey", take, items=sum(file.tokens for file in files), key=vocab_size)


def _take(files: Sequence[TokenFile], vocab_size: int) -> Survey:
    of_ids = [_Stretch(file.path, file.offset, file.byte_of(file.tokens), file) for file in files]
    of_indexes = [_Stretch(head.path, 0, head.size, None) for file in files for head in file.companions()]
    stretches = _to_read(of_ids) + _to_read(of_indexes)

    def digest_after_check(stretch: _Stretch) -> str:
        content = stretch.read()
        if file := stretch.file:
            first = (stretch.start - file.offset) // file.dtype.itemsize
            check_ids(np.frombuffer(content, file.dtype), file, first=first, vocab_size=vocab_size)
        return xxhash.xxh3_64_hexdigest(content)

    digests = map_over_files(digest_after_check, stretches, paths=[file.path for file in files])
    shapes = [(file.dtype.str, file.tokens, getattr(file.documents, "width", None)) for file in files]
    return Survey(
        digest=disk.digest_of([shapes, digests]),
        is_whole=max(_bytes_in(of_ids), _bytes_in(of_indexes)) <= _MOST_BYTES_READ_WHOLE,
        warnings=_dtype_warnings(files),
    )


def _to_read(contents: list[_Stretch]) -> list[_Stretch]:
    total = _bytes_in(contents)
    stretches = []
    for whole in contents:
        if total <= _MOST_BYTES_READ_WHOLE:
            length = _CHUNK_BYTES
            starts = list(range(whole.start, whole.end, length))
        else:
            length = _STRETCH_BYTES
            distance = max(length, total // _STRETCHES // length * length)
            starts = [*range(whole.start, whole.end, distance), max(whole.start, whole.end - length)]
        stretches += [whole._replace(start=start, end=min(start + length, whole.end)) for start in starts]
    return stretches


def _bytes_in(stretches: list[_Stretch]) -> int:
    return sum(stretch.end - stretch.start for stretch in stretches)


def _dtype_warnings(files: Sequence[TokenFile]) -> list[str]:
    """Ids that are read at half their width all lie within the vocabulary, so no other check would notice."""
    file = next((file for file in files if not file.states_dtype and file.tokens >= _FEWEST_IDS_JUDGED), None)
    if file is None:
        return []
    ids = file.read_few(0, min(file.tokens, _STRETCH_BYTES))
    if ids[1::2].max() > _LARGEST_HIGH_HALF or ids[::2].max() <= _LARGEST_HIGH_HALF:
        return []
    return [
        f"every second id at the start of {file.path} is 0 or nearly so. Is token_dtype {file.dtype.name} too narrow?"
    ]


def _has_reliable_stamp(path: DataPath) -> bool:
    """File times tick coarsely, so a file written just now may change again under the same stamp."""
    return not isinstance(path, Path) or abs(time.time() - path.stat().st_ctime) > _FILE_TIME_TICK_SECONDS


def _warn_if_rewritten(paths: list[DataPath], arrays_of_content: Arrays) -> None:
    """An edit between the stretches leaves the digest as it was, but not the file's time."""
    versions = [version_of(path) for path in paths]
    places = [str(path.resolve()) for path in paths]
    earlier = arrays_of_content.value("versions", lambda: versions, items=_MOST_BYTES_READ_WHOLE, key=places)
    for path, then, now in zip(paths, earlier, versions, strict=True):
        if then != now:
            console.warn(
                f"{path} has been written to since it was first read. It is too large to compare whole, and its size "
                "and the parts compared are the same, so it counts as the same data."
            )
            return
