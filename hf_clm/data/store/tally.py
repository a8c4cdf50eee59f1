"""The account of some rows: how many became documents, and why the others did not."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TypedDict

BAD_ROWS_LISTED = 20
# A stored tally that counts blank lines says so by this reason, with no rows. A key of its own would be plainer,
# but the first release may share the store, and it fails on a key that it does not know.
_COUNTS_BLANK_LINES = "blank_line"


class StoredTally(TypedDict):
    """A tally as token stores and checkpoints hold it."""

    documents: int
    tokens: int
    skipped: dict[str, int]
    first_bad: list[str]
    largest_id: int
    largest_id_at: str


@dataclass
class Tally:
    """Each row is among `documents` or `skipped`."""

    documents: int = 0
    tokens: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # By reason.
    first_bad: list[str] = field(default_factory=list)  # "line 7: why", for the first few bad rows.
    largest_id: int = -1
    largest_id_at: str = ""  # Such as "line 7".
    counts_blank_lines: bool = True  # It is False in what the first release stored.

    def add(self, other: "Tally", label: str = "") -> None:
        """`label` names the input that the other's line numbers refer to."""
        prefix = f"{label}, " if label else ""
        self.documents += other.documents
        self.tokens += other.tokens
        self.skipped.update(other.skipped)
        # This makes a new list, because `to_json` shares the old one with its result.
        first_bad = self.first_bad + [prefix + problem for problem in other.first_bad]
        self.first_bad = first_bad[:BAD_ROWS_LISTED]
        if other.largest_id > self.largest_id:
            self.largest_id = other.largest_id
            self.largest_id_at = prefix + other.largest_id_at

    @classmethod
    def from_json(cls, stored: StoredTally) -> "Tally":
        return cls(
            documents=stored["documents"],
            tokens=stored["tokens"],
            skipped=Counter({reason: rows for reason, rows in stored["skipped"].items() if rows > 0}),
            first_bad=stored["first_bad"],
            largest_id=stored["largest_id"],
            largest_id_at=stored["largest_id_at"],
            counts_blank_lines=_COUNTS_BLANK_LINES in stored["skipped"],
        )

    def to_json(self) -> StoredTally:
        skipped = dict(self.skipped)
        if self.counts_blank_lines:
            skipped[_COUNTS_BLANK_LINES] = 0
        return StoredTally(
            documents=self.documents,
            tokens=self.tokens,
            skipped=skipped,
            first_bad=self.first_bad,
            largest_id=self.largest_id,
            largest_id_at=self.largest_id_at,
        )
