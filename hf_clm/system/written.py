"""What a run wrote into its folder, and whether each file is still as the run left it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from hf_clm.system import disk
from hf_clm.system.run_files import CHECKPOINT, LOGS, MANIFEST, MODEL_CARD, STEP_KEY, TRAINER_STATE

_LONGEST_LOG_LINE = 2**24  # bytes


@dataclass
class Written:
    """Names are relative to `folder`, with forward slashes."""

    folder: Path
    # For each file, the checksum of every content that the run has given it.
    checksums: dict[str, set[str]] = field(default_factory=dict)
    # The scratch folders that are open. Everything in them is the run's.
    scratch: set[str] = field(default_factory=set)

    def add(self, files: Mapping[str, str]) -> None:
        """`files` has a checksum for each name."""
        for name, file_checksum in files.items():
            self.checksums.setdefault(name, set()).add(file_checksum)

    def knows(self, name: str) -> bool:
        """Whether the run ever wrote a file of this name, or into a folder of this name."""
        return name in self.checksums or any(known.startswith(name + "/") for known in self.checksums)

    def owns(self, name: str) -> bool:
        """Whether this file is there, and as the run left it."""
        path = self.folder / name
        if name not in self.checksums or not path.is_file() or self._leads_through_a_link(name):
            return False
        if self._is_in_our_checkpoint(name):
            return True
        if name in LOGS:
            return self._is_unchanged(name) and _has_only_our_lines(path)
        return self._is_unchanged(name)

    def _leads_through_a_link(self, name: str) -> bool:
        path = self.folder
        for component in Path(name).parts:
            path /= component
            if path.is_symlink():
                return True
        return False

    def _is_in_our_checkpoint(self, name: str) -> bool:
        """A checkpoint is too large to read at each pruning, and its damaged files are still the run's.

        So either of two small files vouches for all that the run put there, except a card, which users edit.
        """
        top_folder = Path(name).parts[0]
        if not CHECKPOINT.fullmatch(top_folder) or Path(name).name == MODEL_CARD:
            return False
        return self._is_unchanged(f"{top_folder}/{MANIFEST}") or self._is_unchanged(f"{top_folder}/{TRAINER_STATE}")

    def _is_unchanged(self, name: str) -> bool:
        path = self.folder / name
        return name in self.checksums and path.is_file() and checksum(path) in self.checksums[name]


def checksum(path: Path) -> str:
    """A log grows, so its first line stands for it. Any other file counts whole."""
    if path.name in LOGS:
        with open(path, "rb") as file:
            return xxhash.xxh3_128_hexdigest(file.readline(_LONGEST_LOG_LINE))
    return disk.file_digest(path)


def checksum_of_text(name: str, text: str) -> str:
    """The checksum that the file `name` will have once `text` is written to it."""
    if name in LOGS:
        first_line, line_break, _ = text.partition("\n")
        text = first_line + line_break
    return xxhash.xxh3_128_hexdigest(text.encode())


def _has_only_our_lines(log: Path) -> bool:
    with open(log, "rb") as file:
        for line in file:
            # A kill may cut the last line short, and a power cut may leave zeros.
            is_damaged = not line.endswith(b"\n") or b"\0" in line
            if STEP_KEY not in line and not is_damaged:
                return False
    return True
