"""The data sets that `datasets` lists, laid end to end as one."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import datasets

from hf_clm.config import dataset_entries
from hf_clm.config.args_file import to_json_value
from hf_clm.config.arguments import DataArguments
from hf_clm.config.dataset_entries import Entry
from hf_clm.data.reading.generated import is_generated_match
from hf_clm.data.reading.named_dataset import NamedDataset
from hf_clm.data.reading.row_names import SEED_OF_THE_TEST_SPLIT, RowNames
from hf_clm.errors import UserError, first_line


def load(options: DataArguments, hub: Mapping[str, Any]) -> NamedDataset:
    """It has a train split, and with test_split_size a test split. `hub` holds keywords of `load_dataset`."""
    entries = dataset_entries.parse(options.datasets or [])
    parts = []
    local_files: list[Path] = []
    for number, entry in enumerate(entries, start=1):
        try:
            local_files += _local_files(entry, hub)
            parts.append(_load_entry(entry, hub, streaming=options.streaming))
        except Exception as error:  # The hub's client and each builder raise errors of their own.
            raise UserError(
                f"datasets entry {number}: cannot load {entry.path!r}: {first_line(error.__cause__ or error)}. "
                "Check the entry's keys and the connection."
            ) from error

    if entries[0].fraction is not None:
        parts = _cut_to_shares(parts, [entry.fraction or 0.0 for entry in entries])
    try:
        joined = datasets.concatenate_datasets(parts)
    except ValueError as error:
        raise UserError(
            f"datasets: the entries' columns do not fit together: {first_line(error)}. "
            "Give each entry the `columns` to keep."
        ) from error

    labels = [_label_of(entry) for entry in entries]
    label = " + ".join(labels)
    if options.streaming:  # The entries' lengths are unknown, so their rows are counted through.
        stream = cast(datasets.IterableDataset, joined)
        return NamedDataset(datasets.IterableDatasetDict(train=stream), local_files, {"train": RowNames(label)})
    splits = datasets.DatasetDict({"train": joined})
    test_rows = 0
    if options.test_split_size:
        splits = _with_test_split(joined, options.test_split_size)
        test_rows = len(splits["test"])
    rows_by_entry = list(zip(labels, map(len, parts), strict=True))
    names = {name: RowNames(label, joined=rows_by_entry, test_rows=test_rows, split=name) for name in map(str, splits)}
    return NamedDataset(splits, local_files, names)


def _label_of(entry: Entry) -> str:
    details = [entry.name, entry.data_dir, entry.data_files, f"split {entry.split}"]
    label = f"{entry.path} ({', '.join(str(detail) for detail in details if detail)})"
    return to_json_value(label)  # This takes the password out of a URL.


def _keywords(entry: Entry, hub: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "path": os.path.expanduser(entry.path),
        "name": entry.name,
        "data_dir": entry.data_dir,
        "data_files": entry.data_files,
        **hub,
    }


def _load_entry(entry: Entry, hub: Mapping[str, Any], *, streaming: bool) -> datasets.Dataset:
    """With `streaming` it is an IterableDataset, which has the methods that a stream needs here."""
    keywords = _keywords(entry, hub)
    keywords["streaming"] = streaming
    dataset = cast(datasets.Dataset, datasets.load_dataset(split=entry.split, **keywords))
    return dataset.select_columns(entry.columns) if entry.columns else dataset


def _local_files(entry: Entry, hub: Mapping[str, Any]) -> list[Path]:
    builder = datasets.load_dataset_builder(**_keywords(entry, hub))
    files_by_split: Mapping[str, Sequence[str]] = builder.config.data_files or {}
    files = [Path(file) for of_split in files_by_split.values() for file in of_split if os.path.isfile(file)]
    folder = Path(entry.path).expanduser()
    if not folder.is_dir():
        folder = Path(entry.data_dir or "")
    for file in files:
        if not entry.data_files and is_generated_match(folder.resolve() / "**", file):
            raise UserError(f"it would read {file} as data, and a run wrote that. Name the files in data_files")
    return files


def _cut_to_shares(parts: list[datasets.Dataset], fractions: list[float]) -> list[datasets.Dataset]:
    """The first rows of each, as many as give the largest mixture that repeats no row."""
    shares = [fraction / sum(fractions) for fraction in fractions]
    rows_in_all = min(len(part) / share for part, share in zip(parts, shares, strict=True) if share)
    return [part.select(range(round(share * rows_in_all))) for part, share in zip(parts, shares, strict=True)]


def _with_test_split(dataset: datasets.Dataset, size: float) -> datasets.DatasetDict:
    test_rows = math.ceil(size * len(dataset)) if size < 1 else int(size)
    if test_rows >= len(dataset):
        raise UserError(f"test_split_size {size:g} leaves none of the {len(dataset)} rows to train on. Lower it.")
    return dataset.train_test_split(test_size=test_rows, seed=SEED_OF_THE_TEST_SPLIT)
