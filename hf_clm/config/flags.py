"""Splitting a command line into a settings file and flags."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_SETTINGS_SUFFIXES = (".json", ".jsonc", ".json5", ".yaml", ".yml")
_FLAG = re.compile(r"--?[A-Za-z_]")


@dataclass
class CommandLine:
    file: Path | None = None
    flags: list[tuple[str, Any]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def split(
    argv: Sequence[str], kind_of: Callable[[str], str], is_settings_file: Callable[[Path, str], bool]
) -> CommandLine:
    """Take `--flag value`, `--flag=value`, a bare `--flag` and `--no_flag`, with dashes or underscores.

    `kind_of` says whether a key is a "switch", takes a "list", takes one "value", or is "unknown".
    `is_settings_file` says whether a file that follows a key's list is the settings file, and no part of the list.
    """
    line = CommandLine()
    files: list[str] = []
    words = list(argv)
    while words:
        word = words.pop(0)
        if not _is_flag(word):
            files.append(word)
            continue
        name, has_value, value = word.lstrip("-").partition("=")
        if name == "args.json":
            files.append(value if has_value else words.pop(0) if words and not _is_flag(words[0]) else "args.json")
            continue
        name = name.replace("-", "_")
        kind = kind_of(name)
        values = [value] if has_value else []
        while not has_value and words and not _is_flag(words[0]) and (kind == "list" or not values):
            if kind == "switch" and words[0].lower().endswith(_SETTINGS_SUFFIXES):
                break
            if values and (path := _existing_settings_path(words[0])) and is_settings_file(path, name):
                break
            values.append(words.pop(0))
        if kind == "unknown" and name.startswith("no_") and kind_of(name[3:]) == "switch" and not values:
            line.flags.append((name[3:], False))
        elif values:
            line.flags.append((name, values[0] if len(values) == 1 else values))
        elif kind in ("switch", "unknown"):
            line.flags.append((name, True))
        else:
            line.problems.append(f"--{name} needs a value.")
    if len(files) > 1:
        line.problems.append(
            f"only one settings file can be given, but there are {len(files)}: {', '.join(files)}. "
            "Write a setting as --key value."
        )
    line.file = Path(files[0]).expanduser() if files else None
    return line


def _existing_settings_path(word: str) -> Path | None:
    path = os.path.expanduser(word)
    return Path(path) if word.lower().endswith(_SETTINGS_SUFFIXES) and os.path.isfile(path) else None


def _is_flag(word: str) -> bool:
    return bool(_FLAG.match(word)) and " " not in word.partition("=")[0]
