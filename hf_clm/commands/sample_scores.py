"""Scoring the samples that `hf-clm inspect` shows, token by token, with a saved model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hf_clm.checkpoints import catalog, manifests
from hf_clm.checkpoints.catalog import Checkpoint
from hf_clm.commands.stored_run import StoredRun, loadable_folder, settings_to_load
from hf_clm.config import launch
from hf_clm.config.settings import from_python
from hf_clm.data.collator import labels_in_loss
from hf_clm.data.reading.rows import IDS, Reading
from hf_clm.data.reading.sources import Source, Sources
from hf_clm.data.sampling.packing import Sample
from hf_clm.data.sampling.workload import Workload
from hf_clm.errors import UserError
from hf_clm.evaluation.evaluator import Evaluator
from hf_clm.job.blueprint import Blueprint
from hf_clm.job.job import Job
from hf_clm.job.materials import MaterialsLoader
from hf_clm.job.request import Objects, read_request
from hf_clm.model.anatomy import context_length
from hf_clm.speed.tuning import tune
from hf_clm.system import console
from hf_clm.system.console import plural

_KEYS_FOR_SCORING = (
    "trust_remote_code",
    "token",
    "cache_dir",
    "dtype",
    "attn_implementation",
    "use_cpu",
    "bf16",
    "fp16",
    "fast",
    "per_device_eval_batch_size",
    "disable_tqdm",
)


def nearest_model(run: StoredRun | None, job: Job, step: int | None) -> str:
    """The run's latest model that has not seen this step, or else its earliest, or else the one that it began with."""
    saved = _saved_models(run) if run else []
    before = [model for model in saved if step is None or model.step < step]
    for model in [*reversed(before), *saved[len(before) :]]:
        is_checkpoint = "sequence" in model.manifest  # An export's files are the user's to edit.
        if is_checkpoint and (damage := manifests.damage(model.path)):
            console.warn(f"cannot use {model.path}: {damage}.")
            continue
        if model not in before:
            console.note(f"no model from before step {step:,} is kept, so a later one scores, which may have seen it.")
        return str(loadable_folder(model.path))

    first = job.settings.get("adapter_name_or_path") or job.settings.get("model_name_or_path")
    if job.branch:
        first = str(job.branch.checkpoint)
    if not first:
        raise UserError("the run starts from scratch and has saved no model yet. Wait for one, or give --model.")
    if run:
        console.note("the run has saved no model yet, so the one that it began with scores.")
    return first


def _saved_models(run: StoredRun) -> list[Checkpoint]:
    """Its checkpoints and exports, by their steps. Of two with one step, the checkpoint comes last."""
    exports = [Checkpoint.at(path) for path in [run.folder, *run.folder.glob("epoch-*")]]
    models = [model for model in exports + catalog.current(run.folder, run.record) if "step" in model.manifest]
    return sorted(models, key=lambda model: model.step)


def token_losses(model: str, samples: Sequence[Sample], job: Job) -> list[np.ndarray]:
    """For each sample, each token's negative log-likelihood, which is 0 where the token is no target."""
    folder = Path(model).expanduser()
    settings = {key: job.settings.given[key] for key in _KEYS_FOR_SCORING if key in job.settings.given}
    settings |= settings_to_load(model, StoredRun.around(folder))
    if model == job.model.options.model_name_or_path:
        settings["model_revision"] = job.model.options.model_revision
    ids_at_hand = Sources(evaluation=[Source(name="", label="", inputs=[], reading=Reading(kind=IDS))])
    try:
        with launch.planning_for(1):
            request = read_request(from_python(settings, {}, ["validation_file"]), Objects(eval_dataset=ids_at_hand))
        loader = MaterialsLoader(request)
        blueprint = loader.load(loader.newest_commits()).model
    except UserError as error:  # That key is the run's base model here.
        raise UserError(str(error).replace("model_name_or_path: ", "--model: ")) from error
    lengths = [len(sample["input_ids"]) for sample in samples]
    _check_fits(model, blueprint, samples, job)

    isolated = any("position_ids" in sample for sample in samples)
    workload = Workload(length=max(lengths), typical_length=float(np.mean(lengths)), isolated=isolated)
    loaded = blueprint.load(request.backend, request.args.seed)
    tuning = tune(loaded.model, request.args, workload, recipe=request.recipe)
    evaluator = Evaluator(tuning.objective, request.args, request.recipe, backend=request.backend, tokenizer=None)
    losses: list[np.ndarray] = []
    evaluator(list(samples), on_sample=lambda _set, _index, of_tokens: losses.append(of_tokens))
    return losses


def _check_fits(name: str, model: Blueprint, samples: Sequence[Sample], job: Job) -> None:
    ids = np.unique(np.concatenate([sample["input_ids"] for sample in samples])).tolist()
    ours, theirs = job.model.tokenizer, model.tokenizer
    largest_label = max(int(labels_in_loss(sample).max()) for sample in samples)
    is_known = max(ids[-1], largest_label) < model.vocabulary_size
    if is_known and ours is not None and theirs is not None:
        is_known = ours.convert_ids_to_tokens(ids) == theirs.convert_ids_to_tokens(ids)
    if not is_known:
        raise UserError(f"{name} has another vocabulary than these samples. Score with a model that the run saved.")
    context = context_length(model.config)
    longest = max(len(sample["input_ids"]) for sample in samples)
    if context and longest > context:
        raise UserError(f"{name} has a context of {context}, and a sample has {plural(longest, 'token')}. Use another.")
