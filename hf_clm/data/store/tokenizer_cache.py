"""A tokenizer trained on a corpus, kept beside the token store with its checksum."""

import contextlib
import os
from pathlib import Path

from tokenizers import Tokenizer

from hf_clm.system import console, disk


def read(path: Path) -> str | None:
    """The tokenizer's JSON, or None if it is absent or damaged."""
    if not os.path.exists(path):
        return None
    with contextlib.suppress(Exception):  # The tokenizers library raises a bare Exception for JSON that it rejects.
        if _matches_checksum(path):
            tokenizer_json = path.read_text(encoding="utf-8")
            Tokenizer.from_str(tokenizer_json)
            return tokenizer_json
    console.warn(f"the trained tokenizer {path} is damaged, so it is trained again.")
    return None


def write(path: Path, tokenizer_json: str) -> None:
    with contextlib.suppress(OSError):  # The token store reports a cache that cannot be written.
        path.parent.mkdir(parents=True, exist_ok=True)
        disk.write_text(path, tokenizer_json)
        disk.write_text(_checksum_path(path), disk.file_digest(path))


def _matches_checksum(path: Path) -> bool:
    """The first release kept no checksum, so a file without one need only load."""
    checksum = _checksum_path(path)
    return not checksum.exists() or checksum.read_text() == disk.file_digest(path)


def _checksum_path(path: Path) -> Path:
    return path.with_suffix(".checksum")
