"""One entry of train_file or validation_file, as it is offered to the finders of sources that are tokens already."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from hf_clm.config import sources as path_settings
from hf_clm.config.arguments import DataArguments
from hf_clm.data.reading import files
from hf_clm.data.reading.sources import Source
from hf_clm.data.reading.splits import SplitChoice


@dataclass(frozen=True)
class Wanted:
    entry: path_settings.Source
    options: DataArguments
    is_for_training: bool
    preferred_splits: tuple[str, ...]
    choice: SplitChoice
    opened: dict[str, object] = field(default_factory=dict)  # What finders keep for the other entries, by path.

    @property
    def label(self) -> str:
        return ", ".join(self.entry.paths)

    @cached_property
    def selection(self) -> files.Selection:
        """The files that the paths stand for. They are listed once, and only if somebody asks."""
        return files.select(self.entry.paths, self.preferred_splits, self.choice)


# It returns the sources that the entry stands for, with their names and weights, or none if it is not of its kind.
Finder: TypeAlias = Callable[[Wanted], Sequence[Source]]
