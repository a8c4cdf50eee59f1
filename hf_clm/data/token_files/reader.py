"""The ids of many token files, laid end to end. None reaches the model without having been checked."""

import bisect
import itertools
import time
from collections.abc import Iterator, Sequence

import numpy as np

from hf_clm.data.reading.rows import IGNORED
from hf_clm.data.store.documents import Tokens
from hf_clm.data.token_files import open_files
from hf_clm.data.token_files.token_file import TokenFile
from hf_clm.errors import RunError, UserError, first_line
from hf_clm.system.byte_ranges import ByteRanges
from hf_clm.system.urls import DataPath, RemotePath

_TYPES_HANDED_ON = (np.dtype(np.uint16), np.dtype(np.int32))  # Those of the token store. Others are converted.
_MOST_TOKENS_MAPPED = 1 << 29  # More may not stay in the system's memory, and so are read a step ahead.
_PAUSE_SECONDS_PER_FILE = 0.004
_SCAN_TOKENS = 1 << 21


class Reader:
    def __init__(self, files: Sequence[TokenFile], vocab_size: int) -> None:
        self.files = files
        self.vocab_size = vocab_size
        self.starts = [0, *itertools.accumulate(file.tokens for file in files)]
        masks = {number: file.mask.path for number, file in enumerate(files) if file.mask}
        self.has_labels = bool(masks)
        self._ranges = ByteRanges([*(file.path for file in files), *masks.values()])
        self._mask_numbers = {number: place for place, number in enumerate(masks, start=len(files))}  # In `_ranges`.
        self.verified = not self._ranges.is_remote and self.starts[-1] <= _MOST_TOKENS_MAPPED
        self._versions = [version_of(path) for path in self._ranges.paths]
        self._owner = object()
        self._last_looks = [0.0] * len(self._ranges.paths)

    def file_at(self, token: int) -> int:
        return bisect.bisect_right(self.starts, token) - 1

    def read(self, start: int, end: int) -> Tokens:
        number = self.file_at(start)
        if end <= self.starts[number + 1]:
            return self._tokens(number, start - self.starts[number], end - self.starts[number])
        return Tokens.join([self._tokens(*stretch) for stretch in self._by_file(start, end)])

    def _tokens(self, number: int, start: int, end: int) -> Tokens:
        ids = self._ids(number, start, end)
        if number not in self._mask_numbers:
            return Tokens(ids, labels=None)
        is_target = np.frombuffer(self._bytes(self._mask_numbers[number], start, end), np.uint8) > 0
        return Tokens(ids, labels=np.where(is_target, ids.astype(np.int32), IGNORED))

    def _ids(self, number: int, start: int, end: int) -> np.ndarray:
        file = self.files[number]
        ids = np.frombuffer(self._bytes(number, file.byte_of(start), file.byte_of(end)), file.dtype)
        check_ids(ids, file, first=start, vocab_size=self.vocab_size)
        return ids if file.dtype in _TYPES_HANDED_ON else ids.astype(np.int32)

    def scan(self, number: int) -> Iterator[tuple[int, np.ndarray]]:
        """All of a file's ids, in chunks, each after its place in the file."""
        file = self.files[number]
        for start in range(0, file.tokens, _SCAN_TOKENS):
            end = min(start + _SCAN_TOKENS, file.tokens)
            end_of_next = min(end + _SCAN_TOKENS, file.tokens)
            self._ranges.fetch_ahead([number], [file.byte_of(start)], [file.byte_of(end_of_next)])
            yield start, self._ids(number, start, end)

    def notice_changes(self) -> None:
        """There may be very many files, so each is looked at only as it is read."""

    def fetch_ahead(self, starts: np.ndarray, ends: np.ndarray) -> None:
        if not self._ranges.is_remote:
            return
        ranges = []
        for stretch in zip(starts.tolist(), ends.tolist(), strict=True):
            for number, start, end in self._by_file(*stretch):
                ranges.append((number, self.files[number].byte_of(start), self.files[number].byte_of(end)))
                if number in self._mask_numbers:
                    ranges.append((self._mask_numbers[number], start, end))
        if ranges:
            self._ranges.fetch_ahead(*zip(*ranges, strict=True))

    def _by_file(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Each file that the stretch lies in, with a start and an end among its own tokens."""
        while start < end:
            number = self.file_at(start)
            file_start, file_end = self.starts[number : number + 2]
            yield number, start - file_start, min(end, file_end) - file_start
            start = file_end

    def _bytes(self, number: int, start: int, end: int) -> bytes | memoryview:
        path = self._ranges.paths[number]
        content: bytes | memoryview
        try:
            self._check_unchanged(number)
            if self.verified or isinstance(path, RemotePath):
                content = self._ranges.read(number, start, end).data
            else:
                content = open_files.read(str(path), start, end, owner=self._owner)
        except OSError as error:
            cause = error.strerror or first_line(error)
            raise RunError(f"{path} cannot be read: {cause}. Restore it, and run the command again.") from error
        if len(content) < end - start:
            raise _written_to(path)
        return content

    def _check_unchanged(self, number: int) -> None:
        """The pause between two looks at a file grows with their number, so that many cost no more than one."""
        now = time.monotonic()
        if abs(now - self._last_looks[number]) > _PAUSE_SECONDS_PER_FILE * len(self.files):
            path = self._ranges.paths[number]
            if version_of(path) != self._versions[number]:
                raise _written_to(path)
            self._last_looks[number] = now


def _written_to(path: DataPath) -> RunError:
    return RunError(f"{path} was written to during the run. If its ids are the same, run the command again.")


def version_of(path: DataPath) -> str:
    """It changes when the file is written to, but not when it is moved."""
    if isinstance(path, RemotePath):
        return path.file.version
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"


def check_ids(ids: np.ndarray, file: TokenFile, first: int, vocab_size: int) -> None:
    """`ids` begin at the file's token `first`."""
    kind = ids.dtype.kind
    if not len(ids) or (kind != "f" and ids.max() < vocab_size and (kind == "u" or ids.min() >= 0)):
        return
    is_sound = (ids >= 0) & (ids < vocab_size)
    if kind == "f":
        is_sound &= ids == np.floor(ids)
    if not is_sound.all():
        wrong = int(is_sound.argmin())
        raise _wrong_id(file, token=first + wrong, value=ids.item(wrong), vocab_size=vocab_size)


def _wrong_id(file: TokenFile, token: int, value: float, vocab_size: int) -> UserError:
    place = f"{file.path}, token {token + 1} (at byte {file.byte_of(token)})"
    if file.documents:
        place += f", in {file.documents.unit} {file.documents.number_at(token)}"
    question = "Was this file made with another tokenizer?"
    if value < 0:
        question = "It is negative, so does this file hold labels or padding?"
    elif not float(value).is_integer():
        question = "It is no whole number, so does this file hold something else?"
    if not file.states_dtype:
        question += f" Or is token_dtype {file.dtype.name} wrong?"
    return UserError(f"{place}: token id {value} is outside the model's vocabulary of {vocab_size}. {question}")
