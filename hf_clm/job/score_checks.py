"""Refusing, before the weights load, a job that asks for scores which it will not have."""

from hf_clm.callbacks.user_callbacks import check_patience
from hf_clm.checkpoints import best
from hf_clm.errors import UserError
from hf_clm.evaluation import metrics
from hf_clm.job.job import Job
from hf_clm.system import ranks
from hf_clm.trainer import ClmTrainer

_METRICS_OF_A_SET = ("loss", "perplexity", "accuracy")


def check(job: Job) -> None:
    """Every rank must call this."""
    args, objects, tasks = job.args, job.objects, job.request.tasks
    for key, value in (("eval_metrics", args.eval_metrics), ("compute_metrics", objects.compute_metrics)):
        if value and not job.data.evaluation:
            raise UserError(f"{key} is given, but nothing is evaluated. Give a validation_file, or remove it.")
    ranks.local_main_first(lambda: metrics.load_modules(args.eval_metrics or []))
    for name in job.data.evaluation:
        if tasks and name in tasks.examples:
            raise UserError(f"a task and an evaluation set are both named {name}. Rename one of them.")
    check_patience(args, job.recipe, job.workload, evaluates=bool(job.data.evaluation or tasks))

    names_are_known = not args.eval_metrics and not objects.compute_metrics and objects.trainer_class is ClmTrainer
    if names_are_known and (args.metric_for_best_model or args.early_stopping_patience):
        _check_best_metric(job)


def _check_best_metric(job: Job) -> None:
    args, tasks = job.args, job.request.tasks
    names = list(_METRICS_OF_A_SET)
    if job.model.tokenizer is not None:
        names.append("bits_per_byte")
    names += [f"{set_name}_{name}" for set_name in job.data.evaluation if set_name for name in names]
    if tasks and not job.data.evaluation:
        names = []
    if tasks:
        names += tasks.higher_is_better
    if best.metric_name(args).removeprefix("eval_") in names:
        return
    choices = ", ".join(names)
    if job.settings.get("metric_for_best_model") is None:
        raise UserError(
            f"the run goes by eval/loss, and has no evaluation data. Give a validation_file, or set "
            f"metric_for_best_model to one of {choices}."
        )
    given = job.settings.get("metric_for_best_model")
    raise UserError(f"metric_for_best_model {given!r} is never computed. Choose from {choices}.")
