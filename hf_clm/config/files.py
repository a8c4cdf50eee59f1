"""Reading a JSON or YAML settings file, however its author's editor saved it."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import yaml

from hf_clm.errors import UserError, first_line
from hf_clm.system.encoding import detect_encoding
from hf_clm.system.types import Json, JsonObject

if TYPE_CHECKING:
    from omegaconf import DictConfig

JSON_SUFFIXES = (".json", ".jsonc", ".json5")
YAML_SUFFIXES = (".yaml", ".yml")
_MAX_BYTES = 4 * 2**20

# The next two patterns match a string first, as group 1, so that nothing within a string is taken for their target.
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|#[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|(?<=[^\s\[{{,])\s*,(?=\s*[\]}}])")
# A key of JSON or YAML, quoted or not, at the start of a line or after `{` or `,`.
_KEY = re.compile(r"""(?:^|[{,])\s*["']?([\w.-]+)["']?\s*:""")
# OmegaConf's `${key}` or `${key.inner}`. Group 1 is the key.
_INTERPOLATION = re.compile(r"\$\{\s*\.*([\w-]+)[\w.\[\]-]*\s*\}")
# The values of these keys go to the model as they are, so a `${` in them is text. OmegaConf sees a stand-in for it.
_KEYS_OF_PLAIN_TEXT = ("prompt_format", "chat_template_kwargs", "add_tokens", "eos_token", "pad_token")
_HIDDEN_INTERPOLATION = "\uf8fe{"


@dataclass(frozen=True)
class SettingsFile:
    """A file as it was when it was read. A sweep comes back to it for hours, during which it may be edited."""

    path: Path
    text: str

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path)
        if not text.strip():
            raise UserError(f"{path} is empty. Put the settings in it, or give them as flags.")
        return cls(path, text)

    def mapping(
        self, overrides: Mapping[str, Json] | None = None, is_wanted: Callable[[str], bool] = lambda key: True
    ) -> JsonObject:
        """The wanted keys and their values. In YAML, `${key}` sees `overrides` before the file's own value."""
        try:
            if _is_json(self.path, self.text):
                return {key: value for key, value in parse_json(self.text, str(self.path)).items() if is_wanted(key)}
            return _parse_yaml(self, overrides or {}, is_wanted)
        except RecursionError:
            raise UserError(f"{self.path} is nested too deeply to be a settings file.") from None

    def key_lines(self, from_line: int = 1) -> dict[str, int]:
        """The line on which each key first stands, for error messages."""
        lines: dict[str, int] = {}
        for number, line in enumerate(self.text.split("\n")[from_line - 1 :], start=from_line):
            for key in _KEY.findall(line):
                lines.setdefault(key, number)
        return lines

    def place_of(self, key: str, from_line: int = 1) -> str:
        """As in "run.yaml, line 3"."""
        line = self.key_lines(from_line).get(key)
        return f"{self.path}, line {line}" if line else str(self.path)

    def interpolated_keys(self) -> set[str]:
        """Keys that others refer to as `${key}`. They need not be settings themselves."""
        return set(_INTERPOLATION.findall(_with_plain_text_hidden(self.text)))


def read_mapping(path: Path) -> JsonObject:
    return SettingsFile.read(path).mapping()


def mapping_of(given: Mapping[str, Json], key: str) -> JsonObject:
    """The value of an option that is a mapping, the JSON for one, or the path of a file with one."""
    value = given.get(key) or {}
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return parse_json(value, key)
    try:
        return read_mapping(Path(value).expanduser())
    except UserError as error:
        raise UserError(f"{key}: {error}") from error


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


def _with_plain_text_hidden(text: str) -> str:
    """Every character keeps its place, so that an error has the right line."""
    if "${" not in text:
        return text
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:  # It is JSON with comments, or has a mistake that its parser reports.
        return text
    for key, value in root.value if isinstance(root, yaml.MappingNode) else []:
        start, end = value.start_mark.index, value.end_mark.index
        is_a_template = key.value == "chat_template" and re.search(r"\{[{%]", text[start:end])
        if key.value in _KEYS_OF_PLAIN_TEXT or is_a_template:
            text = text[:start] + text[start:end].replace("${", _HIDDEN_INTERPOLATION) + text[end:]
    return text


def _with_plain_text_restored(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _with_plain_text_restored(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_plain_text_restored(item) for item in value]
    return value.replace(_HIDDEN_INTERPOLATION, "${") if isinstance(value, str) else value


def _is_json(path: Path, text: str) -> bool:
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES:
        return True
    if suffix in YAML_SUFFIXES:
        return False
    return text.lstrip().startswith("{")


def parse_json(text: str, label: str) -> JsonObject:
    """Parse one JSON object, which may have comments and trailing commas. Errors start with `label`."""
    text = _COMMENT.sub(_blank_unless_string, text)
    text = _TRAILING_COMMA.sub(_blank_unless_string, text)

    def object_without_duplicates(pairs: list[tuple[str, Json]]) -> JsonObject:
        result: JsonObject = {}
        for key, value in pairs:
            if key in result:
                raise _duplicate_key_error(key, text, label)
            result[key] = value
        return result

    try:
        value = json.loads(text, object_pairs_hook=object_without_duplicates)
    except json.JSONDecodeError as error:
        # "Extra data" means that more values follow the first, as in a JSON Lines file.
        advice = "To train on this file, pass it as --train_file." if error.msg == "Extra data" else "Fix that line."
        raise UserError(
            f"{label}, line {error.lineno}, column {error.colno}: malformed JSON ({error.msg}). {advice}"
        ) from None
    if not isinstance(value, dict):
        raise UserError(f'{label} must hold one object of settings, as in {{"key": value}}.')
    return value


def _blank_unless_string(match: re.Match[str]) -> str:
    """Spaces take the place of what is removed, so that a later error has the right line and column."""
    string = match.group(1)
    if string:
        return string
    return re.sub(r"[^\n]", " ", match.group())


def _duplicate_key_error(key: str, text: str, label: str) -> UserError:
    where = label
    occurrences = list(re.finditer(rf'"{re.escape(key)}"\s*:', text))
    if occurrences:
        line = text.count("\n", 0, occurrences[-1].start()) + 1
        where += f", line {line}"
    return UserError(f"{where}: duplicate key {key!r}. Keep one of the two.")


def _parse_yaml(file: SettingsFile, overrides: Mapping[str, Json], is_wanted: Callable[[str], bool]) -> JsonObject:
    from omegaconf import DictConfig, OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    path, text = file.path, file.text
    try:
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise UserError(f"{path} must hold `key: value` lines. To train on this file, pass it as --train_file.")
        config = cast(DictConfig, OmegaConf.create(_with_plain_text_hidden(text)))
        wanted_keys = [key for key in config if is_wanted(str(key))]
        if not wanted_keys:
            return {}
        interpolated = file.interpolated_keys()
        for key in set(config) - {*wanted_keys, *interpolated}:
            del config[key]  # It may refer to a key that only a trial of a sweep has.
        for name in interpolated & set(overrides):
            config[name] = _without_interpolation(overrides[name])
        for name, value in overrides.items():  # `${key.entry}` sees an override of that one entry too.
            if "." in name and interpolated and value is not None and _has_entry(config, name):
                OmegaConf.update(config, name, _without_interpolation(value), merge=False)
        resolved: Json = OmegaConf.to_container(config, resolve=True, throw_on_missing=False)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{where}: malformed YAML ({error.problem}). Fix that line.") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        full_key = getattr(error, "full_key", None)
        where = f", key {full_key}" if full_key else ""
        raise UserError(f"{path}{where}: {first_line(error)}. Fix or remove it.") from None
    return {str(key): _with_plain_text_restored(resolved[key]) for key in wanted_keys}


def _has_entry(config: "DictConfig", key: str) -> bool:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return OmegaConf.select(config, key) is not None
    except (OmegaConfBaseException, TypeError):  # A mixture's source is named by what is no index of a list.
        return False


def _without_interpolation(value: Json) -> Json:
    """A flag's value is meant literally, so OmegaConf must not resolve a `${` in it."""
    return value.replace("${", "\\${") if isinstance(value, str) else value
