"""What a start finds in its mirror: nothing, a run to continue, or something that it must not touch."""

import dataclasses
import re
from pathlib import Path

from hf_clm.checkpoints import catalog, early_stop, identity
from hf_clm.checkpoints.catalog import Checkpoint
from hf_clm.checkpoints.mirror import claims, place, policy
from hf_clm.checkpoints.mirror import index as indexes
from hf_clm.checkpoints.mirror.background import cause_of
from hf_clm.checkpoints.mirror.index import Index
from hf_clm.checkpoints.mirror.sending import REPLACES
from hf_clm.checkpoints.mirror.storage import Storage
from hf_clm.checkpoints.resume import Start
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.config.folder import DEFAULT_ROOT
from hf_clm.errors import RunError, UserError
from hf_clm.job import earlier_runs, starting
from hf_clm.job.job import Job, named_folder, settings_identity
from hf_clm.job.request import MirroredRun, Request
from hf_clm.system import console, ranks, urls
from hf_clm.system.run_files import FINAL
from hf_clm.system.types import JsonObject
from hf_clm.system.urls import Refused, Unreachable

_DEFAULT_FOLDER = re.compile(r".+-[0-9a-f]{8}")
_START_OVER = "`--overwrite_output_dir --resume_from_checkpoint false`"


def storage_of(request: Request, folder: Path) -> Storage:
    assert request.args.mirror_to is not None
    if request.settings.origins.get("output_dir") == "sweep":
        return place.of_folder(request.args.mirror_to, folder.parent).below(folder.name)
    return place.of_folder(request.args.mirror_to, folder, request.settings.get("run_name"))


def with_mirrored_runs(request: Request) -> Request:
    """Refuse what can be refused before the model and the data are known. Every rank must call this."""
    if request.args.mirror_to is None:
        return request
    if not request.args.do_train:
        console.note("mirror_to has no effect: nothing is trained.")
        return request
    urls.begin_job(urls.Access(token=request.model_options.token))

    def look() -> list[MirroredRun]:
        try:
            return _mirrored_runs(request)
        except Refused as error:
            raise UserError(f"mirror_to: {error}") from None
        except Unreachable as error:
            if not _may_have_checkpoints_here(request):
                raise cannot_tell(error) from None
            return []

    return dataclasses.replace(request, mirrored_runs=ranks.run_and_share(look, here=ranks.is_main()))


def cannot_tell(error: Unreachable) -> RunError:
    return RunError(
        f"mirror_to: {cause_of(error)} The run has no checkpoint here, and the mirror may have one. Start again once "
        "it can be reached. To begin at step 0 without it, remove mirror_to."
    )


def starts_over(request: Request) -> bool:
    return request.args.resume_from_checkpoint is False and request.args.overwrite_output_dir


def _known_identity(request: Request) -> JsonObject:
    known = settings_identity(request)
    if request.args.branch_from and "weight_decay_scope" not in request.settings.given:  # It will be the trunk's.
        del known["weight_decay_scope"]
    return known


def _mirrored_runs(request: Request) -> list[MirroredRun]:
    known = _known_identity(request)
    folder = named_folder(request)
    if folder is None:
        return _in_default_folders(request, known)
    storage = storage_of(request, folder)
    index = indexes.read(storage) or Index()
    is_continued = continues(request, RunFolder(folder), index, known)
    if index.record.get("status") != "finished":  # Fetching a result takes no right to write.
        claims.refuse_foreseeable_obstacles(storage, index)
        storage.check_writing()
    return [_described(request, folder, index)] if is_continued else []


def _in_default_folders(request: Request, known: JsonObject) -> list[MirroredRun]:
    """Their names depend on the data, so any whose settings agree may be this command's."""
    root = place.root(str(request.args.mirror_to))
    runs = []
    for name in filter(_DEFAULT_FOLDER.fullmatch, root.names()):
        try:
            index = indexes.read(root.below(name)) or Index()
        except Refused:
            raise
        except UserError:  # If it turns out to be this command's run, it is refused then.
            continue
        if index.facts and not identity.differences(index.record["identity"], known):
            runs.append(_described(request, DEFAULT_ROOT / name, index))
    if not any(run.record.get("status") == "finished" for run in runs):
        root.check_writing()
    return [] if request.args.resume_from_checkpoint is False else runs


def _described(request: Request, folder: Path, index: Index) -> MirroredRun:
    tokenizer_json = None
    if request.args.branch_from and request.model_options.train_tokenizer_vocab_size:
        names = [name for name in index.files if Path(name).name == "tokenizer.json"]
        content = storage_of(request, folder).read_bytes(index.key_of(names[0])) if names else None
        tokenizer_json = content.decode("utf-8", errors="replace") if content else None
    return MirroredRun(folder, index.record, tokenizer_json)


def _may_have_checkpoints_here(request: Request) -> bool:
    if starts_over(request):
        return True  # It needs none.
    if folder := named_folder(request):
        return bool(catalog.models(folder)) or RunFolder(folder).read().get("status") == "finished"
    return bool(earlier_runs.in_default_folders(DEFAULT_ROOT, _known_identity(request)))


def continues(request: Request, folder: RunFolder, index: Index, own_identity: JsonObject) -> bool:
    """Whether the mirror holds this command's run. It raises for a run that may be neither continued nor replaced."""
    record = folder.read()
    if not index.facts or index.run_id in record.get(REPLACES, []):
        return False
    is_the_folders_run = bool(record) and index.run_id == record.get("tracker_id")
    changed = identity.differences(index.record["identity"], own_identity)
    resume = request.args.resume_from_checkpoint
    if not index.holds_work and (changed or resume is False):
        return False
    storage = storage_of(request, folder.path)
    advice = "Choose another output_dir, run_name or mirror_to"

    if starts_over(request) and (is_the_folders_run or not changed):
        return False
    if resume is False and not changed:
        raise UserError(
            f"the mirror {storage} already holds this run, and resume_from_checkpoint is false. {advice}, or pass "
            f"{_START_OVER} to remove it and start over."
        )
    if catalog.models(folder.path):
        if is_the_folders_run or not index.holds_work:  # The folder's own rules judge the settings.
            return is_the_folders_run
        raise UserError(
            f"the mirror {storage} holds a different run than {folder.path}. {advice}, or empty one of them."
        )

    if resume is not False:
        changed.pop(identity.STEPS, None)
        trained_with = [each.manifest.get(identity.LEARNING_RATE) for each in index.current_checkpoints()[:1]]
        if resume is not None or own_identity[identity.LEARNING_RATE] in trained_with:
            changed.pop(identity.LEARNING_RATE, None)
    if changed:
        if list(changed) == [identity.LEARNING_RATE] and resume is None:
            advice = f"To go on at the new rate, pass `--resume_from_checkpoint true`. Otherwise c{advice[1:]}"
        raise UserError(
            f"the mirror {storage} holds a different run: {'; '.join(changed.values())}. {advice}, or remove that run."
        )
    return True


def is_behind(folder: RunFolder, index: Index) -> bool:
    return not catalog.models(folder.path) or policy.is_ahead(index, folder)


def is_finished_here(job: Job, folder: RunFolder) -> bool:
    """Whether the start will have nothing to train, and so needs no checkpoint."""
    return (
        _is_finished(job, folder.read())
        and catalog.final_model_problem(folder.path) is None
        and not early_stop.is_lifted(job.args, folder.path)
    )


def _is_finished(job: Job, record: JsonObject) -> bool:
    named = job.args.resume_from_checkpoint
    goes_back = isinstance(named, str) and Path(record.get("resumed_from", "")).name != Path(named).name
    is_same = not identity.differences(record.get("identity", {}), job.identity)
    return record.get("status") == "finished" and is_same and not goes_back


def require_checkpoint_here(job: Job, folder: RunFolder, error: Unreachable) -> None:
    """For a start whose mirror cannot be reached."""
    has_checkpoint = any(each.resumable for each in catalog.current(folder.path, folder.read()))
    if not (has_checkpoint or starts_over(job.request) or is_finished_here(job, folder)):
        raise cannot_tell(error) from None


def expected_start(job: Job, folder: RunFolder) -> Start:
    """Where the run would begin, once it had fetched what its mirror has. Nothing is fetched."""
    if job.args.mirror_to is None:
        return starting.find_start(job, folder)
    storage = storage_of(job.request, folder.path)
    try:
        index = indexes.read(storage) or Index()
    except Unreachable as error:
        require_checkpoint_here(job, folder, error)
        start = starting.find_start(job, folder)
        start.warnings.append(f"the mirror cannot be reached: {cause_of(error)}")
        return start
    if not continues(job.request, folder, index, job.identity):
        return starting.find_start(job, folder)

    lacks_checkpoint = not is_finished_here(job, folder) and not catalog.current(folder.path, folder.read())
    if not (is_behind(folder, index) or lacks_checkpoint):
        return starting.find_start(job, folder)
    if _is_finished(job, index.record) and FINAL in index.facts:
        return Start(finished=True, notes=[f"the final model will be fetched from {storage}."])
    named = job.args.resume_from_checkpoint
    checkpoints = index.current_checkpoints()
    if isinstance(named, str) and Path(index.record.get("resumed_from", "")).name != Path(named).name:
        checkpoints = [each for each in checkpoints if each.path.name == Path(named).name]
    if not checkpoints:
        return starting.find_start(job, folder)
    name = checkpoints[0].path.name
    return Start(
        Checkpoint(folder.path / name, checkpoints[0].manifest), notes=[f"{storage.at(name)} will be fetched."]
    )
