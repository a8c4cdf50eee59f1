"""One entry of train_file or validation_file, as it is offered to the finders of sources that are tokens already."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from hf_clm.config import sources as path_settings
from hf_clm.config.arguments import DataArguments
from hf_clm.data.reading import files
from hf_clm.data.reading.rows import Reading
from hf_clm.data.reading.sources import Source
from hf_clm.data.reading.splits import SplitChoice


@dataclass
class Wanted:
    entry: path_settings.Source
    options: DataArguments
    reading: Reading  # How its rows would be read.
    is_for_training: bool
    preferred_splits: tuple[str, ...]
    choice: SplitChoice
    opened: dict[str, object] = field(default_factory=dict)  # What finders keep for the other entries, by path.
    selection: files.Selection | None = None  # None until the files have been listed.

    @property
    def label(self) -> str:
        return ", ".join(self.entry.paths)

    def select(self, paths: Sequence[str], pick: files.Pick = files.files_of_rows) -> files.Selection:
        """List the files. If no finder takes them, these are read as rows, so that a folder is listed only once."""
        self.selection = files.select(tuple(paths), self.preferred_splits, self.choice, pick=pick)
        return self.selection


# It returns the sources that the entry stands for, with their names and weights, or none if it is not of its kind.
Finder: TypeAlias = Callable[[Wanted], Sequence[Source]]
