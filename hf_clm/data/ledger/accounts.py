"""Keeping the ledger: an account for each source, their totals, and what a run adds to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from hf_clm.data.collator import labels_in_loss
from hf_clm.data.ledger.schema import (
    FORMAT_VERSION,
    Counts,
    FirstSamples,
    Ledger,
    SourceEntry,
    SourceFigures,
    SplitEntry,
)
from hf_clm.data.reading.rows import IGNORED, MESSAGES
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.packing import Packing, Sample
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.sampling.streamed_source import SourcePosition
from hf_clm.data.sampling.survey import Cuts, Survey, rows_across_blocks, survey
from hf_clm.data.store.tally import Tally

# Drawing an epoch's order takes time at the start, so the left-over tokens are listed for the first epochs only.
_MOST_EPOCHS_LISTED = 100
_MOST_SAMPLES_DRAWN = 2_000_000


@dataclass
class Account:
    """What is learned about one source while it is prepared. `SourceEntry` explains the fields."""

    name: str
    path: str
    column: str
    files: int
    packing: Packing
    left_out: dict[str, str] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    samples: int | None = None
    tokens_past_max_samples: int = 0
    held_out_tokens: int | None = None
    also_in_train: int | None = None
    share: float | None = None
    repeats: float | None = None
    trained_on: str | None = None
    notes: list[str] = field(default_factory=list)
    survey: Survey | None = None  # Of a stored source.
    first_samples: FirstSamples | None = None  # Of a streamed one.
    across_blocks: tuple[int, int] | None = None

    def record_samples(self, samples: Samples) -> None:
        self.samples = len(samples)
        self.tokens_past_max_samples = samples.tokens_past_limit
        self.survey = survey(samples)
        if self.column == MESSAGES and self.packing.packed and self.packing.keeps_tokens_in_place:
            self.across_blocks = rows_across_blocks(samples)

    def record_first_samples(self, samples: Sequence[Sample], position: SourcePosition) -> None:
        """Of a stream. `position` is the one after them."""
        tokens = sum(len(sample["input_ids"]) for sample in samples)
        targets = sum(int((labels_in_loss(sample) != IGNORED).sum()) for sample in samples)
        self.first_samples = {
            **position["cuts"],
            "samples": len(samples),
            "rows": position.get("rows_counted", position["read"]["documents"]),
            "target_share": targets / tokens,
            "fill": tokens / (len(samples) * self.packing.block_size),
        }

    def hold_out(self, name: str, kept: Corpus, held_out: Samples) -> "Account":
        """Move the held-out documents to an account of their own, and return it."""
        self.tally.documents = kept.documents
        self.tally.tokens = kept.tokens
        self.held_out_tokens = held_out.corpus.tokens
        account = Account(
            name=name,
            path=f"held out from {self.path}",
            column=self.column,
            files=0,
            packing=held_out.packing,
            trained_on=self.trained_on,
            tally=Tally(documents=held_out.corpus.documents, tokens=held_out.corpus.tokens),
            also_in_train=held_out.corpus.shared_with(kept),
        )
        account.record_samples(held_out)
        return account

    def to_json(self) -> SourceEntry:
        return {
            "name": self.name,
            "path": self.path,
            "column": self.column,
            "files": self.files,
            "packed": self.packing.packed or self.packing.whole,
            "block_size": self.packing.block_size,
            "left_out": self.left_out,
            **self._figures(),
            **self._figures_of_samples(),
            **_counts(self.tally),
        }

    def _figures(self) -> SourceFigures:
        figures = SourceFigures()
        if self.samples is not None:
            figures["samples"] = self.samples
        if self.tokens_past_max_samples:
            figures["tokens_past_max_samples"] = self.tokens_past_max_samples
        if self.held_out_tokens is not None:
            figures["held_out_tokens"] = self.held_out_tokens
        if self.also_in_train is not None:
            figures["also_in_train"] = self.also_in_train
        if self.share is not None:
            figures["share"] = self.share
        if self.repeats is not None:
            figures["repeats"] = self.repeats
        return figures

    def _figures_of_samples(self) -> SourceFigures:
        figures = SourceFigures(too_long=self.packing.too_long)
        if self.packing.whole:
            figures["whole"] = True
        if self.trained_on:
            figures["trained_on"] = self.trained_on
        if self.notes:
            figures["notes"] = self.notes
        if self.across_blocks:
            figures["rows_across_blocks"], figures["blocks_begun_mid_row"] = self.across_blocks
        if self.first_samples:
            figures["first_samples"] = self.first_samples
        if self.survey:
            figures = {**figures, **self.survey.cuts, "target_share": self.survey.target_share}
            if self.packing.whole:
                figures["fill"] = self.survey.fill
            if self.survey.is_estimate:
                figures["estimated"] = True
        return figures


def combine(train: Sequence[Account], evaluation: Sequence[Account]) -> Ledger:
    return Ledger(format_version=FORMAT_VERSION, train=_split_entry(train), eval=_split_entry(evaluation))


def add_epochs(ledger: Ledger, order: StepOrder, total_steps: int) -> None:
    """Record what whole global batches leave over. Shuffling makes it other samples in each epoch."""
    epochs_in_run = math.ceil(order.epochs_after(total_steps)) - order.first_epoch
    epochs_affordable = max(1, _MOST_SAMPLES_DRAWN // len(order.dataset))
    epochs_listed = min(epochs_in_run, epochs_affordable, _MOST_EPOCHS_LISTED)
    train = ledger["train"]
    train["steps_per_epoch"] = order.steps_per_epoch
    train["samples_per_epoch"] = order.samples
    train["left_over_samples_per_epoch"] = len(order.dataset) - order.samples
    train["left_over_tokens_by_epoch"] = [order.left_over_tokens(order.first_epoch + n) for n in range(epochs_listed)]


def set_streamed(ledger: Ledger, tallies: Sequence[Tally], cuts: Sequence[Cuts], samples: int) -> None:
    """Record how far a stream has been read. `tallies` and `cuts` have one entry for each training source."""
    train = ledger["train"]
    ledger["train"] = {**train, **_counts(_total(tallies)), "streaming": True, "samples": samples}
    ledger["train"]["sources"] = [
        {**source, **_counts(tally), **its_cuts}
        for source, tally, its_cuts in zip(train["sources"], tallies, cuts, strict=True)
    ]


def _split_entry(accounts: Sequence[Account]) -> SplitEntry:
    return {
        **_counts(_total([account.tally for account in accounts])),
        "samples": sum(account.samples or 0 for account in accounts),
        "sources": [account.to_json() for account in accounts],
    }


def _total(tallies: Sequence[Tally]) -> Tally:
    total = Tally()
    for tally in tallies:
        total.add(tally)
    return total


def _counts(tally: Tally) -> Counts:
    return Counts(
        documents=tally.documents,
        tokens=tally.tokens,
        skipped=tally.skipped.total(),
        skipped_by_reason=dict(sorted(tally.skipped.items())),
        first_bad_rows=tally.first_bad,
    )
