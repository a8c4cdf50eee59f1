"""Reading a JSON or YAML settings file, however its author's editor saved it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from hf_clm.errors import UserError, first_line
from hf_clm.system.encoding import detect_encoding

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|#[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|(?<=[^\s\[{{,])\s*,(?=\s*[\]}}])")
_MAX_BYTES = 4 << 20


def read_mapping(path: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The file's keys and values. In YAML, `${key}` sees `overrides` before the file's own value."""
    text = read_text(path)
    if not text.strip():
        raise UserError(f"{path} is empty. Put the settings in it, or give them as flags.")
    suffix = path.suffix.lower()
    is_json = suffix in (".json", ".jsonc", ".json5") or (suffix not in (".yaml", ".yml") and text.lstrip()[0] == "{")
    try:
        return parse_json(text, str(path)) if is_json else _parse_yaml(text, path, overrides or {})
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a settings file.") from None


def read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        raise UserError(f"{path}: no such file. Relative paths start at {Path.cwd()}.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Give a JSON or YAML settings file.") from None
    if len(raw) > _MAX_BYTES:
        raise UserError(f"{path} is too large for a settings file. To train on it, pass it as --train_file.")
    encoding, mark = detect_encoding(raw)
    try:
        return raw[mark:].decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not valid {encoding.upper()}. Save the file as UTF-8.") from None


def key_lines(path: Path) -> dict[str, int]:
    """The line on which each key first stands, for error messages."""
    lines: dict[str, int] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        for key in re.findall(r"""(?:^|[{,])\s*["']?([\w.-]+)["']?\s*:""", line):
            lines.setdefault(key, number)
    return lines


def interpolated_keys(path: Path) -> set[str]:
    """Keys that others refer to as `${key}`. They need not be settings themselves."""
    return set(re.findall(r"\$\{\s*\.*([\w-]+)[\w.\[\]-]*\s*\}", read_text(path)))


def parse_json(text: str, label: str) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                found = [text.count("\n", 0, m.start()) + 1 for m in re.finditer(rf'"{re.escape(key)}"\s*:', text)]
                where = f", line {found[-1]}" if found else ""
                raise UserError(f"{label}{where}: duplicate key {key!r}. Keep one of the two.")
            result[key] = value
        return result

    # Blanks in place of what is removed keep the line and column of a later error right.
    for pattern in (_COMMENT, _TRAILING_COMMA):
        text = pattern.sub(lambda match: match.group(1) or re.sub(r"[^\n]", " ", match.group()), text)
    try:
        value = json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        hint = " To train on this file, pass it as --train_file." if error.msg == "Extra data" else " Fix that line."
        raise UserError(
            f"{label}, line {error.lineno}, column {error.colno}: malformed JSON ({error.msg}).{hint}"
        ) from None
    if not isinstance(value, dict):
        raise UserError(f'{label} must hold one object of settings, as in {{"key": value}}.')
    return value


def _parse_yaml(text: str, path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise UserError(f"{path} must hold `key: value` lines. To train on this file, pass it as --train_file.")
        config: Any = OmegaConf.create(text)
        keys = list(config)
        for key in interpolated_keys(path) & set(overrides):
            value = overrides[key]
            config[key] = value.replace("${", "\\${") if isinstance(value, str) else value
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=False)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{where}: malformed YAML ({error.problem}). Fix that line.") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        where = f", key {full_key}" if (full_key := getattr(error, "full_key", None)) else ""
        raise UserError(f"{path}{where}: {first_line(error)}. Fix or remove it.") from None
    return {str(key): resolved[key] for key in keys}
