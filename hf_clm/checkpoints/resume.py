"""Where a start of a run begins: at step 0, at a checkpoint, or nowhere because it is finished. Nothing is written."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from hf_clm.backends.backend import Backend
from hf_clm.checkpoints import catalog, stock
from hf_clm.checkpoints.catalog import Checkpoint
from hf_clm.checkpoints.identity import BATCH, RATE, STEPS, differences
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.errors import UserError
from hf_clm.system import console, disk
from hf_clm.system.run_files import MANIFEST


@dataclass
class Start:
    checkpoint: Checkpoint | None = None
    finished: bool = False
    over: bool = False  # remove the old run first
    fresh: bool = False  # the folder's record is of another run
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    remember: dict[str, Any] = field(default_factory=dict)  # changes to run.json, once the run begins

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def choose(
    folder: RunFolder,
    identity: dict[str, Any],
    resume: bool | str | None,
    overwrite: bool,
    backend: Backend,
    processes: int,
) -> Start:
    record, models, start = folder.read(), catalog.models(folder.path), Start()
    changed = differences(record.get("identity", {}), identity)
    if resume is False and models and not overwrite:
        _refuse_foreign_models(folder)
        raise UserError(
            f"{folder.path} already holds {models[0].name}, and resume_from_checkpoint is false. "
            f"Choose another output_dir or run_name{_or_start_over(folder)}."
        )
    if resume is False or not (models or isinstance(resume, str)):
        start.over, start.fresh = bool(models), resume is False or bool(changed)
        if not start.fresh:
            _say_why_again(folder, record, start, asked_to_resume=resume is True)
        return start

    # A command that names a checkpoint, given again, goes on from where it got to.
    named = Path(resume).expanduser().absolute() if isinstance(resume, str) else None
    again = named is not None and changed.keys() <= {STEPS} and _began_at(record, named)
    if (named is None or again) and _is_finished(folder, record, identity, start):
        start.finished = True
        return start
    if named is None:
        start.checkpoint = _own_checkpoint(folder, record, changed, start)
    elif again:
        since = [c for c in catalog.current(folder.path, record) if c.sequence > record.get("resumed_after", 0)]
        start.checkpoint = catalog.newest_whole(since, start.warnings) or _named(named, backend, identity, start)
    else:
        start.checkpoint = _named(named, backend, identity, start)
        _refuse_to_replace_a_run(folder, record, start.checkpoint, changed)
        start.fresh = not models  # any logs there are of another run
        start.remember |= _going_back_to(start.checkpoint, folder, record)

    if start.checkpoint is not None and start.checkpoint.manifest:
        before = _trained_with(start.checkpoint, folder, record if named is None else {}, changed)
        where = folder.path if named is None else start.checkpoint.path
        start.notes += _check_settings(folder, where, before, identity, explicit=resume is not None)
        _check_backend(start.checkpoint, backend, processes)
    if not changed and (named is None or again):
        _say_why_again(folder, record, start, asked_to_resume=resume is True)
    if record.get("status") == "finished" and catalog.final_model_problem(folder.path) is None:
        start.remember["finished_before"] = {"identity": record["identity"], "manifest": _final_digest(folder)}
    return start


def newest_checkpoint(folder: RunFolder) -> Path:
    """For a trainer on its own, which is asked to resume and has no settings to compare."""
    warnings: list[str] = []
    if whole := catalog.newest_whole(catalog.current(folder.path, folder.read()), warnings):
        for warning in warnings:
            console.warn(warning)
        return whole.path
    last = get_last_checkpoint(folder.path) if folder.path.is_dir() else None
    if last is not None and stock.is_stock(Path(last)):
        return Path(last)
    raise UserError(" ".join([f"{folder.path} holds no whole checkpoint to resume from.", *warnings]))


def _is_finished(folder: RunFolder, record: dict[str, Any], identity: dict[str, Any], start: Start) -> bool:
    if catalog.final_model_problem(folder.path) is not None:
        return False
    if not differences(record.get("identity", {}), identity):
        return record.get("status") == "finished"
    # The run was finished and then extended. Until the extension ends, the final model is the shorter run's.
    before = record.get("finished_before")
    if before and before["manifest"] == _final_digest(folder) and not differences(before["identity"], identity):
        start.notes.append(
            f"a later start went on towards {record['identity'][STEPS]:,} steps. Its checkpoints stay, and its "
            "settings continue it."
        )
        return True
    return False


def _final_digest(folder: RunFolder) -> str:
    return disk.file_digest(folder.path / MANIFEST)


def _say_why_again(folder: RunFolder, record: dict[str, Any], start: Start, asked_to_resume: bool) -> None:
    if record.get("status") == "finished":
        remedy = "There is no checkpoint, so it is trained again from step 0"
        if start.checkpoint:
            remedy = f"It is made again from {start.checkpoint.path.name}"
        problem = catalog.final_model_problem(folder.path)
        start.warnings.append(f"the run was finished, but its final model is not whole: {problem}. {remedy}.")
    elif start.checkpoint is None and (record or asked_to_resume):
        start.notes.append("there is no checkpoint yet, so the run starts at step 0.")


def _own_checkpoint(
    folder: RunFolder, record: dict[str, Any], changed: dict[str, str], start: Start
) -> Checkpoint | None:
    own = catalog.current(folder.path, record)
    if not any(checkpoint.manifest for checkpoint in own):
        if "identity" not in record:
            _refuse_foreign_models(folder)
        if changed or "identity" not in record:
            raise _different_run(folder, "; ".join(changed.values()) or "its run.json is missing")
    checkpoint = catalog.newest_whole(own, start.warnings)
    if own and checkpoint is None:
        raise UserError(
            f"{folder.path} has checkpoints, but none is whole:\n  "
            + "\n  ".join(start.warnings)
            + f"\nRestore one from a copy, or choose another run_name{_or_start_over(folder)}."
        )
    return checkpoint


def _named(path: Path, backend: Backend, identity: dict[str, Any], start: Start) -> Checkpoint:
    if not (path / "trainer_state.json").exists() and not (path / "optimizer.pt").exists():
        raise UserError(
            f"resume_from_checkpoint: {path} is not a checkpoint. "
            "Give a checkpoint-N folder; for a model alone, use model_name_or_path."
        )
    checkpoint = Checkpoint.at(path)
    if stock.is_stock(path):
        stock.check(path, backend, identity)
        start.warnings.append(
            f"{path} is a stock Trainer's: its settings cannot be checked, so the run goes on with its own schedule "
            "and order of samples. `--recipe trainer` gives Trainer's defaults."
        )
    elif problem := checkpoint.problem():
        raise UserError(
            f"resume_from_checkpoint: {path} is damaged: {problem}. "
            "Name another, or leave the key out to take the newest whole one."
        )
    return checkpoint


def _began_at(record: dict[str, Any], named: Path) -> bool:
    """Whether this is the checkpoint that the folder's run began from, though either may have been moved since."""
    if "resumed_from" not in record:
        return False
    then, digest = Path(record["resumed_from"]), Checkpoint.at(named).digest()
    if then == named:
        return True
    if digest and "resumed_digest" in record:
        return digest == record["resumed_digest"]
    return then.name == named.name and not (then.exists() and named.exists())


def _going_back_to(named: Checkpoint, folder: RunFolder, record: dict[str, Any]) -> dict[str, Any]:
    """What is newer than the named checkpoint is of another line of training, and is never continued by itself."""
    own, is_own = catalog.checkpoints(folder.path), named.path.parent.resolve() == folder.path.resolve()
    later = [c for c in own if c.step > named.step or (is_own and named.manifest and c.sequence > named.sequence)]
    abandoned = {*record.get("abandoned", []), *(checkpoint.sequence for checkpoint in later if checkpoint.manifest)}
    if is_own:
        abandoned.discard(named.sequence)
    return {
        "resumed_from": str(named.path),
        "resumed_digest": named.digest(),
        "resumed_after": catalog.next_sequence(folder.path, record) - 1,
        "abandoned": sorted(abandoned),
    }


def _refuse_to_replace_a_run(
    folder: RunFolder, record: dict[str, Any], named: Checkpoint, changed: dict[str, str]
) -> None:
    """A checkpoint from elsewhere may join a folder's models only if it is a copy from the same run."""
    if named.path.parent.resolve() == folder.path.resolve() or not catalog.models(folder.path):
        return
    if "identity" not in record:
        _refuse_foreign_models(folder)
        raise _different_run(folder, "its run.json is missing")
    theirs = differences(record["identity"], named.manifest.get("identity", {}))
    if why := [text for key, text in {**theirs, **changed}.items() if key != STEPS]:
        raise _different_run(folder, "; ".join(why))
    if not named.manifest:
        raise _different_run(folder, f"it did not begin at {named.path}")
    # Going back within a run is asked for by naming one of its own checkpoints.
    finished = catalog.final_model_problem(folder.path) is None
    if finished or any(checkpoint.step > named.step for checkpoint in catalog.checkpoints(folder.path)):
        raise UserError(
            f"{folder.path} holds a run that is past {named.path}, and would lose that work. Leave "
            f"resume_from_checkpoint out to continue it, or choose another output_dir or run_name."
        )


def _refuse_foreign_models(folder: RunFolder) -> None:
    written = folder.written()
    for path in catalog.models(folder.path):
        if not written.knows(path.name):
            folder.refuse_collisions([path.name] if path.name in folder.inputs else [])
            named = f", or continue from it with `--resume_from_checkpoint {path}`" if stock.is_stock(path) else ""
            raise UserError(
                f"{folder.path} holds a different run: hf-clm did not write {path}, and will not replace it. "
                f"Choose another output_dir or run_name{named}."
            )


def _different_run(folder: RunFolder, why: str) -> UserError:
    return UserError(
        f"{folder.path} holds a different run: {why}. Choose another output_dir or run_name{_or_start_over(folder)}."
    )


def _or_start_over(folder: RunFolder) -> str:
    if inputs := folder.own_inputs():
        return f". The folder cannot be cleared, since this run reads its {inputs[0][0]} as {inputs[0][1]}"
    return ", or pass `--overwrite_output_dir --resume_from_checkpoint false` to remove it and start over"


def _trained_with(
    checkpoint: Checkpoint, folder: RunFolder, record: dict[str, Any], changed: dict[str, str]
) -> dict[str, Any]:
    """The settings to compare with. The record is newer than the checkpoint, so a change accepted once stays so."""
    own = checkpoint.manifest.get("identity", {})
    if "identity" not in record or not folder.written().knows(checkpoint.path.name):
        return own
    # A length or rate that no checkpoint has been trained with yet can be taken back.
    return {**record["identity"], **{key: own[key] for key in (STEPS, RATE) if key in changed and key in own}}


def _check_settings(
    folder: RunFolder, where: Path, before: dict[str, Any], now: dict[str, Any], explicit: bool
) -> list[str]:
    changed, notes = differences(before, now), []
    if STEPS in changed and now[STEPS] > before[STEPS]:
        notes.append(
            f"the run is longer now, {now[STEPS]:,} steps and not {before[STEPS]:,}, and continues on the new schedule."
        )
        del changed[STEPS]
    if RATE in changed and explicit:
        notes.append(f"{changed.pop(RATE)}, and the run continues on the new schedule.")
    if changed:
        hint = ""
        if list(changed) == [RATE]:
            hint = " To go on at the new rate, pass `--resume_from_checkpoint true`."
        elif BATCH in changed:
            hint = (
                f" To go on, pass `--global_batch_size {before[BATCH]}`, with a per_device_train_batch_size that "
                "divides each process's share of it."
            )
        raise UserError(
            f"{where} holds a different run: {'; '.join(changed.values())}.{hint} Otherwise restore the settings, or "
            "choose another output_dir or run_name (model_name_or_path can start from this run's weights)"
            f"{_or_start_over(folder)}."
        )
    return notes


def _check_backend(checkpoint: Checkpoint, backend: Backend, processes: int) -> None:
    before, count = checkpoint.manifest.get("backend", backend.name), checkpoint.manifest.get("processes", processes)
    if not backend.can_read_state(before, then=count, now=processes):
        raise UserError(
            f"{checkpoint.path} holds {before}'s optimizer state for {count} processes, which {backend.name} on "
            f"{processes} cannot read. Continue with {before} on {count} processes, "
            "or start a new run from its weights: "
            f"--model_name_or_path {checkpoint.path} with another run_name."
        )
