"""What ledger.json holds. Stored runs have these keys, so they never change."""

from typing import NotRequired, TypedDict

from hf_clm.data.sampling.survey import Cuts

FORMAT_VERSION = 1


class Counts(TypedDict):
    documents: int
    tokens: int
    skipped: int  # Rows.
    skipped_by_reason: dict[str, int]
    first_bad_rows: list[str]


class FirstSamples(Cuts):
    """What the start of a stream shows, before the run has read any of it."""

    samples: int  # Those that the two shares are of.
    rows: int  # Those that the counts of cuts are among.
    target_share: float
    fill: float


class SourceFigures(Cuts, total=False):
    """The figures that only some sources have. `tokens` includes those that were lost or are without a target."""

    samples: int  # A streamed source has no such count.
    tokens_past_max_samples: int
    held_out_tokens: int
    also_in_train: int  # The evaluation documents that the training data holds too.
    share: float  # The source's share of a mixture's tokens.
    repeats: float  # How often an epoch of a mixture reads the source.
    too_long: str
    whole: bool  # Whether it is packed in whole rows.
    fill: float  # The share of those blocks' room that tokens take.
    rows_across_blocks: int  # This and the next are counted for chats that are joined.
    blocks_begun_mid_row: int
    trained_on: str  # Such as "the answers".
    target_share: float  # Of the samples' tokens.
    estimated: bool  # Whether target_share, targets_lost and samples_without_target come from a part of the data.
    first_samples: FirstSamples
    notes: list[str]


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
    samples_not_computed: NotRequired[int]  # Those without a target that the run has met in its steps.


class Ledger(TypedDict):
    format_version: int
    train: SplitEntry
    eval: SplitEntry
