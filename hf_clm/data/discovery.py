"""From settings to sources: which inputs there are for training and evaluation, and what their rows hold."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..config import sources as paths
from ..config.arguments import DataArguments
from ..errors import UserError, first_line
from . import files
from .inputs import DatasetInput, FileInput, Input, settle_kind
from .rows import TEXT, Fragment, Reading


@dataclass
class Source:
    name: str
    label: str
    inputs: list[Input]
    reading: Reading
    weight: float | None = None
    left_out: dict[str, str] = field(default_factory=dict)

    def texts(self, limit: int) -> Iterator[str]:
        """About `limit` characters, with a share from every input."""
        left = limit
        for number, source in enumerate(self.inputs):
            floor = left - left // (len(self.inputs) - number)
            for chunk in source.chunks(self.reading, None):
                for value in chunk.parse().values:
                    texts = (
                        [value.text if isinstance(value, Fragment) else value]
                        if self.reading.kind == TEXT
                        else [str(message["content"]) for message in value[0]]
                    )
                    left -= sum(map(len, texts))
                    yield from texts
                if left <= floor:
                    break


@dataclass
class Sources:
    train: list[Source] = field(default_factory=list)
    evaluation: list[Source] = field(default_factory=list)

    def kinds(self) -> set[str | None]:
        return {source.reading.kind for source in (*self.train, *self.evaluation)}

    def inputs(self) -> list[Input]:
        return [file for source in (*self.train, *self.evaluation) for file in source.inputs]


def discover(
    options: DataArguments, hub: dict[str, Any], evaluate: bool, train_set: Any = None, eval_set: Any = None
) -> Sources:
    """`train_set` and `eval_set` are objects from Python. `hub` holds the cache folder and the token."""
    reading, found = Reading(None, options.text_column, options.text_split), Sources()
    splits = (*filter(None, [options.validation_split]), "validation", "test", "train")
    if options.dataset_name:
        train_set = _load_dataset(options, hub)
    label = options.dataset_name or "train_dataset"
    if isinstance(train_set, Mapping):
        if eval_set is None and not options.validation_file:
            if options.validation_split not in (None, *train_set):
                raise UserError(
                    f"{label} has no {options.validation_split} split, only {', '.join(train_set)}. "
                    "Change validation_split."
                )
            eval_set = next((train_set[split] for split in splits[:-1] if split in train_set), None)
        train_set = train_set.get("train")
    if train_set is not None:
        found.train = [_from_object("", label, train_set, reading)]
    elif options.train_file:
        found.train = [_from_paths(source, ("train",), reading) for source in paths.train_sources(options.train_file)]
    if evaluate and options.validation_file:
        found.evaluation = [
            _from_paths(source, splits, reading) for source in paths.validation_sources(options.validation_file)
        ]
    elif evaluate and eval_set is not None:
        named = eval_set if isinstance(eval_set, Mapping) else {"": eval_set}
        label = f"{options.dataset_name} (evaluation)" if options.dataset_name else "eval_dataset"
        found.evaluation = [
            _from_object(name, f"{label} {name}".strip(), rows, reading) for name, rows in named.items()
        ]
    return found


def _from_object(name: str, label: str, dataset: Any, reading: Reading) -> Source:
    if isinstance(dataset, Iterator):  # its first rows are read twice
        dataset = list(dataset)
    inputs: list[Input] = [DatasetInput(dataset, label)]
    return Source(name, label, inputs, settle_kind(inputs, reading))


def _from_paths(source: paths.Source, splits: tuple[str, ...], reading: Reading) -> Source:
    selection = files.select(source.paths, splits)
    inputs = [FileInput(path) for path in selection.files]
    reading = settle_kind(inputs, reading)
    if reading.kind != TEXT:
        notes = [
            file.label
            for file in inputs
            if file.format in ("text", "csv") and file.path in selection.in_folder and not _holds(file, reading)
        ]
        selection.left_out |= dict.fromkeys(notes, f"has no {reading.kind}")
        inputs = [file for file in inputs if file.label not in notes]
    return Source(source.name, ", ".join(source.paths), list(inputs), reading, source.weight, selection.left_out)


def _holds(file: FileInput, reading: Reading) -> bool:
    try:
        return file.format != "text" and settle_kind([file], reading).kind == reading.kind
    except UserError:
        return False


def _load_dataset(options: DataArguments, hub: dict[str, Any]) -> Any:
    import datasets

    name = os.path.expanduser(str(options.dataset_name))
    try:
        if any(os.path.isfile(os.path.join(name, mark)) for mark in ("dataset_dict.json", "state.json")):
            return datasets.load_from_disk(name)
        return datasets.load_dataset(name, options.dataset_config_name, streaming=options.streaming, **hub)
    except Exception as error:  # the hub's client and each builder have their own
        raise UserError(
            f"dataset_name: cannot load {name!r}: {first_line(error.__cause__ or error)}. "
            "Check the name, dataset_config_name and the connection. For local files use train_file."
        ) from error
