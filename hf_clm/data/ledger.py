"""The account of every row and token: ledger.json, and the same in words."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.store.documents import Tally
from hf_clm.system.console import plural

FORMAT_VERSION = 1


@dataclass
class Account:
    """One source's entry."""

    name: str
    path: str
    column: str
    files: int
    packed: bool
    block_size: int
    left_out: dict[str, str]
    tally: Tally = field(default_factory=Tally)
    samples: int | None = None
    tokens_past_max_samples: int | None = None
    held_out_tokens: int | None = None
    also_in_train: int | None = None
    share: float | None = None
    repeats: float | None = None  # in one epoch

    def cut_into(self, samples: Samples) -> Samples:
        self.samples, self.tokens_past_max_samples = len(samples), samples.corpus.tokens - samples.tokens or None
        return samples

    def hold_out(self, name: str, kept: Corpus, held: Samples) -> "Account":
        """Move the held-out part to an account of its own."""
        self.tally.documents, self.tally.tokens, self.held_out_tokens = kept.documents, kept.tokens, held.corpus.tokens
        tally = Tally(held.corpus.documents, held.corpus.tokens)
        account = Account(name, f"held out from {self.path}", self.column, 0, self.packed, self.block_size, {}, tally)
        account.cut_into(held)
        account.also_in_train = held.corpus.shared_with(kept)
        return account


def metric_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("_")


def _counts(tally: Tally) -> dict[str, Any]:
    return {
        "documents": tally.documents,
        "tokens": tally.tokens,
        "skipped": sum(tally.skipped.values()),
        "skipped_by_reason": dict(sorted(tally.skipped.items())),
        "first_bad_rows": tally.first_bad,
    }


def _total(tallies: Sequence[Tally]) -> dict[str, Any]:
    total = Tally()
    for tally in tallies:
        total.add(tally)
    return _counts(total)


def combine(accounts: Mapping[str, list[Account]]) -> dict[str, Any]:
    result: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for split, entries in accounts.items():
        sources = [
            {
                **{key: value for key, value in vars(entry).items() if key != "tally" and value is not None},
                **_counts(entry.tally),
            }
            for entry in entries
        ]
        samples = sum(entry.samples or 0 for entry in entries)
        result[split] = {**_total([entry.tally for entry in entries]), "samples": samples, "sources": sources}
    return result


def add_epochs(ledger: dict[str, Any], order: StepOrder, total_steps: int) -> None:
    """What whole global batches leave over. Shuffling makes it other samples in each epoch."""
    left = len(order.dataset) - order.samples
    epochs = range(min(100, -(-total_steps // order.steps_per_epoch)))
    # With many samples, working out each epoch's order would delay the start.
    epochs = epochs[: max(1, 2_000_000 // len(order.dataset))]
    tokens = [int(order.dataset.lengths[order.epoch(epoch)[order.samples :]].sum()) if left else 0 for epoch in epochs]
    ledger["train"].update(
        steps_per_epoch=order.steps_per_epoch,
        samples_per_epoch=order.samples,
        left_over_samples_per_epoch=left,
        left_over_tokens_by_epoch=tokens,
    )


def set_streamed(ledger: dict[str, Any], tallies: Sequence[Tally], samples: int) -> None:
    ledger["train"].update(_total(tallies), streaming=True, samples=samples)
    for source, tally in zip(ledger["train"]["sources"], tallies, strict=True):
        source.update(_counts(tally))


def reasons(skipped: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {reason.replace('_', ' ')}" for reason, number in skipped.items())


def describe(split: Mapping[str, Any]) -> str:
    return "\n".join(_lines(split))


def _lines(split: Mapping[str, Any]) -> Iterator[str]:
    for source in split["sources"]:
        cut = f"packed into blocks of {source['block_size']:,}" if source["packed"] else "one sample to a row"
        amount = (
            "streamed"
            if "samples" not in source
            else f"{source['tokens']:,} tokens in {plural(source['documents'], 'document')}"
        )
        name = f"{source['name']}: " if source["name"] and source["name"] != source["path"] else ""
        yield f"{name}{source['path']}: {amount} of {source['column']}, {cut}"
        if "share" in source:
            yield f"  {source['share']:.1%} of the tokens; read {source['repeats']:.2f} times an epoch"
        if source["skipped"]:
            yield f"  {plural(source['skipped'], 'row')} skipped: {reasons(source['skipped_by_reason'])}"
        if "tokens_past_max_samples" in source:
            yield f"  {source['tokens_past_max_samples']:,} tokens lie past the first {source['samples']:,} samples"
        for reason in dict.fromkeys(source["left_out"].values()):
            names = [path for path, why in source["left_out"].items() if why == reason]
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            yield f"  left out, {reason}: {', '.join(names[:3])}{more}"
    if left := split.get("left_over_samples_per_epoch"):
        samples = left + split["samples_per_epoch"]
        yield f"each epoch leaves over {left:,} of {samples:,} samples, to keep global batches whole"


def warnings(ledger: Mapping[str, Any]) -> Iterator[str]:
    for source in ledger["eval"]["sources"]:
        if shared := source.get("also_in_train"):
            yield (
                f"{shared:,} of the {plural(source['documents'], 'evaluation document')} ({source['path']}) also occur "
                "in "
                "the training data, so the evaluation loss will look better than it is."
            )
    for split in ("train", "eval"):
        if bad := ledger[split]["skipped_by_reason"].get("bad_row"):
            yield f"skipped {plural(bad, 'bad row')}. The first: {ledger[split]['first_bad_rows'][0]}"
