"""What users call an input's rows: where to look for the row that a reader has numbered."""

from dataclasses import dataclass
from functools import cached_property

import datasets

# Fixed, so that every rank and start of a run, and runs with other seeds, hold out the same rows.
SEED_OF_THE_TEST_SPLIT = 0


@dataclass
class RowNames:
    """It holds only JSON's types, and nothing of the input itself."""

    label: str  # A file's path, or a data set's name with its split.
    is_file: bool = False
    is_plain_text: bool = False  # Then a document's line breaks are the file's.
    # For data sets that were laid end to end: the label of each, and how many rows it gave.
    joined: list[tuple[str, int]] | None = None
    # Where a test split of so many rows was then drawn from them, the split that this input is.
    test_rows: int = 0
    split: str = "train"

    def locate(self, number: int) -> tuple[str, int]:
        """The label and the number under which the user finds this input's row. Both numbers count from 1."""
        if not self.joined:
            return self.label, number
        if self.test_rows:
            number = self._numbers_before_the_split[number - 1]["number"]
        for label, rows in self.joined:
            if number <= rows:
                return label, number
            number -= rows
        raise IndexError(number)

    @cached_property
    def _numbers_before_the_split(self) -> datasets.Dataset:
        """The draw depends only on the number of rows, so it can be repeated on their numbers."""
        count = sum(rows for _, rows in self.joined or [])
        numbers = datasets.Dataset.from_dict({"number": range(1, count + 1)})
        return numbers.train_test_split(test_size=self.test_rows, seed=SEED_OF_THE_TEST_SPLIT)[self.split]
