"""The sources of a run: each with its inputs, and with how their rows are read."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hf_clm.data.reading.conversation import Completion, Conversation
from hf_clm.data.reading.inputs import Input
from hf_clm.data.reading.objects import ObjectInput
from hf_clm.data.reading.rows import CHAT_KINDS, IDS, MESSAGES, TEXT, Fragment, Reading
from hf_clm.data.reading.settling import Candidates
from hf_clm.errors import UserError


@dataclass
class Source:
    name: str  # as the user named it, or ""
    label: str  # what messages call it
    inputs: list[Input]
    reading: Reading
    weight: float | None = None
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by path
    split_choice_error: str | None = None  # the error for a new run, where the user has yet to choose among its files
    notes: list[str] = field(default_factory=list)  # for the plan, on how the rows' shape was chosen
    known_by_pickle: bool = False  # whether the token store knows an object by its pickle, and not by its rows
    is_new_shape: bool = False  # whether the rows become chats, and are not `messages` with roles
    candidates: Candidates | None = None  # what the inputs were chosen from, if that is more
    # The sets that were stored with it. They are evaluated on where the settings give no others.
    own_evaluation: list["Source"] = field(default_factory=list)

    @property
    def needs_tokenizer(self) -> bool:
        return self.reading.kind != IDS

    @property
    def is_packed_by_default(self) -> bool:
        return self.reading.kind == TEXT

    @property
    def has_chosen_split(self) -> bool:
        """Whether its tokens were made under a choice of split, which a run may then repeat."""
        return False

    @property
    def file_count(self) -> int:
        """For the ledger, where a data set counts as a file."""
        return len(self.inputs)

    def files(self) -> list[Path]:
        """The local files that are read."""
        files = []
        for data_input in self.inputs:
            files += data_input.files()
        return files

    def outline(self) -> "SourceOutline":
        return SourceOutline(self.name, self.label, self.reading, weight=self.weight, is_new_shape=self.is_new_shape)

    def as_last_released(self) -> "Source":
        """The source with only the raw shapes, and its turns handed on unchanged, for a stored run that began so."""
        if self.reading.kind not in CHAT_KINDS or self.reading.shape_rules():
            return self
        raw_reading = dataclasses.replace(self.reading, kind=None, raw_turns=True, restores_json=False)
        try:
            settled = (self.candidates or Candidates(self.inputs)).settle(raw_reading)
        except UserError:  # No run can have begun on rows that were refused.
            return self
        if settled.reading.kind != self.reading.kind and not self.reading.skip_bad_rows:
            return self  # Only skipping could have taken it past the rows of the other kind.
        read = {data_input.label for data_input in settled.inputs}
        return dataclasses.replace(
            self,
            inputs=settled.inputs,
            reading=dataclasses.replace(settled.reading, raw_turns=settled.reading.kind == MESSAGES),
            left_out={path: reason for path, reason in self.left_out.items() if path not in read} | settled.left_out,
            is_new_shape=False,
        )

    def as_first_released(self) -> "Source":
        """The source as the first release read it, for a stored run that began so."""
        source = self.as_last_released()
        has_objects = any(isinstance(data_input, ObjectInput) for data_input in source.inputs)
        reading = dataclasses.replace(source.reading, restores_json=False)
        return dataclasses.replace(source, reading=reading, known_by_pickle=has_objects)

    def texts(self, limit: int) -> Iterator[str]:
        """About `limit` characters, with a share from every input."""
        reading = dataclasses.replace(self.reading, looks_ahead=True)
        characters_left = limit
        for index, data_input in enumerate(self.inputs):
            share = characters_left // (len(self.inputs) - index)
            left_for_later_inputs = characters_left - share
            for chunk in data_input.chunks(reading, cursor=None):
                for value in chunk.parse().values:
                    for text in _texts_of(value):
                        characters_left -= len(text)
                        yield text
                if characters_left <= left_for_later_inputs:
                    break


def _texts_of(value: str | Fragment | Completion | Conversation) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Fragment):
        yield value.text
    elif isinstance(value, Completion):
        yield value.prompt + value.completion
    else:
        if value.tools:
            yield json.dumps(value.tools, default=str, ensure_ascii=False)
        for turn in value.turns:
            yield from (turn[key] for key in ("reasoning_content", "content") if key in turn)
            for call in turn.get("tool_calls", ()):
                yield json.dumps(call.get("function", call), default=str, ensure_ascii=False)


@dataclass
class SourceOutline:
    """A source without its inputs, which may hold much memory or disk space."""

    name: str
    label: str
    reading: Reading
    weight: float | None
    is_new_shape: bool


@dataclass
class Outlines:
    train: list[SourceOutline] = field(default_factory=list)
    evaluation: list[SourceOutline] = field(default_factory=list)


@dataclass
class Sources:
    train: list[Source] = field(default_factory=list)
    evaluation: list[Source] = field(default_factory=list)
    no_train_split: str | None = None  # the error for a run that trains, where the data set has no such split
    named_dataset_files: list[Path] = field(default_factory=list)  # the local files that dataset_name stands for

    def outlines(self) -> Outlines:
        return Outlines([source.outline() for source in self.train], [source.outline() for source in self.evaluation])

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
        for source in self.train + self.evaluation:
            files += source.files()
        return list(dict.fromkeys(files + self.named_dataset_files))
