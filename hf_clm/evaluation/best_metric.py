"""Reading metric_for_best_model, which may be spelled as in metrics.jsonl and may name a task's score."""

from collections.abc import Mapping

from transformers import TrainingArguments

from hf_clm.checkpoints import best
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.errors import UserError
from hf_clm.evaluation.tasks.tasks import Tasks
from hf_clm.system.metric_names import public_name


def settle(args: ClmTrainingArguments, tasks: Tasks | None) -> None:
    """For a job's checks, which need Trainer's name for the metric before there is a log to find it in."""
    settle_for_early_stopping(args)
    if tasks:
        settle_for_tasks(args, tasks)
    name = args.metric_for_best_model
    if name and name.startswith("eval/"):
        args.metric_for_best_model = name.replace("/", "_", 2)


def settle_for_early_stopping(args: ClmTrainingArguments) -> None:
    if args.metric_for_best_model is None and args.early_stopping_patience is not None:
        args.metric_for_best_model = "loss"
        args.greater_is_better = bool(args.greater_is_better)


def settle_for_tasks(args: ClmTrainingArguments, tasks: Tasks) -> None:
    """Give a task's score Trainer's name for it, and the task's own direction unless the user has set one."""
    score = _task_score_named(args.metric_for_best_model or "loss", tasks)
    if score is None:
        return
    args.metric_for_best_model = f"eval_{score}"
    if args.as_given("greater_is_better") is None:
        args.greater_is_better = _direction_of(score, tasks)


def settle_by_log(args: TrainingArguments, log: Mapping[str, object]) -> None:
    """Trainer's reading of the name comes first, since a user's compute_metrics may return a key such as eval/f1."""
    name = args.metric_for_best_model
    if name is None or not name.startswith("eval/") or best.metric_name(args) in log:
        return
    for key in log:
        if public_name(key, log) == name:
            args.metric_for_best_model = key


def _task_score_named(name: str, tasks: Tasks) -> str | None:
    """As TASK/METRIC. None if the name is not about a task."""
    for score in tasks.higher_is_better:
        with_underscore = score.replace("/", "_")
        if name in (score, f"eval/{score}", f"eval_{score}", with_underscore, f"eval_{with_underscore}"):
            return score
    for task in tasks.examples:
        if f"{name}/".startswith((f"{task}/", f"eval/{task}/", f"eval_{task}/")):
            choices = [f"eval/{score}" for score in tasks.higher_is_better if score.startswith(f"{task}/")]
            raise UserError(f"metric_for_best_model {name!r} is never computed. Choose from {', '.join(choices)}.")
    return None


def _direction_of(score: str, tasks: Tasks) -> bool:
    higher_is_better = tasks.higher_is_better[score]
    if higher_is_better is None:
        raise UserError(f"the task does not say whether a higher eval/{score} is better. Set greater_is_better.")
    return higher_is_better
