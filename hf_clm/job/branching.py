"""Finding where a branch leaves its trunk: in the trunk's checkpoint, or once that is gone in the branch's records."""

import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

from hf_clm.checkpoints import catalog, trunk
from hf_clm.checkpoints.branch import Branch
from hf_clm.checkpoints.held_files import HeldFiles
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import BranchRecord, stored_run_state
from hf_clm.config import launch
from hf_clm.config.folder import DEFAULT_ROOT
from hf_clm.errors import UserError
from hf_clm.job import earlier_runs
from hf_clm.job.job import named_folder, settings_identity
from hf_clm.job.request import Request
from hf_clm.system import console, ranks

_SCOPE = "weight_decay_scope"


class _Stored(NamedTuple):
    record: BranchRecord
    folder: Path  # the branch's run folder, or one of its checkpoints
    tokenizer_json: str | None = None  # from the mirror, where the folder is still empty


def with_branch(request: Request) -> Request:
    """The same request, unless the run is a branch. Every rank must call this."""
    if request.args.branch_from is None or not request.args.do_train:
        return request
    if not request.args.branch_from:  # A shell variable may be unset, and the run would begin at step 0.
        raise UserError("branch_from is empty. Give a checkpoint-N folder, or remove it.")
    branch = _find(request, Path(request.args.branch_from).expanduser())
    settings = request.settings
    # Its default depends on whether weight_decay is given, and the optimizer's groups must stay the trunk's.
    trunks_scope = branch.record["identity"].get(_SCOPE)
    if trunks_scope and _SCOPE not in settings.given:
        settings = dataclasses.replace(settings, implied={**settings.implied, _SCOPE: trunks_scope})
        request.args.weight_decay_scope = trunks_scope
    return dataclasses.replace(request, settings=settings, branch=branch)


def _find(request: Request, named: Path) -> Branch:
    files: HeldFiles | None = None  # They cannot be sent to another rank.

    def find_here() -> Branch:
        nonlocal files
        stored = _stored_branch(request, named)
        if stored is None:
            record, files = _held(named)
            models = [named]
        else:
            record, files = _held_if_unchanged(named, stored.record)
            models = [stored.folder, *catalog.models(stored.folder)]
        tokenizer_json = stored.tokenizer_json if stored else None
        if request.model_options.train_tokenizer_vocab_size and tokenizer_json is None:
            tokenizer_json = _trained_tokenizer(models)
        # A stored branch may not need its trunk again, and a command that only reads the data leaves out the backend.
        is_checked_early = stored is None and not launch.is_planning()
        return Branch(
            record, is_stored=stored is not None, is_checked_early=is_checked_early, tokenizer_json=tokenizer_json
        )

    branch = ranks.run_and_share(find_here, here=request.args.should_save)
    return dataclasses.replace(branch, files=files)


def _held(named: Path) -> tuple[BranchRecord, HeldFiles]:
    """The files are held from the first look on, since tokenizing and loading may outlast the trunk's checkpoint."""
    try:
        record = trunk.describe(named)
        files = HeldFiles(named)
    except FileNotFoundError:
        raise trunk.no_checkpoint(named) from None
    except UserError:
        if not named.exists():  # It only looked damaged, because it was pruned while it was read.
            raise trunk.no_checkpoint(named) from None
        raise
    except OSError as error:
        raise UserError(f"branch_from: cannot read {error.filename or named}: {error.strerror}.") from error
    if not named.is_dir():  # Pruning renames a checkpoint before it removes any file, so otherwise all are held.
        raise trunk.no_checkpoint(named)
    return record, files


def _held_if_unchanged(named: Path, began_with: BranchRecord) -> tuple[BranchRecord, HeldFiles | None]:
    """A stored branch needs the files only if it has to begin again. Its record follows a trunk that has moved."""
    try:
        record, files = _held(named)
    except UserError:
        return began_with, None
    if record["digest"] == began_with["digest"]:
        moved = began_with.copy()
        moved.update({"checkpoint": record["checkpoint"], "named": record["named"], "trunk": record["trunk"]})
        return moved, files
    console.warn(
        f"{named} has other weights than when this branch began from it. The branch goes on as it began; to branch "
        "from the new ones, choose another run_name."
    )
    return began_with, None


def _stored_branch(request: Request, named: Path) -> _Stored | None:
    """The branch from `named` that this command continues, if there is one."""
    resume = request.args.resume_from_checkpoint
    if resume is False:
        return None
    folder = named_folder(request)
    if isinstance(resume, str) and Path(resume).expanduser().is_dir():
        return _in_named_checkpoint(Path(resume).expanduser(), named)
    if folder is not None:
        folders = [folder] if catalog.models(folder) else []
    else:
        known = settings_identity(request)
        if _SCOPE not in request.settings.given:  # It will be the trunk's.
            del known[_SCOPE]
        runs = earlier_runs.in_default_folders(DEFAULT_ROOT, known)
        folders = [run.default_folder for run in runs if run.default_folder is not None]
    for candidate in folders:
        record = RunFolder(candidate).read().get("branch")
        if record and _began_at(record, named, goes_by_name=folder is not None):
            return _Stored(record, candidate)
    for mirrored in request.mirrored_runs:
        record = mirrored.record.get("branch")
        if record and _began_at(record, named, goes_by_name=folder is not None):
            return _Stored(record, mirrored.folder, mirrored.tokenizer_json)
    return None


def _in_named_checkpoint(checkpoint: Path, named: Path) -> _Stored:
    record = stored_run_state(checkpoint).get("branch")
    if record is None or not _began_at(record, named, goes_by_name=True):
        raise UserError(
            f"resume_from_checkpoint: {checkpoint} is not of a branch from {named}. To start that branch, remove "
            "resume_from_checkpoint. To go on from that checkpoint, remove branch_from."
        )
    return _Stored(record, checkpoint)


def _began_at(record: BranchRecord, named: Path, *, goes_by_name: bool) -> bool:
    """With `goes_by_name` the same path is enough, whatever lies there now. A default folder goes by the content."""
    if goes_by_name and os.path.abspath(named) in (record["named"], record["checkpoint"]):
        return True
    try:
        return trunk.describe(named)["digest"] == record["digest"]
    except (UserError, OSError):
        # It is gone, and the trunk's folder may have been moved with the branch's.
        return Path(os.path.abspath(named)).parts[-2:] == Path(record["named"]).parts[-2:]


def _trained_tokenizer(models: list[Path]) -> str:
    """One that was trained on a branch's own data would give the trunk's ids other meanings."""
    for model in models:
        if (model / "tokenizer.json").is_file():
            return (model / "tokenizer.json").read_text(encoding="utf-8")
    raise UserError(
        f"branch_from: a branch keeps its trunk's tokenizer, and {models[0]} has none. "
        "Give tokenizer_name in place of train_tokenizer_vocab_size."
    )
