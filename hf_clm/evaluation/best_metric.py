"""Reading metric_for_best_model, which may be spelled as in metrics.jsonl and may name a task's score."""

from hf_clm.config.training import ClmTrainingArguments
from hf_clm.errors import UserError
from hf_clm.evaluation.tasks.tasks import Tasks


def settle(args: ClmTrainingArguments, tasks: Tasks | None) -> None:
    """Give the arguments Trainer's name for the metric, and a task's own direction unless the user has set one."""
    name = args.metric_for_best_model
    if name is None:
        if args.early_stopping_patience is not None:
            args.metric_for_best_model = "loss"
            args.greater_is_better = bool(args.greater_is_better)
        return
    score = _task_score_named(name, tasks) if tasks else None
    if tasks and score:
        args.metric_for_best_model = f"eval_{score}"
        if args.as_given("greater_is_better") is None:
            args.greater_is_better = _direction_of(score, tasks)
    elif name.startswith("eval/"):
        args.metric_for_best_model = name.replace("/", "_", 2)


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
