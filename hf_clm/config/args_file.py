"""args.json: every setting of a run, in a form that repeats it when passed back.

Some defaults depend on whether a key was given. So the keys that were not are listed again under
`_defaults`, and such a key counts as given only once someone has edited its value.
"""

import re
from collections.abc import Mapping
from enum import Enum

from transformers import TrainingArguments

from hf_clm.config.registry import SECRETS, all_options
from hf_clm.config.trl_meanings import Translation
from hf_clm.errors import UserError
from hf_clm.system.types import Json, JsonObject

FORMAT_VERSION = 1
_BOOKKEEPING_KEYS = ("_format_version", "_defaults")
_SECRET_ENTRY = re.compile(r"(^|_)(api_key|password|secret|auth_token|hub_token)$|^token$")
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")  # the `user:password@` of a URL


def record(given: Mapping[str, Json], training_arguments: TrainingArguments) -> JsonObject:
    """The content of args.json, without any secret."""
    implied = Translation(dict(given)).implied
    defaults: JsonObject = {}
    for name, option in all_options().items():
        if name in given or name in SECRETS or name == "local_rank" or option.group == "trl":
            continue
        if name in ("output_dir", "run_name"):
            # Each follows from the other. They stay unset here, so that passing another one moves the run.
            defaults[name] = None
        elif option.group == "training":
            defaults[name] = to_json_value(getattr(training_arguments, name))
        else:
            defaults[name] = to_json_value(implied.get(name, option.default))
    stated = {name: to_json_value(value) for name, value in given.items() if name not in SECRETS}
    return {"_format_version": FORMAT_VERSION, **stated, **defaults, "_defaults": defaults}


def settings_in(recorded: Mapping[str, Json]) -> JsonObject:
    """Every option's value, given or not."""
    return {name: value for name, value in recorded.items() if name not in _BOOKKEEPING_KEYS}


def given_keys(mapping: Mapping[str, Json], label: str) -> JsonObject:
    """The keys of any settings file that count as given, with their values."""
    version = mapping.get("_format_version", FORMAT_VERSION)
    defaults = mapping.get("_defaults", {})
    if not isinstance(version, int) or version > FORMAT_VERSION or not isinstance(defaults, dict):
        raise UserError(f"{label} was written by a newer hf-clm (format {version}). Upgrade hf-clm.")
    given = {}
    for name, value in settings_in(mapping).items():
        if name not in defaults or defaults[name] != value:
            given[name] = value
    return given


def to_json_value(value: object) -> Json:
    """`value` in JSON's types, without the secrets that a mapping or a URL may hold."""
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items() if not _SECRET_ENTRY.search(str(key))}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, str):
        return _URL_LOGIN.sub("", value)
    if value is None or isinstance(value, int | float):
        return value
    return str(value)
