"""The names under which metrics reach metrics.jsonl and wandb."""

import re
from collections.abc import Iterable, Mapping, Sequence

from hf_clm.system.disk import finite_or_null
from hf_clm.system.types import JsonObject

STEP = "optimizer_step"
EXAMPLES = "examples"  # Each task logs how many it has scored, which also tells it from an evaluation set.
_LOSS_OF_NAMED_SET = re.compile(r"eval_(.+)_loss")


def public_names(logs: Mapping[str, object], step: int) -> JsonObject:
    """Trainer's log under wandb's names. Trainer's closing summary belongs to no step, and gives nothing."""
    is_closing_summary = "train_loss" in logs
    if is_closing_summary:
        return {}
    record: JsonObject = {STEP: step}
    set_names = _evaluation_set_names(logs)
    for key, value in logs.items():
        if key == "train_tokens_per_second":
            # Trainer's figure counts the time spent evaluating and saving, so it never replaces ours.
            record.setdefault("train/tokens_per_second", value)
        elif key not in ("step", "train_runtime"):
            record[_renamed(key, set_names, logs)] = value
    return finite_or_null(record)


def public_name(key: str, logs: Mapping[str, object]) -> str:
    """The name that `public_names` gives to one key of `logs`."""
    return _renamed(key, _evaluation_set_names(logs), logs)


def tasks_in(names: Iterable[str]) -> list[str]:
    """The tasks and groups that have scores among these public names."""
    counts = [name for name in names if name.startswith("eval/") and name.endswith(f"/{EXAMPLES}")]
    return [name.removeprefix("eval/").removesuffix(f"/{EXAMPLES}") for name in counts if name.count("/") > 1]


def _evaluation_set_names(logs: Mapping[str, object]) -> list[str]:
    """The longest comes first, so that a metric of the set `code_long` is not taken for one of `code`."""
    names = []
    for key in logs:
        match = _LOSS_OF_NAMED_SET.fullmatch(key)
        if match and not _is_of_a_task(key, logs):
            names.append(match.group(1))
    return sorted(names, key=len, reverse=True)


def _is_of_a_task(key: str, logs: Mapping[str, object]) -> bool:
    """Trainer's name for a task's score is eval_TASK/METRIC."""
    start, slash, _metric = key.partition("/")
    return bool(slash) and f"{start}/{EXAMPLES}" in logs


def _renamed(key: str, set_names: Sequence[str], logs: Mapping[str, object]) -> str:
    if not key.startswith("eval_"):
        return "train/" + key.removeprefix("train_")
    metric = key.removeprefix("eval_")
    for name in set_names:
        if metric.startswith(f"{name}_") and not _is_of_a_task(key, logs):
            return f"eval/{name}/" + metric.removeprefix(f"{name}_")
    return f"eval/{metric}"
