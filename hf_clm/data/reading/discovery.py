"""From settings to sources: which inputs there are for training and evaluation, and what their rows hold."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_clm.config import sources as paths
from hf_clm.config.arguments import DataArguments
from hf_clm.data.reading import files, named_dataset, splits
from hf_clm.data.reading.inputs import FileInput, Input, object_input, settle_kind
from hf_clm.data.reading.objects import ObjectInput
from hf_clm.data.reading.row_size import out_of_memory_named
from hf_clm.data.reading.rows import MESSAGES, TEXT, Fragment, Reading
from hf_clm.errors import UserError
from hf_clm.system import console


@dataclass
class Source:
    name: str
    label: str
    inputs: list[Input]
    reading: Reading
    weight: float | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    undecided: str | None = None  # why a new run cannot take this source as it is
    by_object: bool = False  # the token store knows an object by its pickle, and not by its rows

    def as_first_released(self) -> "Source":
        """Read as hf-clm first did, for a stored run that began so."""
        by_object = any(isinstance(source, ObjectInput) for source in self.inputs)
        reading = dataclasses.replace(self.reading, restores_json=False)
        return dataclasses.replace(self, reading=reading, by_object=by_object)

    def texts(self, limit: int) -> Iterator[str]:
        """About `limit` characters, with a share from every input."""
        left = limit
        for number, source in enumerate(self.inputs):
            floor = left - left // (len(self.inputs) - number)
            for chunk in source.chunks(dataclasses.replace(self.reading, looks_ahead=True), None):
                with out_of_memory_named(source.label):
                    rows = chunk.parse()
                for value in rows.values:
                    texts = (
                        [value.text if isinstance(value, Fragment) else value]
                        if self.reading.kind == TEXT
                        else [str(message.get("content")) for message in value[0]]
                    )
                    left -= sum(map(len, texts))
                    yield from texts
                if left <= floor:
                    break


@dataclass
class Sources:
    train: list[Source] = field(default_factory=list)
    evaluation: list[Source] = field(default_factory=list)
    no_train_split: str | None = None  # what to do about it
    behind_dataset: list[Path] = field(default_factory=list)  # the local files that dataset_name stands for

    def kinds(self) -> set[str | None]:
        return {source.reading.kind for source in (*self.train, *self.evaluation)}

    def inputs(self) -> list[Input]:
        return [file for source in (*self.train, *self.evaluation) for file in source.inputs]

    def files(self) -> list[Path]:
        own = [path for source in self.inputs() for path in source.files()]
        return list(dict.fromkeys([*own, *self.behind_dataset]))


def as_inputs(dataset: Any, seeks: bool = False) -> Input | dict[str, Input] | None:
    """An object from Python, or a mapping of them. An input remembers what it has read, so it is made only once."""
    if isinstance(dataset, Mapping):
        return {name: object_input(rows, "", seeks) for name, rows in dataset.items()}
    return None if dataset is None else object_input(dataset, "", seeks)


def discover(
    options: DataArguments,
    hub: dict[str, Any],
    evaluate: bool,
    train_set: Input | dict[str, Input] | None = None,
    eval_set: Input | dict[str, Input] | None = None,
) -> Sources:
    """`train_set` and `eval_set` come from `as_inputs`. `hub` holds the cache folder, the token and the revision."""
    reading = Reading(None, options.text_column, options.text_split, skip_bad_rows=options.skip_bad_rows)
    found = Sources()
    for_training = splits.Choice("dataset_train_split", options.dataset_train_split)
    for_evaluation = splits.Choice("dataset_test_split", options.dataset_test_split)
    if options.dataset_test_split and options.validation_split:
        raise UserError("dataset_test_split and validation_split both choose the evaluation's split. Keep one of them.")
    preferred = (*filter(None, [options.validation_split]), "validation", "test", "train")
    label, eval_label = options.dataset_name or "train_dataset", "eval_dataset"
    if options.dataset_name:
        loaded, found.behind_dataset = named_dataset.load(options, hub)
        train_set, eval_label = as_inputs(loaded, seeks=True), f"{label} (evaluation)"

    if isinstance(train_set, dict):
        for_training.check(label, train_set)
        if for_training.value or "train" in train_set:
            found.train = [
                _from_objects("", label, [train_set[name] for name in for_training.names or ["train"]], reading)
            ]
        else:
            found.no_train_split = (
                f"{label} has no train split, only {', '.join(train_set)}. Choose one with dataset_train_split."
            )
    elif train_set is not None:
        _refuse_choice(for_training, label)
        found.train = [_from_objects("", label, [train_set], reading)]
    elif options.train_file:
        sources = paths.train_sources(options.train_file)
        found.train = _from_paths(sources, ("train",), for_training, reading)

    if not evaluate:
        return found
    if options.validation_file:
        sources = paths.validation_sources(options.validation_file)
        found.evaluation = _from_paths(sources, preferred, for_evaluation, reading)
    elif eval_set is not None:
        _refuse_choice(for_evaluation, eval_label)
        named = eval_set if isinstance(eval_set, dict) else {"": eval_set}
        found.evaluation = [
            _from_objects(name, f"{eval_label} {name}".strip(), [rows], reading) for name, rows in named.items()
        ]
    elif isinstance(train_set, dict):
        choice = for_evaluation if for_evaluation.value else splits.Choice("validation_split", options.validation_split)
        choice.check(label, train_set)
        if names := choice.names or [name for name in ("validation", "test") if name in train_set][:1]:
            held = [train_set[name] for name in names]
            found.evaluation = [_from_objects("", eval_label, held, reading)]
    elif for_evaluation.value and options.train_file:  # the training data's folder holds this split too
        sources = [paths.Source(tuple(path for s in paths.train_sources(options.train_file) for path in s.paths))]
        found.evaluation = _from_paths(sources, preferred, for_evaluation, reading)
    else:
        _refuse_choice(for_evaluation, label)
    return found


def _refuse_choice(choice: splits.Choice, label: str) -> None:
    if choice.value:
        raise UserError(
            f"{choice.key} chooses from a folder or a data set with splits, and {label} has none. Remove it."
        )


def _from_objects(name: str, label: str, inputs: list[Input], reading: Reading) -> Source:
    for source in inputs:
        source.label = source.label or label  # a split that is evaluated too keeps the label that it trains under
    return Source(name, label, inputs, _with_restoring(inputs, settle_kind(inputs, reading)))


def _with_restoring(inputs: Sequence[Input], reading: Reading) -> Reading:
    """Only where it may change tokens, since it gives the source another token store."""
    # Only conversations have nested values, so for other rows the first input speaks for all.
    asked = inputs if reading.kind == MESSAGES else inputs[:1]
    return dataclasses.replace(reading, restores_json=any(source.needs_restoring(reading) for source in asked))


def _from_paths(
    sources: list[paths.Source], preferred: tuple[str, ...], choice: splits.Choice, reading: Reading
) -> list[Source]:
    selections = [files.select(source.paths, preferred, choice) for source in sources]
    if not any(selection.folders for selection in selections):
        _refuse_choice(choice, ", ".join(sources[0].paths))
    return [_from_files(*pair, choice, reading) for pair in zip(sources, selections, strict=True)]


def _from_files(source: paths.Source, selection: files.Selection, choice: splits.Choice, reading: Reading) -> Source:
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
    reading = _with_restoring(inputs, reading)
    found = Source(source.name, ", ".join(source.paths), list(inputs), reading, source.weight, selection.left_out)
    for folder, taken in selection.folders.items():
        declared = sorted({name for file in taken if (name := splits.declared(folder, file))})
        suggested = sorted({name for file in taken if (name := splits.suggested(folder, file))})
        if len(declared) > 1 and not set(declared) <= set(choice.names):
            found.undecided = choice.advice(str(folder), declared)
        elif len(suggested) > 1 and not set(suggested) <= set(choice.names):
            console.note(f"all of {', '.join(suggested)} in {folder} are read. If they are splits, set {choice.key}.")
    return found


def _holds(file: FileInput, reading: Reading) -> bool:
    try:
        return file.format != "text" and settle_kind([file], reading).kind == reading.kind
    except UserError:
        return False
