"""The work of `hf-clm eval`. `flags` are the settings on its command line."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from hf_clm.callbacks.eval_logging import describe
from hf_clm.commands.stored_run import StoredRun, models_in
from hf_clm.config.settings import from_command_line
from hf_clm.data.sampling.packing import SPLIT
from hf_clm.data.sampling.samples import Samples, Windows
from hf_clm.data.sampling.workload import Rows
from hf_clm.errors import UserError
from hf_clm.evaluation.evaluator import Evaluator
from hf_clm.job.preparing import prepare_job
from hf_clm.speed.tuning import tune
from hf_clm.system import console, metric_names
from hf_clm.system.types import JsonObject


def score_and_show(model: str, flags: Sequence[str], *, stride: int | None) -> JsonObject:
    """Returns what --json prints: the model's scores, or those of a run's latest model with all others beside them."""
    folder = Path(model).expanduser()
    run = StoredRun.around(folder)
    models = models_in(folder)
    if not models:
        scores = _score(model, flags, run=run, stride=stride)
        console.say("\n".join(describe(scores)))
        return scores

    scores_by_model = {name: _score(str(path), flags, run=run, stride=stride) for name, path in models.items()}
    best = _lowest_loss(scores_by_model)
    rows = [(name, "\n".join(describe(scores))) for name, scores in scores_by_model.items()]
    if best and len(models) > 1:
        rows.append(("best", best))
    console.table(f"Scores of {folder}", rows)
    latest = list(models)[-1]
    return {**scores_by_model[latest], "models": scores_by_model, "best": best}


def _lowest_loss(scores_by_model: Mapping[str, JsonObject]) -> str | None:
    """The name of the best model, unless none has a finite loss."""
    losses = {name: scores["eval/loss"] for name, scores in scores_by_model.items() if scores["eval/loss"] is not None}
    return min(losses, key=lambda name: losses[name], default=None)


def _score(model: str, flags: Sequence[str], *, run: StoredRun | None, stride: int | None) -> JsonObject:
    defaults = run.settings_for(Path(model).expanduser(), flags) if run else {}
    defaults |= {"do_eval": True, "do_train": False}
    if "adapter_name_or_path" not in defaults:  # As for an adapter on a quantized base, which it cannot be merged into.
        defaults["model_name_or_path"] = model
    if stride:
        defaults["too_long"] = SPLIT
    settings = from_command_line(flags, defaults=defaults)
    if stride and settings.data.too_long != SPLIT:
        raise UserError(f"--stride scores every row to its end, so it takes no too_long: {settings.data.too_long}.")
    job = prepare_job(settings)
    if run:
        run.check_held_out(job.data.ledger, flags)

    datasets: dict[str, Rows] = dict(job.data.evaluation)
    if stride:
        for name, samples in job.data.evaluation.items():
            datasets[name] = _windows(samples, stride, limit=job.settings.get("max_eval_samples"))

    tuning = tune(job.load_model().model, job.args, job.workload, recipe=job.recipe)
    evaluator = Evaluator(tuning.objective, job.args, job.recipe, backend=job.backend, tokenizer=job.model.tokenizer)
    scores = metric_names.public_names(evaluator(datasets), step=0)
    del scores[metric_names.STEP]
    return scores


def _windows(samples: Samples, stride: int, *, limit: int | None) -> Windows:
    if stride > samples.block_size:
        raise UserError(f"--stride {stride} would skip tokens, since block_size is {samples.block_size}. Lower it.")
    return Windows(
        samples.corpus,
        block_size=samples.block_size,
        stride=stride,
        across_documents=samples.packed and not samples.isolate,
        limit=limit,
    )
