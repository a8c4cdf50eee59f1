"""The data set that `dataset_name` names, loaded through the `datasets` library."""

import errno
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from hf_clm.config.arguments import DataArguments
from hf_clm.data.reading.corpus_files import MARKERS
from hf_clm.data.reading.generated import is_generated_match
from hf_clm.data.reading.row_names import RowNames
from hf_clm.errors import UserError, first_line

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_SAVE_TO_DISK_FILES = ("dataset_dict.json", "state.json")


class NamedDataset(NamedTuple):
    dataset: datasets.Dataset | datasets.DatasetDict | datasets.IterableDataset | datasets.IterableDatasetDict
    local_files: list[Path]  # what it is made from, where the name is a folder of data files
    row_names: dict[str, RowNames] | None = None  # by split, where its rows were taken from other data sets


def load(options: DataArguments, hub: Mapping[str, Any]) -> NamedDataset:
    """`hub` holds keyword arguments of `load_dataset`. Its revision is the run's commit, where one is known."""
    name = os.path.expanduser(str(options.dataset_name))
    if any(os.path.isfile(os.path.join(name, marker)) for marker in MARKERS):
        raise UserError(f"dataset_name: {name} is a prepared corpus. Give it as train_file.")
    config_name = options.dataset_config_name
    hub = {**hub, "revision": hub.get("revision") or options.dataset_revision}
    try:
        if any(os.path.isfile(os.path.join(name, file)) for file in _SAVE_TO_DISK_FILES):
            return NamedDataset(datasets.load_from_disk(name), local_files=[])
        local_files = _data_files_in(Path(name), config_name, hub) if os.path.isdir(name) else []
        if options.streaming:
            return NamedDataset(datasets.load_dataset(name, config_name, streaming=True, **hub), local_files)
        return NamedDataset(datasets.load_dataset(name, config_name, **hub), local_files)
    except UserError:
        raise
    except Exception as error:  # The hub's client and each builder raise errors of their own.
        cause = error.__cause__ or error
        raise UserError(f"dataset_name: cannot load {name!r}: {first_line(cause)}. {_advice_for(cause)}") from error


def _advice_for(cause: BaseException) -> str:
    if getattr(cause, "errno", None) in _CANNOT_WRITE or "disk space" in str(cause):
        return "Free space, or set cache_dir to a folder that can be written."
    return "Check the name, dataset_config_name and the connection. For files, also at a URL, use train_file."


def _data_files_in(folder: Path, config_name: str | None, hub: Mapping[str, Any]) -> list[Path]:
    builder = datasets.load_dataset_builder(str(folder), config_name, **hub)
    files_by_split: Mapping[str, Sequence[str]] = builder.config.data_files or {}
    files = []
    for files_of_split in files_by_split.values():
        files += [Path(file) for file in files_of_split]
    for file in files:
        if is_generated_match(folder.resolve() / "**", file):
            raise UserError(
                f"dataset_name: datasets would read {file} as data, and a run wrote it. Move output_dir and cache_dir "
                f"out of {folder}, or give the folder as train_file, which leaves such files out."
            )
    return files
