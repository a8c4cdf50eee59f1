"""What the page says about one run, as plain values. The template decides how they look."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hf_clm.report.differences import as_text
from hf_clm.report.files import Series, read_log
from hf_clm.report.records import Run
from hf_clm.report.scores import is_score
from hf_clm.report.states import State
from hf_clm.system import ownership
from hf_clm.system.metric_names import STEP
from hf_clm.system.types import JsonObject

_MOST_EVALUATIONS = 30
_MOST_STEPS_WITH_GENERATIONS = 5
_LONGEST_GENERATION = 4000  # characters
_BUILT_IN_SCORES = ("loss", "perplexity", "accuracy", "bits_per_byte")
_OVERVIEW_METRICS = {
    "training loss": "train/loss",
    "evaluation loss": "eval/loss",
    "perplexity": "eval/perplexity",
}


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    best_row: int | None = None  # shown in bold
    remarks: Sequence[str] = ()  # shown below the table
    best_cells: Collection[tuple[int, int]] = ()  # by row and column; shown in bold


class Generation(NamedTuple):
    """What the model wrote for one of sample_prompts."""

    step: int
    prompt: str
    text: str


def overview(run: Run, origin: str | None) -> Table:
    """`origin` names the checkpoint that a branch began from."""
    header = ["run", "state", "steps", "tokens", *_OVERVIEW_METRICS]
    values = [run.latest(metric) for metric in _OVERVIEW_METRICS.values()]
    remarks = [f"A branch from {origin}."] if origin else []
    if run.cause:
        remarks.append(f"{run.state.capitalize()}: {run.cause.rstrip('.')}.")
    return Table(header, [[run.name, _state_in_words(run), run.step, run.tokens, *values]], remarks=remarks)


def _state_in_words(run: Run) -> str:
    words = str(run.state)
    if run.state == State.STOPPED_EARLY:
        words = f"finished early, of {run.steps:,} steps"
    elif run.steps is not None and run.step < run.steps:
        words += f", with {run.steps:,} steps planned"
    if run.best_step is not None:
        words += f", with the model and scores of step {run.best_step:,}"
    return words


def evaluations(run: Run) -> Table | None:
    """The best evaluation, and others spread evenly over the run."""
    losses = run.series.get("eval/loss")
    if losses is None:
        return None
    best = int(np.nan_to_num(losses.values, nan=math.inf).argmin())
    shown = sorted({best, *_spread_evenly(len(losses.steps), _MOST_EVALUATIONS)})

    metrics = [metric for metric in run.series if _has_a_column(metric, run)]
    if not run.settings.get("streaming"):  # Trainer takes a whole stream for one epoch
        metrics.insert(0, "train/epoch")
    header = ["step", *(_column_title(metric) for metric in metrics)]
    steps = [int(losses.steps[index]) for index in shown]
    rows = [[step, *(run.series.get(metric, Series()).at(step) for metric in metrics)] for step in steps]

    any_finite = not math.isnan(losses.values[best])
    remark = "The lowest loss is in bold." if any_finite else "No loss was finite."
    if len(shown) < len(losses.steps):
        remark += f" {len(shown)} of {len(losses.steps):,} are shown."
    return Table(header, rows, best_row=shown.index(best) if any_finite else None, remarks=[remark])


def _has_a_column(metric: str, run: Run) -> bool:
    """Of a named set's built-in scores only the loss is shown, so that the table stays narrow."""
    if not is_score(metric):
        return False
    owner = metric.rpartition("/")[0]
    of_a_named_set = owner != "eval" and f"{owner}/loss" in run.series
    if of_a_named_set and metric.endswith(_BUILT_IN_SCORES):
        return metric.endswith("/loss")
    return True


def _column_title(metric: str) -> str:
    return metric.partition("/")[2].replace("/", " ").replace("_", " ")


def _spread_evenly(count: int, most: int) -> set[int]:
    """At most `most` of the indices below `count`, with the first and the last among them."""
    if count <= most:
        return set(range(count))
    return {round(number * (count - 1) / (most - 1)) for number in range(most)}


def generations(run: Run) -> list[Generation]:
    """Those of a few steps, spread evenly over the run."""
    records = _read_generations(run)
    steps = sorted({record[STEP] for record in records})
    shown_steps = {steps[index] for index in _spread_evenly(len(steps), _MOST_STEPS_WITH_GENERATIONS)}
    shown = []
    for record in records:
        if record[STEP] in shown_steps:
            text = str(record.get("text", ""))[:_LONGEST_GENERATION]
            shown.append(Generation(step=record[STEP], prompt=str(record.get("prompt", "")), text=text))
    return shown


def _read_generations(run: Run) -> list[JsonObject]:
    """A samples.jsonl that the folder's record does not list is the user's own file."""
    if not (run.folder / "samples.jsonl").exists():
        return []
    written = ownership.read(run.folder)
    if written.checksums and not written.owns("samples.jsonl"):
        return []
    return list(read_log(run.folder / "samples.jsonl"))


def ledger(run: Run) -> Table | None:
    rows = []
    remarks: list[str] = []
    for use, split in (("training", "train"), ("evaluation", "eval")):
        for source in run.ledger.get(split, {}).get("sources", []):
            counts = [source.get(key) for key in ("documents", "tokens", "samples", "skipped")]
            files_left_out = len(source.get("left_out", {}))
            rows.append([use, source.get("path"), *counts, _reasons_for_skipping(source), files_left_out])
            remarks += _remarks_on_samples(source)
    if not rows:
        return None
    header = ["use", "source", "documents", "tokens", "samples", "rows skipped", "why", "files left out"]
    return Table(header, rows, remarks=[*remarks, *_ledger_remarks(run.ledger.get("train", {}))])


def _reasons_for_skipping(source: JsonObject) -> str | None:
    counts = source.get("skipped_by_reason", {})
    if not counts:
        return None
    return ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in counts.items())


def _remarks_on_samples(source: JsonObject) -> Iterator[str]:
    """The ledgers of earlier releases lack these figures."""
    path = source.get("path")
    about = "about " if source.get("estimated") else ""
    if "target_share" in source:
        yield f"Targets among the tokens of {path}: {about}{source['target_share']:.1%}."
    if "fill" in source:
        yield f"The blocks of {path} hold whole rows, and are {source['fill']:.1%} full."
    if rows := source.get("rows_cut"):
        lost = f"Tokens lost: {source.get('tokens_lost', 0):,}. Targets lost: {about}{source.get('targets_lost', 0):,}."
        yield f"Rows of {path} longer than block_size (too_long: {source.get('too_long')}): {rows:,}. {lost}"
    if samples := source.get("samples_without_target"):
        yield f"Samples of {path} that are skipped for having no target: {about}{samples:,}."


def _ledger_remarks(train: JsonObject) -> Iterator[str]:
    """The ways in which the model learned from other data than the table lists."""
    if train.get("streaming"):
        yield "The training data is streamed. Its counts are of what had been read when the run last stopped."
    if left_over := train.get("left_over_samples_per_epoch"):
        yield f"Samples left over by each epoch: {left_over:,}."
    for source in train.get("sources", []):
        if unused := source.get("tokens_past_max_samples"):
            yield f"Tokens of {source.get('path')} past max_train_samples: {unused:,}."
    if omitted_steps := train.get("passed_over_steps"):  # the stored key for omitted steps
        yield f"Steps whose data a rollback passed over: {len(omitted_steps):,}."
    if skipped_steps := train.get("skipped_steps"):
        yield f"Steps that were skipped for their gradient: {len(skipped_steps):,}."


def settings_given(run: Run) -> Table:
    rows = [[key, as_text(value)] for key, value in run.settings.items() if key in run.given_keys]
    return Table(["setting", "value"], rows)
