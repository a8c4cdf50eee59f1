"""Finding the stored run that a command continues, and loading everything as that run began with it.

A branch on the hub may have moved since, and a later release may read a file or an override in a corrected way. None
of that may turn a stopped run into another one.
"""

import contextlib
import dataclasses
import itertools
from pathlib import Path

from transformers import PreTrainedConfig

from hf_clm.checkpoints import identity
from hf_clm.config.folder import DEFAULT_ROOT
from hf_clm.data.reading.sources import Sources
from hf_clm.errors import UserError
from hf_clm.job import earlier_runs
from hf_clm.job.earlier_runs import EarlierRun
from hf_clm.job.job import Job, named_folder, settings_identity
from hf_clm.job.materials import Materials, MaterialsLoader
from hf_clm.job.request import Request
from hf_clm.model import commits, fingerprint, loading
from hf_clm.model.tokenizer import CHATML
from hf_clm.system import console, ranks


def continued_job(loader: MaterialsLoader, newest_commits: dict[str, str]) -> tuple[Materials, Job] | None:
    """None if the command continues no run. Every rank must call this."""
    for run in ranks.run_and_share(lambda: _candidates(loader.request), here=ranks.is_main()):
        recorded = run.identity.get(identity.COMMITS, {})
        names = [str(repository) for repository in loader.repositories]
        wanted = newest_commits | {name: recorded[name] for name in names if name in recorded}
        try:
            materials = dataclasses.replace(loader.load(wanted), keeps_former_order=run.has_former_order)
            job = _with_former_config(materials, run) or _job_for(materials, run)
        except UserError as error:
            if run.default_folder is not None:  # It may be another command's run.
                continue
            if wanted != newest_commits:
                raise UserError(f"{error} {commits.describe_moves(wanted, newest_commits)}") from error
            raise
        if job is not None:
            commits.announce(wanted, newest_commits, recorded)
            _note_former_order(job)
            return materials, job
    return None


def _note_former_order(job: Job) -> None:
    order = job.workload.order
    if order and order.may_be_computed and not order.is_computed and order.seed is not None:
        console.note(
            "the run keeps the order of samples that it or its trunk began with, which is drawn whole for each epoch. "
            "A new run would compute its order, and start sooner."
        )


def _candidates(request: Request) -> list[EarlierRun]:
    runs = _stored_runs(request)
    if request.branch and request.branch.record["identity"]:
        runs.append(EarlierRun(request.branch.record["identity"], is_trunk=True))
    return runs


def _stored_runs(request: Request) -> list[EarlierRun]:
    resume = request.args.resume_from_checkpoint
    if resume is False or not request.args.do_train:
        return []
    if isinstance(resume, str):
        run = earlier_runs.in_checkpoint(Path(resume).expanduser())
        if run is not None:
            return [run]
    mirrored = request.mirrored_runs
    if folder := named_folder(request):
        run = earlier_runs.in_folder(folder)
        return [run] if run else [EarlierRun(each.record["identity"]) for each in mirrored]
    runs = earlier_runs.in_default_folders(DEFAULT_ROOT, settings_identity(request))
    here = {run.default_folder for run in runs}
    elsewhere = [each for each in mirrored if each.folder not in here]
    return runs + [EarlierRun(each.record["identity"], default_folder=each.folder) for each in elsewhere]


def _job_for(materials: Materials, run: EarlierRun) -> Job | None:
    """None if the run turns out to be another command's. In a named folder, refusing that is left to the resume."""
    split_choice_errors = materials.split_choice_errors()
    job = _job_on_the_runs_tokens(materials, run)
    if _continues(job, run):
        for advice in split_choice_errors:
            console.note(f"the run goes on reading all that it began with. {advice}")
        return job
    is_in_named_folder = run.default_folder is None
    return job if is_in_named_folder and not split_choice_errors else None


def _job_on_the_runs_tokens(materials: Materials, run: EarlierRun) -> Job:
    """If no way of reading the sources gives those, the job with today's."""
    if _has_only_former_tokens(materials):
        return _on_former_tokens(materials, run) or materials.make_job()
    try:
        job = materials.make_job()
    except UserError:  # It may be about rows that an earlier release took.
        if former_job := _on_former_tokens(materials, run):
            return former_job
        raise
    return job if _continues(job, run) else _on_former_tokens(materials, run) or job


def _has_only_former_tokens(materials: Materials) -> bool:
    sources = materials.sources
    former = _as_last_released(sources)
    if former.train == sources.train or materials.request.settings.get("streaming"):
        return False
    if _is_prepared(materials, sources):
        return False
    with _former_chatml(materials):
        return _is_prepared(materials, former)


def _continues(job: Job, run: EarlierRun) -> bool:
    has_same_data = all(
        job.data.identity.get(key) == run.identity.get(key) for key in (identity.DATA, identity.CHAT_RULES)
    )
    return has_same_data and (run.default_folder is None or job.folder == run.default_folder)


def _on_former_tokens(materials: Materials, run: EarlierRun) -> Job | None:
    """Some sources gave other tokens in an earlier release, and the run may have begun on those."""
    sources = materials.sources
    as_last_released = _as_last_released(sources)
    as_first_released = dataclasses.replace(
        as_last_released, train=[source.as_first_released() for source in sources.train]
    )
    for later, former in itertools.pairwise([sources, as_last_released, as_first_released]):
        if former == later:
            continue
        with _former_chatml(materials) as undoing:
            job = _job_on(former, materials, run)
            if job is None or not _continues(job, run):
                continue
            undoing.pop_all()  # The exports must carry the template that the model was trained with.
        pairs = zip(sources.train + sources.evaluation, former.train + former.evaluation, strict=True)
        labels = dict.fromkeys(source.label for source, former_source in pairs if source != former_source)
        console.note(
            "the run continues on the tokens that it began with. One under another run_name may get others from "
            f"{', '.join(labels)}."
        )
        return job
    return None


def _as_last_released(sources: Sources) -> Sources:
    return dataclasses.replace(
        sources,
        train=[source.as_last_released() for source in sources.train],
        evaluation=[source.as_last_released() for source in sources.evaluation],
    )


def _former_chatml(materials: Materials) -> contextlib.ExitStack:
    """Earlier releases gave chatml no start token. Leaving the context brings today's template back."""
    undoing = contextlib.ExitStack()
    tokenizer = materials.model.tokenizer
    if tokenizer is not None and materials.model.options.chat_template == "chatml":
        undoing.callback(setattr, tokenizer, "chat_template", tokenizer.chat_template)
        tokenizer.chat_template = CHATML
    return undoing


def _job_on(former: Sources, materials: Materials, run: EarlierRun) -> Job | None:
    # Tokenizing it all again is worth it only for a run that the user has pointed at.
    is_cheap = materials.request.settings.get("streaming") or _is_prepared(materials, former)
    if (run.default_folder is not None or run.is_trunk) and not is_cheap:
        return None
    try:
        return materials.make_job(former)
    except UserError:  # No run can have begun on rows that were refused.
        return None


def _is_prepared(materials: Materials, sources: Sources) -> bool:
    """Whether every node's token store has the training data."""

    def is_prepared_here() -> bool:
        try:
            return all(materials.preparation.is_prepared(source) for source in sources.train)
        except UserError:  # What is refused cannot have been stored.
            return False

    return all(ranks.gather(ranks.local_main_first(is_prepared_here)))


def _with_former_config(materials: Materials, run: EarlierRun) -> Job | None:
    """Some config_overrides gave another config in the first release, and the run may have begun with that."""
    model = materials.model
    changes = _config_changes(run, model.config)
    if not model.options.config_overrides or not changes:
        return None
    try:
        former = loading.load_config(model.options, as_first_released=True)
    except Exception:  # No run can have begun with overrides that failed.
        return None
    loading.fit_to_tokenizer(former, model.fitted_to, model.options)
    if _config_changes(run, former):
        return None
    former_model = dataclasses.replace(model, config=former)
    job = _job_for(dataclasses.replace(materials, model=former_model), run)
    if job is not None:
        console.note(
            "the run continues with the config that it began with. One under another run_name would get another from "
            f"config_overrides: {'; '.join(changes.values())}."
        )
    return job


def _config_changes(run: EarlierRun, config: PreTrainedConfig) -> dict[str, str]:
    now = identity.as_json(fingerprint.config_settings(config))
    return identity.differences(run.identity.get(identity.MODEL_CONFIG, {}), now)
