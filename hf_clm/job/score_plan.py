"""The plan's rows for tasks and early stopping."""

from collections.abc import Iterator

from hf_clm.checkpoints import best
from hf_clm.job.job import Job
from hf_clm.system.console import plural
from hf_clm.system.metric_names import EXAMPLES, public_name

_TASKS_SHOWN = 6


def rows(job: Job) -> Iterator[tuple[str, str]]:
    args, tasks = job.args, job.request.tasks
    if tasks:
        lines = [f"{name}: {plural(count, 'example')}" for name, count in tasks.examples.items()]
        if len(lines) > _TASKS_SHOWN:  # Groups come last.
            lines = [*lines[-_TASKS_SHOWN:], f"and {len(lines) - _TASKS_SHOWN:,} more"]
        yield "Tasks", "\n".join(lines)
    if args.early_stopping_patience is not None:
        metric = public_name_of_best_metric(job)
        change = "higher" if args.greater_is_better else "lower"
        margin = f", by more than {args.early_stopping_threshold:g}" if args.early_stopping_threshold else ""
        evaluations = plural(args.early_stopping_patience, "evaluation")
        yield "Early stopping", f"after {evaluations} in a row without a {change} {metric}{margin}"


def public_name_of_best_metric(job: Job) -> str:
    """A log's other keys tell which names are those of evaluation sets and of tasks."""
    keys = [f"eval_{name}_loss" for name in job.data.evaluation if name]
    if job.request.tasks:
        keys += [f"eval_{name}/{EXAMPLES}" for name in job.request.tasks.examples]
    return public_name(best.metric_name(job.args), dict.fromkeys(keys))
