"""What the page says about runs, as plain values. The template decides how they look."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hf_clm.report.records import Run
from hf_clm.system.metric_names import STEP
from hf_clm.system.types import JsonObject

_MOST_EVALUATIONS = 30
_MOST_STEPS_WITH_GENERATIONS = 5
_LONGEST_GENERATION = 4000  # characters
_BUILT_IN_SCORES = ("loss", "perplexity", "accuracy", "bits_per_byte")
_NOT_SCORES = ("tokens", "runtime", "second")
_OVERVIEW_METRICS = {
    "steps": STEP,
    "tokens": "train/tokens",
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


class Generation(NamedTuple):
    """What the model wrote for one of sample_prompts."""

    step: int
    prompt: str
    text: str


def overview(runs: Sequence[Run]) -> Table:
    rows = []
    for run in runs:
        values = [run.latest(metric) for metric in _OVERVIEW_METRICS.values()]
        rows.append([run.name, run.status, *values])
    return Table(["run", "state", *_OVERVIEW_METRICS], rows)


def chart_titles(runs: Sequence[Run]) -> dict[str, str]:
    """By metric, in the page's order. A named evaluation set, as in eval/NAME/loss, has a chart of its own."""
    logged = {metric for run in runs for metric in run.series}
    eval_losses = [metric for metric in logged if metric.startswith("eval/") and metric.endswith("/loss")]
    titles = {"train/loss": "Training loss"}
    for metric in sorted(eval_losses, key=lambda metric: (metric.count("/"), metric)):
        set_name = metric.split("/")[1:-1]
        titles[metric] = " ".join(["Evaluation loss", *set_name])
    titles["train/learning_rate"] = "Learning rate"
    titles["train/grad_norm"] = "Gradient norm"
    titles["train/tokens_per_second"] = "Tokens per second"
    return titles


def evaluations(run: Run) -> Table | None:
    """The best evaluation, and others spread evenly over the run."""
    records = run.evaluations
    if not records:
        return None
    losses = [math.inf if record["eval/loss"] is None else record["eval/loss"] for record in records]
    best = losses.index(min(losses))
    shown = sorted({best, *_spread_evenly(len(records), _MOST_EVALUATIONS)})

    metrics = [metric for metric in records[-1] if _has_a_column(metric)]
    if not run.settings.get("streaming"):  # Trainer takes a whole stream for one epoch
        metrics.insert(0, "train/epoch")
    header = ["step", *(_column_title(metric) for metric in metrics)]
    rows = []
    for index in shown:
        rows.append([records[index].get(metric) for metric in (STEP, *metrics)])

    any_finite = records[best]["eval/loss"] is not None
    remark = "The lowest loss is in bold." if any_finite else "No loss was finite."
    if len(shown) < len(records):
        remark += f" {len(shown)} of {len(records):,} are shown."
    return Table(header, rows, best_row=shown.index(best) if any_finite else None, remarks=[remark])


def _has_a_column(metric: str) -> bool:
    """Of a named set's built-in scores only the loss is shown, so that the table stays narrow."""
    if not metric.startswith("eval/") or metric.endswith(_NOT_SCORES):
        return False
    of_a_named_set = metric.count("/") > 1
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
    steps = sorted({record[STEP] for record in run.generations})
    shown_steps = {steps[index] for index in _spread_evenly(len(steps), _MOST_STEPS_WITH_GENERATIONS)}
    shown = []
    for record in run.generations:
        if record[STEP] in shown_steps:
            text = str(record.get("text", ""))[:_LONGEST_GENERATION]
            shown.append(Generation(step=record[STEP], prompt=str(record.get("prompt", "")), text=text))
    return shown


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
    rows = [[key, _setting_as_text(run, key)] for key in run.settings if key in run.given_keys]
    return Table(["setting", "value"], rows)


def settings_that_differ(runs: Sequence[Run]) -> Table:
    all_keys = dict.fromkeys(key for run in runs for key in run.settings)
    rows = []
    for key in all_keys:
        values = [_setting_as_text(run, key) for run in runs]
        if len(set(values)) > 1:
            rows.append([key, *values])
    return Table(["setting", *(run.name for run in runs)], rows)


def _setting_as_text(run: Run, key: str) -> str:
    value = run.settings.get(key)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
