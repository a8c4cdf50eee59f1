"""How a name in the settings is handed to transformers' loaders."""

from pathlib import Path
from typing import TypedDict

from hf_clm.config.arguments import ModelArguments


class HubOptions(TypedDict, total=False):
    cache_dir: str | None
    token: str | None
    revision: str


def hub_options(options: ModelArguments, name: str | None) -> HubOptions:
    """The keywords with which to fetch the repository `name`."""
    keywords = HubOptions(cache_dir=options.cache_dir, token=options.token)
    if revision := options.revision_of(name):
        keywords["revision"] = revision
    return keywords


def expand_home(name: str) -> str:
    """Any other name stays as it is, since Path would turn the folder ./gpt2 into the hub's gpt2."""
    return str(Path(name).expanduser()) if name.startswith("~") else name
