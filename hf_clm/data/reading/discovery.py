"""From settings to sources: which inputs there are for training and evaluation, and what their rows hold."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from hf_clm.config import sources as path_settings
from hf_clm.config.arguments import DataArguments
from hf_clm.data.reading import dataset_list, files, named_dataset
from hf_clm.data.reading.inputs import FileInput, Input, object_input
from hf_clm.data.reading.row_names import RowNames
from hf_clm.data.reading.rows import Reading
from hf_clm.data.reading.settling import Candidates
from hf_clm.data.reading.shape_review import ShapeReview, Use, idle_settings
from hf_clm.data.reading.sources import Source, Sources
from hf_clm.data.reading.splits import SplitChoice, declared_split, suggested_split
from hf_clm.data.reading.wanted import Finder, Wanted
from hf_clm.errors import UserError, raise_all
from hf_clm.system import console
from hf_clm.system.types import JsonObject

# A data set object as an input, or several of them by name.
ObjectInputs: TypeAlias = Input | dict[str, Input]


def as_inputs(dataset: object, seeks: bool = False) -> ObjectInputs | Sources | None:
    """Wrap a data set object, or a mapping of them. Do so only once, since an input remembers what it has read."""
    if dataset is None or isinstance(dataset, Sources):
        return dataset
    return _wrapped(dataset, seeks)


def _wrapped(dataset: object, seeks: bool) -> ObjectInputs:
    if isinstance(dataset, Mapping):
        return {name: object_input(split, label="", seeks=seeks) for name, split in dataset.items()}
    return object_input(dataset, label="", seeks=seeks)


def discover(
    options: DataArguments,
    hub: Mapping[str, Any],
    evaluate: bool,
    train_set: ObjectInputs | Sources | None = None,
    eval_set: ObjectInputs | Sources | None = None,
    finders: Sequence[Finder] = (),
) -> Sources:
    """`train_set` and `eval_set` come from `as_inputs`. `hub` holds the cache folder, the token and the revision.

    Sources that are known already, such as a stored run's, may be given in place of either.
    """
    if isinstance(train_set, Sources):
        return train_set
    if isinstance(eval_set, Sources):
        return eval_set
    if options.dataset_test_split and options.validation_split:
        raise UserError("dataset_test_split and validation_split both choose the evaluation's split. Keep one of them.")
    sources = Sources()
    row_names: dict[str, RowNames] = {}
    if options.dataset_name or options.datasets:
        loaded = dataset_list.load(options, hub) if options.datasets else named_dataset.load(options, hub)
        train_set = _wrapped(loaded.dataset, seeks=True)
        sources.named_dataset_files = loaded.local_files
        row_names = loaded.row_names or {}

    finder = _SourceFinder(options, finders)
    if isinstance(train_set, dict):
        for split, data_input in train_set.items():
            data_input.names = row_names.get(split) or RowNames(f"{finder.train_label} (split {split})")
    if isinstance(train_set, dict) and not options.dataset_train_split and "train" not in train_set:
        sources.no_train_split = (
            f"{finder.train_label} has no train split, only {', '.join(train_set)}. "
            "Choose one with dataset_train_split."
        )
    else:
        sources.train = finder.training_sources(train_set)
    if evaluate:
        sources.evaluation = finder.evaluation_sources(train_set, eval_set)
        if not sources.evaluation and not options.validation_split_percentage:
            sources.evaluation = [own for source in sources.train for own in source.own_evaluation]

    idle = idle_settings(finder.uses_of_settings)
    if sources.train:
        raise_all(idle)
    for problem in idle:  # A model is scored with its run's settings, on data of any shape.
        console.note(problem)
    return sources


class _SourceFinder:
    def __init__(self, options: DataArguments, finders: Sequence[Finder]) -> None:
        self.options = options
        self.finders = finders
        self.reading = Reading(
            text_column=options.text_column,
            text_split=options.text_split,
            skip_bad_rows=options.skip_bad_rows,
            columns=_in_order(options.columns or {}),
            prompt_format=options.prompt_format,
        )
        self.uses_of_settings: list[tuple[str, Use]] = []  # each with its source's label
        dataset_name = options.dataset_name or ", ".join(entry["path"] for entry in options.datasets or [])
        self.train_label = dataset_name or "train_dataset"
        self.eval_label = f"{dataset_name} (evaluation)" if dataset_name else "eval_dataset"
        self.train_choice = SplitChoice("dataset_train_split", options.dataset_train_split)
        self.eval_choice = SplitChoice("dataset_test_split", options.dataset_test_split)

    def training_sources(self, train_set: ObjectInputs | None) -> list[Source]:
        choice = self.train_choice
        if isinstance(train_set, dict):
            choice.check_present(self.train_label, train_set)
            inputs = [train_set[name] for name in choice.names or ["train"]]
            return [self._source_of_objects(inputs, self.train_label)]
        if train_set is not None:
            choice.check_unset(self.train_label)
            return [self._source_of_objects([train_set], self.train_label)]
        if self.options.train_file:
            entries = path_settings.train_sources(self.options.train_file)
            return self._sources_of_paths(entries, preferred_splits=("train",), choice=choice)
        return []

    def evaluation_sources(self, train_set: ObjectInputs | None, eval_set: ObjectInputs | None) -> list[Source]:
        options = self.options
        if options.validation_file:
            return self._evaluation_from_paths(path_settings.validation_sources(options.validation_file))
        if eval_set is not None:
            return self._evaluation_from_objects(eval_set)
        if isinstance(train_set, dict):
            return self._evaluation_from_splits(train_set)
        if self.eval_choice.value and options.train_file:
            # The user expects the chosen split in the folders of the training data.
            train_paths: tuple[str, ...] = ()
            for entry in path_settings.train_sources(options.train_file):
                train_paths += entry.paths
            return self._evaluation_from_paths([path_settings.Source(train_paths)])
        self.eval_choice.check_unset(self.train_label)
        return []

    def _evaluation_from_paths(self, entries: list[path_settings.Source]) -> list[Source]:
        preferred_splits: tuple[str, ...] = ("validation", "test", "train")
        if self.options.validation_split:
            preferred_splits = (self.options.validation_split, *preferred_splits)
        return self._sources_of_paths(entries, preferred_splits=preferred_splits, choice=self.eval_choice)

    def _evaluation_from_objects(self, eval_set: ObjectInputs) -> list[Source]:
        self.eval_choice.check_unset(self.eval_label)
        by_name = eval_set if isinstance(eval_set, dict) else {"": eval_set}
        return [
            self._source_of_objects([data_input], label=f"{self.eval_label} {name}".strip(), name=name)
            for name, data_input in by_name.items()
        ]

    def _evaluation_from_splits(self, splits: dict[str, Input]) -> list[Source]:
        choice = self.eval_choice
        if not choice.value:
            choice = SplitChoice("validation_split", self.options.validation_split)
        choice.check_present(self.train_label, splits)
        if choice.names:
            return [self._source_of_objects([splits[name] for name in choice.names], self.eval_label)]
        for name in ("validation", "test"):
            if name in splits:
                return [self._source_of_objects([splits[name]], self.eval_label)]
        return []

    def _source_of_objects(self, inputs: list[Input], label: str, name: str = "") -> Source:
        for data_input in inputs:
            # A split that serves both training and evaluation keeps the label that it trains under.
            if not data_input.label:
                data_input.label = label
            if not data_input.names.label:
                data_input.names.label = label
        return self._source_of(Candidates(inputs), self.reading, name=name, label=label)

    def _sources_of_paths(
        self, entries: list[path_settings.Source], preferred_splits: tuple[str, ...], choice: SplitChoice
    ) -> list[Source]:
        opened: dict[str, object] = {}
        all_wanted = [
            Wanted(
                entry=entry,
                options=self.options,
                reading=self._reading_of(entry),
                is_for_training=choice is self.train_choice,
                preferred_splits=preferred_splits,
                choice=choice,
                opened=opened,
            )
            for entry in entries
        ]
        tokenized = [self._tokenized_sources(wanted) for wanted in all_wanted]
        for wanted, found in zip(all_wanted, tokenized, strict=True):
            if not found and wanted.selection is None:
                wanted.select(wanted.entry.paths)
        has_chosen = any(source.has_chosen_split for found in tokenized for source in found)
        if not has_chosen and not any(wanted.selection and wanted.selection.folders for wanted in all_wanted):
            choice.check_unset(all_wanted[0].label)
        sources: list[Source] = []
        for wanted, found in zip(all_wanted, tokenized, strict=True):
            sources += found or [self._source_of_files(wanted)]
            if wanted.selection:
                sources[-1].split_choice_error = wanted.selection.doubt or _review_splits(wanted.selection, choice)
        return sources

    def _reading_of(self, entry: path_settings.Source) -> Reading:
        if entry.columns is None:
            return self.reading
        return dataclasses.replace(self.reading, text_column=None, columns=_in_order(entry.columns))

    def _tokenized_sources(self, wanted: Wanted) -> Sequence[Source]:
        for find in self.finders:
            if found := find(wanted):
                return found
        return []

    def _source_of_files(self, wanted: Wanted) -> Source:
        selection = wanted.selection
        assert selection is not None
        candidates = Candidates([FileInput(path) for path in selection.files], frozenset(selection.found_in_folders))
        source = self._source_of(candidates, wanted.reading, name=wanted.entry.name, label=wanted.label)
        source.weight = wanted.entry.weight
        source.left_out = selection.left_out | source.left_out
        return source

    def _source_of(self, candidates: Candidates, reading: Reading, name: str, label: str) -> Source:
        settled = candidates.settle(reading)
        review = ShapeReview(settled)
        review.check(label)
        uses = review.uses_of_settings()
        self.uses_of_settings += [(label, use) for use in uses]
        return Source(
            name=name,
            label=label,
            inputs=settled.inputs,
            reading=review.reading_as_it_applies(),
            left_out=settled.left_out,
            notes=review.notes() + [use.problem for use in uses if use.problem],
            is_new_shape=review.is_new_shape(),
            candidates=candidates,
        )


def _in_order(columns: JsonObject) -> tuple[tuple[str, str | None], ...]:
    return tuple(sorted(columns.items()))


def _review_splits(selection: files.Selection, choice: SplitChoice) -> str | None:
    """The error for a new run, if several declared splits were taken unasked. Names that only suggest so get a note."""
    error = None
    for folder, taken in selection.folders.items():
        declared = _sorted_names({declared_split(folder, file) for file in taken})
        suggested = _sorted_names({suggested_split(folder, file) for file in taken})
        if choice.leaves_open(declared):
            error = choice.advice(str(folder), declared)
        elif choice.leaves_open(suggested):
            console.note(f"all of {', '.join(suggested)} in {folder} are read. If they are splits, set {choice.key}.")
    return error


def _sorted_names(names: set[str | None]) -> list[str]:
    return sorted(name for name in names if name)
