"""Splitting a command line into a settings file and flags."""

import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from hf_clm.config import wandb_agent
from hf_clm.config.files import JSON_SUFFIXES, YAML_SUFFIXES

_FLAG_START = re.compile(r"--?[A-Za-z_]")  # A negative number is no flag.
# The legacy script names its settings file with `--args.json FILE`. Without a value, the flag means that very file.
_LEGACY_FILE_FLAG = "args.json"
_TRLS_FILE_FLAG = "config"

# What follows a key on the command line: an optional true or false, several words, or one. Or no option has the key.
Kind: TypeAlias = Literal["switch", "list", "value", "unknown"]


class Flag(NamedTuple):
    name: str
    value: bool | str | list[str]


@dataclass
class CommandLine:
    file: Path | None = None
    agents_file: Path | None = None  # the parameters from `wandb agent`, which count as flags
    names_file_as_trl_does: bool = False
    flags: list[Flag] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def split(
    argv: Sequence[str], kind_of: Callable[[str], Kind], is_settings_file: Callable[[Path, str], bool]
) -> CommandLine:
    """Take `--flag value`, `--flag=value`, a bare `--flag` and `--no_flag`, with dashes or underscores.

    `is_settings_file` says whether a file that follows a key's list is the settings file, and no item of the list.
    """
    line = CommandLine()
    files: list[str] = []
    words = deque(argv)
    while words:
        word = words.popleft()
        if wandb_agent.is_parameter_file(word):
            line.agents_file = Path(word)
            continue
        if not _is_flag(word):
            files.append(word)
            continue

        name, equals_sign, attached_value = word.lstrip("-").partition("=")
        if name == _LEGACY_FILE_FLAG:
            files.append(attached_value if equals_sign else _take_legacy_file(words))
            continue
        if name == _TRLS_FILE_FLAG and (equals_sign or _value_follows(words)):
            files.append(attached_value if equals_sign else words.popleft())
            line.names_file_as_trl_does = True
            continue
        if name == _TRLS_FILE_FLAG:
            line.problems.append("--config needs a settings file.")
            continue

        option, dot, entry = name.partition(".")  # The name of a mixture's source may have a dash.
        name = option.replace("-", "_") + dot + entry
        kind = kind_of(name)
        if equals_sign:
            values = [attached_value]
        elif kind == "list":
            values = _take_list(words, name, is_settings_file)
        else:
            values = _take_optional_value(words, is_switch=kind == "switch")

        if values:
            line.flags.append(Flag(name, value=values[0] if len(values) == 1 else values))
        elif kind == "unknown" and name.startswith("no_") and kind_of(name.removeprefix("no_")) == "switch":
            line.flags.append(Flag(name.removeprefix("no_"), value=False))
        elif kind in ("switch", "unknown"):  # An unknown key is reported later, with a suggestion.
            line.flags.append(Flag(name, value=True))
        else:
            line.problems.append(f"--{name} needs a value.")

    if files:
        line.file = Path(files[0]).expanduser()
    if len(files) > 1:
        line.problems.append(
            f"only one settings file can be given, but there are {len(files)}: {', '.join(files)}. "
            "Write a setting as --key value."
        )
    return line


def _take_legacy_file(words: deque[str]) -> str:
    return words.popleft() if _value_follows(words) else _LEGACY_FILE_FLAG


def _take_optional_value(words: deque[str], is_switch: bool) -> list[str]:
    """The next word, or nothing. In `--bf16 run.yaml` the file is not the switch's value."""
    if not _value_follows(words):
        return []
    if is_switch and _has_settings_suffix(words[0]):
        return []
    return [words.popleft()]


def _take_list(words: deque[str], name: str, is_settings_file: Callable[[Path, str], bool]) -> list[str]:
    """The words up to the next flag or the settings file. The first word is always an item."""
    items: list[str] = []
    while _value_follows(words):
        if items and _has_settings_suffix(words[0]):
            path = os.path.expanduser(words[0])
            if os.path.isfile(path) and is_settings_file(Path(path), name):
                break
        items.append(words.popleft())
    return items


def _value_follows(words: deque[str]) -> bool:
    return len(words) > 0 and not _is_flag(words[0])


def _has_settings_suffix(word: str) -> bool:
    return word.lower().endswith(JSON_SUFFIXES + YAML_SUFFIXES)


def _is_flag(word: str) -> bool:
    """A quoted prompt may start with a dash too, but has a space in what would be the flag's name."""
    name = word.partition("=")[0]
    return _FLAG_START.match(word) is not None and " " not in name
