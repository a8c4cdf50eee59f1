"""The data set that `dataset_name` names, through the `datasets` library."""

import errno
import os
from pathlib import Path
from typing import Any

import datasets

from hf_clm.config.arguments import DataArguments
from hf_clm.data.reading.generated import is_generated_match
from hf_clm.errors import UserError, first_line

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def load(options: DataArguments, hub: dict[str, Any]) -> tuple[Any, list[Path]]:
    """The data set, and for a local folder the files that it is made from."""
    name, config = os.path.expanduser(str(options.dataset_name)), options.dataset_config_name
    hub = {**hub, "revision": hub.get("revision") or options.dataset_revision}  # where no commit is known
    try:
        if any(os.path.isfile(os.path.join(name, mark)) for mark in ("dataset_dict.json", "state.json")):
            return datasets.load_from_disk(name), []
        files = _files_in(Path(name), config, hub) if os.path.isdir(name) else []
        return datasets.load_dataset(name, config, streaming=options.streaming, **hub), files
    except UserError:
        raise
    except Exception as error:  # the hub's client and each builder have their own
        cause = error.__cause__ or error
        fix = "Check the name, dataset_config_name and the connection. For local files use train_file."
        if getattr(cause, "errno", None) in _CANNOT_WRITE or "disk space" in str(cause):
            fix = "Free space, or set cache_dir to a folder that can be written."
        raise UserError(f"dataset_name: cannot load {name!r}: {first_line(cause)}. {fix}") from error


def _files_in(folder: Path, config: str | None, hub: dict[str, Any]) -> list[Path]:
    splits = datasets.load_dataset_builder(str(folder), config, **hub).config.data_files or {}
    files = [Path(file) for split in splits.values() for file in split]
    for file in files:
        if is_generated_match(folder.resolve() / "**", file):
            raise UserError(
                f"dataset_name: datasets would read {file} as data, and a run wrote it. Move output_dir and cache_dir "
                f"out of {folder}, or give the folder as train_file, which leaves such files out."
            )
    return files
