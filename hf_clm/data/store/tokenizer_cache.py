"""A tokenizer trained on a corpus, kept beside the token store with its checksum."""

import contextlib
import os
from pathlib import Path

from tokenizers import Tokenizer

from hf_clm.system import console, disk


def read(path: Path) -> str | None:
    """None if it is absent or damaged. An earlier release kept no checksum, so its file need only load."""
    checksum = path.with_suffix(".checksum")
    if not os.path.exists(path):
        return None
    with contextlib.suppress(Exception):  # the tokenizers library raises a bare Exception
        if not checksum.exists() or checksum.read_text() == disk.file_digest(path):
            rules = path.read_text(encoding="utf-8")
            Tokenizer.from_str(rules)
            return rules
    console.warn(f"the trained tokenizer {path} is damaged, so it is trained again.")
    return None


def write(path: Path, rules: str) -> None:
    with contextlib.suppress(OSError):  # the token store reports a cache that cannot be written
        path.parent.mkdir(parents=True, exist_ok=True)
        disk.write_text(path, rules)
        disk.write_text(path.with_suffix(".checksum"), disk.file_digest(path))
