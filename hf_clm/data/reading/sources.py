"""The sources of a run: each with its inputs, and with how their rows are read."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hf_clm.data.reading.inputs import Input
from hf_clm.data.reading.objects import ObjectInput
from hf_clm.data.reading.rows import TEXT, Fragment, Reading, Rows


@dataclass
class Source:
    name: str  # as the user named it, or ""
    label: str  # what messages call it
    inputs: list[Input]
    reading: Reading
    weight: float | None = None
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by path
    split_choice_error: str | None = None  # the error for a new run, where the user has yet to choose among its splits
    notes: list[str] = field(default_factory=list)  # for the plan, on how the rows' shape was chosen
    known_by_pickle: bool = False  # whether the token store knows an object by its pickle, and not by its rows

    def as_first_released(self) -> "Source":
        """The source as the first release read it, for a stored run that began so."""
        has_objects = any(isinstance(data_input, ObjectInput) for data_input in self.inputs)
        reading = dataclasses.replace(self.reading, restores_json=False)
        return dataclasses.replace(self, reading=reading, known_by_pickle=has_objects)

    def texts(self, limit: int) -> Iterator[str]:
        """About `limit` characters, with a share from every input."""
        reading = dataclasses.replace(self.reading, looks_ahead=True)
        characters_left = limit
        for index, data_input in enumerate(self.inputs):
            share = characters_left // (len(self.inputs) - index)
            left_for_later_inputs = characters_left - share
            for chunk in data_input.chunks(reading, cursor=None):
                for text in self._texts_of(chunk.parse()):
                    characters_left -= len(text)
                    yield text
                if characters_left <= left_for_later_inputs:
                    break

    def _texts_of(self, rows: Rows) -> Iterator[str]:
        for value in rows.values:
            if self.reading.kind == TEXT:
                yield value.text if isinstance(value, Fragment) else value
            else:
                messages = value[0]
                for message in messages:
                    yield str(message.get("content"))


@dataclass
class Sources:
    train: list[Source] = field(default_factory=list)
    evaluation: list[Source] = field(default_factory=list)
    no_train_split: str | None = None  # the error for a run that trains, where the data set has no such split
    named_dataset_files: list[Path] = field(default_factory=list)  # the local files that dataset_name stands for

    def kinds(self) -> set[str | None]:
        return {source.reading.kind for source in self.train + self.evaluation}

    def inputs(self) -> list[Input]:
        inputs = []
        for source in self.train + self.evaluation:
            inputs += source.inputs
        return inputs

    def files(self) -> list[Path]:
        """The local files that are read, each listed once."""
        files = []
        for data_input in self.inputs():
            files += data_input.files()
        return list(dict.fromkeys(files + self.named_dataset_files))
