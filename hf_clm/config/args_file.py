"""args.json: every setting of a run, in a form that repeats it when passed back.

Some defaults depend on whether a key was given. So the keys that were not are listed again under
`_defaults`, and such a key counts as given only once someone has edited its value.
"""

import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

from hf_clm.config.registry import SECRETS, all_options
from hf_clm.errors import UserError

FORMAT_VERSION = 1
_SECRET_ENTRY = re.compile(r"(^|_)(api_key|password|secret|auth_token|hub_token)$")
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")


def record(given: Mapping[str, Any], training_arguments: Any) -> dict[str, Any]:
    defaults = {}
    for name, option in all_options().items():
        if name not in given and name not in SECRETS and name != "local_rank":
            value = getattr(training_arguments, name) if option.group == "training" else option.default
            # Where the run goes is kept as given, so that another output_dir or run_name moves it.
            defaults[name] = None if name in ("output_dir", "run_name") else plain(value)
    stated = {name: plain(value) for name, value in given.items() if name not in SECRETS}
    return {"_format_version": FORMAT_VERSION, **stated, **defaults, "_defaults": defaults}


def settings_in(recorded: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in recorded.items() if name not in ("_format_version", "_defaults")}


def given_keys(mapping: Mapping[str, Any], label: str) -> dict[str, Any]:
    """The keys of any settings file that count as given."""
    version, defaults = mapping.get("_format_version", FORMAT_VERSION), mapping.get("_defaults", {})
    if not isinstance(version, int) or version > FORMAT_VERSION or not isinstance(defaults, dict):
        raise UserError(f"{label} was written by a newer hf-clm (format {version}). Upgrade hf-clm.")
    return {
        name: value for name, value in settings_in(mapping).items() if name not in defaults or defaults[name] != value
    }


def plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if not _SECRET_ENTRY.search(str(key))}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str):
        return _URL_LOGIN.sub("", value)
    return value if value is None or isinstance(value, int | float) else str(value)
