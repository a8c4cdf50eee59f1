"""What ledger.json holds. Stored runs have these keys, so they never change."""

from typing import NotRequired, TypedDict

FORMAT_VERSION = 1


class Counts(TypedDict):
    documents: int
    tokens: int
    skipped: int  # Rows.
    skipped_by_reason: dict[str, int]
    first_bad_rows: list[str]


class SourceFigures(TypedDict, total=False):
    """The figures that only some sources have."""

    samples: int  # A streamed source has no such count.
    tokens_past_max_samples: int
    held_out_tokens: int
    also_in_train: int  # The evaluation documents that the training data holds too.
    share: float  # The source's share of a mixture's tokens.
    repeats: float  # How often an epoch of a mixture reads the source.


class SourceEntry(Counts, SourceFigures):
    name: str
    path: str
    column: str
    files: int
    packed: bool
    block_size: int
    left_out: dict[str, str]  # For each file that was not read, the reason.


class SplitEntry(Counts):
    """The training data or the evaluation data. Only the training data has the optional keys."""

    samples: int
    sources: list[SourceEntry]
    streaming: NotRequired[bool]
    steps_per_epoch: NotRequired[int]
    samples_per_epoch: NotRequired[int]
    left_over_samples_per_epoch: NotRequired[int]
    left_over_tokens_by_epoch: NotRequired[list[int]]
    passed_over_steps: NotRequired[list[int]]  # The omitted steps, whose samples a rollback left out.
    skipped_steps: NotRequired[list[int]]  # The steps whose gradient was not applied.


class Ledger(TypedDict):
    format_version: int
    train: SplitEntry
    eval: SplitEntry
