"""Sources of which only the stored tokens are used, so that a run's data need not be at hand, or be as it was."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hf_clm.data.reading.row_names import RowNames
from hf_clm.data.reading.rows import Chunk, Cursor, Reading


class NotStored(Exception):
    """The token store has lost tokens of a remembered input, which cannot give its rows again."""


@dataclass(eq=False)
class RememberedInput:
    names: RowNames
    digest: str  # The fingerprint that the input had.
    store: Path  # The folder of the token store that holds its tokens.
    size: int = 0

    def __post_init__(self) -> None:
        self.label = self.names.label
        self.format = "text" if self.names.is_plain_text else None

    def fingerprint(self, known: dict[str, str]) -> str:
        return self.digest

    def chunks(self, reading: Reading, cursor: Cursor) -> Iterator[Chunk]:
        if not reading.looks_ahead:
            raise NotStored
        return iter(())

    def sampled_digest(self) -> str:
        raise NotStored

    def files(self) -> list[Path]:
        return []

    def needs_restoring(self, reading: Reading) -> bool:
        return False
