"""Preparing each trial's job before any trains. That finds mistakes, and tokenizes the data once for all."""

import contextlib
import copy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TextIO, cast

from hf_clm.checkpoints import best, catalog, identity
from hf_clm.config import args_file, launch
from hf_clm.config.registry import all_options
from hf_clm.config.settings import Settings
from hf_clm.errors import UserError
from hf_clm.job import footprint, mirror_start, score_plan, starting
from hf_clm.job.job import Job
from hf_clm.job.preparing import prepare_job
from hf_clm.report.files import read_object
from hf_clm.report.records import read_run
from hf_clm.report.scores import Metric
from hf_clm.sweep.worker import Line
from hf_clm.system import console, disk

# These leave a run's identity as it is, and change its score.
_KEYS_OF_THE_SCORE = (
    "validation_file",
    "validation_split",
    "dataset_test_split",
    "max_eval_samples",
    "eval_tasks_limit",
    "eval_tasks_num_fewshot",
    "early_stopping_patience",
    "early_stopping_threshold",
)


class Candidate(NamedTuple):
    label: str  # its swept values, in words
    settings: Settings
    is_scored: bool  # It has ended with a score, with which the others will be compared.
    has_begun: bool = False  # Its checkpoints may be in the mirror alone.


def check(
    line: Line, *, candidates: Sequence[Candidate], processes: int, overwrite_cache: bool, prunes: bool, is_grid: bool
) -> int:
    """The task of a worker, since preparing touches the device. It sends the metric that ranks the trials."""
    metrics = set()
    tokenized = set()
    label_by_identity: dict[str, str] = {}
    twins = []
    with (
        contextlib.redirect_stdout(cast(TextIO, _EachLineOnce(sys.stdout))),
        contextlib.redirect_stderr(cast(TextIO, _EachLineOnce(sys.stderr))),
        launch.planning_for(processes),
    ):
        for candidate in candidates:
            settings = copy.deepcopy(candidate.settings)
            data_digest = _digest_of_data_settings(settings)
            if overwrite_cache and data_digest not in tokenized:
                settings.give("overwrite_cache", value=True, origin="sweep")
            tokenized.add(data_digest)
            try:
                job = prepare_job(settings, uses_mirror=candidate.has_begun or candidate.is_scored)
                metric = _metric_of(job, prunes=prunes)
            except UserError as error:
                raise UserError(f"preparing the trial with {candidate.label}: {error}") from error
            metrics.add(metric)
            _check_folder(job, metric, candidate)
            if job.branch and job.branch.files:
                job.branch.files.release()
            earlier_label = label_by_identity.setdefault(disk.digest_of(job.identity), candidate.label)
            if earlier_label != candidate.label:
                twins.append(f"{earlier_label} and with {candidate.label}")
    if twins and is_grid:
        console.note(f"the trials with {twins[0]} have the same model, data, length and optimizer settings.")
    if len(metrics) > 1:
        names = " and ".join(sorted({metric.name for metric in metrics}))
        raise UserError(
            f"the trials would not be ranked alike, by {names}. "
            "Give all the same metric_for_best_model and greater_is_better, and data to evaluate on."
        )
    line.send(metrics.pop())
    return 0


def _digest_of_data_settings(settings: Settings) -> str:
    return disk.digest_of(
        {key: value for key, value in settings.given.items() if all_options()[key].group != "training"}
    )


def _metric_of(job: Job, *, prunes: bool) -> Metric:
    args, tasks = job.args, job.request.tasks
    if not job.data.evaluation and not tasks:
        return _training_loss(job, prunes=prunes)
    if prunes and not _evaluates_on_the_way(job):
        console.note("a trial that is evaluated only at its end cannot be pruned. Set eval_steps, such as 0.2.")
    if tasks and not job.data.evaluation and best.metric_name(args).removeprefix("eval_") not in tasks.higher_is_better:
        choices = ", ".join(tasks.higher_is_better)
        raise UserError(f"no score is chosen to rank the trials. Set metric_for_best_model to one of {choices}.")
    greater_is_better = bool(args.metric_for_best_model and args.greater_is_better)
    return Metric(score_plan.public_name_of_best_metric(job), greater_is_better=greater_is_better)


def _training_loss(job: Job, *, prunes: bool) -> Metric:
    args = job.args
    if args.metric_for_best_model:
        raise UserError("metric_for_best_model is given, but nothing is evaluated. Give a validation_file.")
    first_log = args.logging_steps if args.logging_strategy == "steps" else 1
    if args.logging_strategy == "no" or first_log > job.workload.steps:
        raise UserError("there would be no score, since nothing is evaluated or logged. Give a validation_file.")
    consequence = "the last train/loss ranks the trials" + (", and none is pruned" if prunes else "")
    console.warn(f"nothing is evaluated, so {consequence}. Better give a validation_file.")
    return Metric("train/loss", greater_is_better=False)


def _evaluates_on_the_way(job: Job) -> bool:
    if job.args.eval_strategy == "steps":
        return (job.args.eval_steps or 0) < job.workload.steps
    order = job.workload.order
    return order is not None and order.steps_per_epoch < job.workload.steps


def _check_folder(job: Job, metric: Metric, candidate: Candidate) -> None:
    """A trial that has begun must be the run that today's settings describe."""
    is_scored = candidate.is_scored
    folder = footprint.run_folder(job)
    changes = list(identity.differences(folder.read().get("identity", {}), job.identity).values())
    if is_scored:
        changes += _changes_of_the_score(job, folder.path)
        if not changes and metric.name not in read_run(folder.path, "", all_of_training=False).series:
            changes.append(f"it has logged no {metric.name}")
    if changes and (is_scored or catalog.models(folder.path)):
        raise UserError(
            f"{folder.path} was trained with other settings, so the trials could not be compared: {'; '.join(changes)}."
            " Restore the settings, or sweep the key over both values, or choose another output_dir."
        )
    if not is_scored:
        start = mirror_start.expected_start(job, folder) if candidate.has_begun else starting.find_start(job, folder)
        if not start.finished:
            footprint.refuse_collisions(job, folder, start)


def _changes_of_the_score(job: Job, folder: Path) -> list[str]:
    before = read_object(folder / "args.json")
    now = args_file.record(job.settings.given, job.args)
    changes = identity.differences(before, {key: now[key] for key in _KEYS_OF_THE_SCORE})
    tokens_before = read_object(folder / "ledger.json").get("eval", {}).get("tokens")
    tokens_now = job.data.ledger["eval"]["tokens"]
    if not changes and tokens_before not in (None, tokens_now):
        return [f"the evaluation data had {tokens_before:,} tokens and now has {tokens_now:,}"]
    return list(changes.values())


class _EachLineOnce:
    """A stream without repeated notes and warnings, since most trials would give the same ones."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._seen: set[str] = set()
        self._drops_line_break = False

    def write(self, text: str) -> int:
        """`print` writes a line and then its line break."""
        is_repeated = text in self._seen
        if text.startswith(("note: ", "warning: ")):
            self._seen.add(text)
        if not is_repeated and not (self._drops_line_break and text == "\n"):
            self._stream.write(text)
        self._drops_line_break = is_repeated
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)
