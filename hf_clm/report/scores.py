"""The metric that runs are ranked by, each run's score, and whether the scores measure the same thing."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from hf_clm.errors import UserError, suggestion
from hf_clm.report.files import Series
from hf_clm.report.records import Run
from hf_clm.system.metric_names import EXAMPLES, STEP, tasks_in
from hf_clm.system.sweep_record import SweepRecord
from hf_clm.system.types import JsonObject

_LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte", "brier_score", "/ter", "/wer", "/cer")
_NOT_SCORES = ("tokens", "runtime", "second", f"/{EXAMPLES}")


class Metric(NamedTuple):
    name: str  # as in metrics.jsonl
    greater_is_better: bool


class Score(NamedTuple):
    value: float
    step: int


def brief_number(value: float) -> str:
    is_moderate = value == 0 or 0.001 <= abs(value) < 10_000
    return f"{value:.4f}" if is_moderate else f"{value:.3g}"


def is_score(metric: str) -> bool:
    return metric.startswith("eval/") and not metric.endswith(_NOT_SCORES)


def logged_metrics(runs: Iterable[Run]) -> list[str]:
    return sorted({metric for run in runs for metric in run.series if metric != STEP})


def task_metrics(runs: Sequence[Run]) -> list[str]:
    """The scores named eval/TASK/METRIC."""
    logged = logged_metrics(runs)
    of_tasks = [f"eval/{task}" for task in tasks_in(logged)]
    return [metric for metric in logged if is_score(metric) and metric.rpartition("/")[0] in of_tasks]


def named_losses(runs: Sequence[Run], split: str) -> dict[str, str]:
    """The metrics train/NAME/loss of a mixture's sources, or eval/NAME/loss of the named sets, by name."""
    matches = [re.fullmatch(f"{split}/(.+)/loss", metric, re.DOTALL) for metric in logged_metrics(runs)]
    return {match[1]: match[0] for match in matches if match}


def choose_metric(runs: Sequence[Run], sweeps: Sequence[SweepRecord], asked_for: str | None) -> Metric:
    """The one asked for, or the sweep's, or that by which most runs choose their best model, or else any."""
    logged = logged_metrics(runs)
    stated = [Metric(sweep.metric, sweep.greater_is_better) for sweep in sweeps]
    of_runs = Counter(metric for run in runs if (metric := _metric_for_best_model(run)))
    stated += [metric for metric, _ in of_runs.most_common()]
    if asked_for is not None:
        name = _require_logged(asked_for, logged)
        return next((metric for metric in stated if metric.name == name), metric_named(name))
    if stated:
        return stated[0]
    candidates = [name for name in ("eval/loss", *task_metrics(runs), "train/loss") if name in logged]
    return metric_named(candidates[0] if candidates else "eval/loss")


def metric_named(name: str) -> Metric:
    return Metric(name, greater_is_better=not name.endswith(_LOWER_IS_BETTER))


def _metric_for_best_model(run: Run) -> Metric | None:
    setting = run.settings.get("metric_for_best_model")
    name = _logged_name(setting, run.series) if isinstance(setting, str) else None
    if name is None:
        return None
    greater_is_better = run.settings.get("greater_is_better")
    return metric_named(name) if greater_is_better is None else Metric(name, greater_is_better)


def _logged_name(spelling: str, logged: Iterable[str]) -> str | None:
    """Trainer's `eval_code_loss` and `code_loss` are the log's `eval/code/loss`."""
    wanted = spelling.replace("/", "_").removeprefix("eval_")
    for metric in logged:
        if metric.replace("/", "_").removeprefix("eval_") == wanted:
            return metric
    return None


def _require_logged(asked_for: str, logged: Sequence[str]) -> str:
    choices = [metric for metric in logged if is_score(metric) or metric.endswith("/loss")]
    name = asked_for if asked_for in choices else _logged_name(asked_for, choices)
    if name is None:
        advice = suggestion(asked_for, choices) or f" They have: {', '.join(choices) or 'none yet'}."
        raise UserError(f"--metric: no run has logged a score named {asked_for!r}.{advice}")
    return name


def score_of(run: Run, metric: Metric) -> Score | None:
    """The best evaluation after training began. Of a training loss it is the last, since the lowest is just luck."""
    series = run.series.get(metric.name, Series())
    scores = [Score(value, int(step)) for step, value in zip(series.steps, series.values, strict=True)]
    if not is_score(metric.name):
        scores = scores[-1:]
    elif run.step > run.first_step:  # The baseline of eval_on_start is the same whatever the run does.
        scores = [score for score in scores if score.step > run.first_step]
    finite = [score for score in scores if not math.isnan(score.value)]
    best_of = max if metric.greater_is_better else min
    return best_of(finite, key=lambda score: score.value, default=None)


def conditions(run: Run, metric: Metric) -> JsonObject:
    """What must be the same for two runs' scores to be comparable, under the words that name it to the user."""
    owner = metric.name.rpartition("/")[0]
    if metric.name in task_metrics([run]):
        shots = run.settings.get("eval_tasks_num_fewshot")
        return {"number of examples": run.latest(f"{owner}/{EXAMPLES}"), "eval_tasks_num_fewshot": shots}
    found = {key: run.identity.get(key) for key in ("block_size", "packing", "isolate_documents")}
    found["compute_loss_func"] = run.identity.get("extensions", {}).get("compute_loss_func")
    if not metric.name.endswith("bits_per_byte"):
        found["tokenizer"] = run.identity.get("tokenizer")
    if not is_score(metric.name):
        found["training data"] = [run.identity.get("training data"), run.identity.get("train_file weights")]
        found["label_smoothing_factor"] = run.identity.get("label_smoothing_factor")
        return found
    set_name = owner.removeprefix("eval").removeprefix("/")
    sources = run.ledger.get("eval", {}).get("sources", [])
    scored = [source for source in sources if not set_name or source.get("name") == set_name]
    # Runs that were started in different folders spell the same file's path differently.
    found["evaluation data"] = [[PurePath(str(source.get("path"))).name, source.get("documents")] for source in scored]
    found["number of tokens scored"] = run.latest(f"{owner}/tokens") if "tokenizer" in found else None
    return found


def unequal(all_conditions: Sequence[JsonObject]) -> list[str]:
    """The names of the conditions that are not the same for all."""
    names = dict.fromkeys(name for found in all_conditions for name in found)
    return [name for name in names if any(found.get(name) != all_conditions[0].get(name) for found in all_conditions)]
