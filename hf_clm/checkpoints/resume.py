"""Where a start of a run begins: at step 0, at a checkpoint, or nowhere because it is finished. Nothing is written."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import UserError
from . import atomic, catalog
from .catalog import Checkpoint
from .identity import BATCH, RATE, STEPS, differences
from .run_folder import RunFolder

_START_OVER = "pass `--overwrite_output_dir --resume_from_checkpoint false` to remove it and start over"


@dataclass
class Start:
    checkpoint: Checkpoint | None = None
    finished: bool = False
    over: bool = False  # remove the old run first
    fresh: bool = False  # the folder's record is of another run
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def choose(
    folder: RunFolder,
    identity: dict[str, Any],
    resume: bool | str | None,
    overwrite: bool,
    backend: str,
    processes: int,
) -> Start:
    record, models, start = folder.read(), folder.models(), Start()
    changed = differences(record.get("identity", {}), identity)
    if resume is False and models and not overwrite:
        raise UserError(
            f"{folder.path} already holds {models[0].name}, and resume_from_checkpoint is false. "
            "Choose another output_dir or run_name, or add --overwrite_output_dir to remove it and start over."
        )
    if resume is False or not (models or isinstance(resume, str)):
        start.over, start.fresh = bool(models), resume is False or bool(changed)
        start.notes += ["there is no checkpoint yet, so the run starts at step 0."] * (resume is True)
        return start

    # A command that names a checkpoint, given again, goes on from where it got to.
    named = Path(resume).expanduser().absolute() if isinstance(resume, str) else None
    again = named is not None and not changed and record.get("resumed_from") == str(named)
    if record.get("status") == "finished" and not changed and (named is None or again) and folder.has_final_model():
        return Start(finished=True)
    own = catalog.checkpoints(folder.path)
    if named is not None:
        own = [checkpoint for checkpoint in own if again and checkpoint.sequence > record.get("resumed_after", 0)]
        if models and (foreign := named.parent.resolve() != folder.path.resolve()) and not again:
            _refuse_other_run(folder, record, {k: v for k, v in changed.items() if k not in (RATE, STEPS)}, foreign)
        start.checkpoint = _newest_whole(own, start) or _named(named, start)
    else:
        if not any(checkpoint.manifest for checkpoint in own):
            _refuse_other_run(folder, record, changed, True)
        start.checkpoint = _newest_whole(own, start)
        if own and start.checkpoint is None:
            raise UserError(
                f"{folder.path} has checkpoints, but none is whole:\n  "
                + "\n  ".join(start.warnings)
                + f"\nRestore one from a copy, choose another run_name, or {_START_OVER}."
            )
    if start.checkpoint is not None and start.checkpoint.manifest:
        # The record is newer than the checkpoint, so a change that was accepted once stays so.
        before = (
            record["identity"]
            if named is None and "identity" in record
            else start.checkpoint.manifest.get("identity", {})
        )
        start.notes += _check_settings(
            folder.path if named is None else start.checkpoint.path, before, identity, resume is not None
        )
        _check_backend(start.checkpoint, backend, processes)
    return start


def _refuse_other_run(folder: RunFolder, record: dict[str, Any], changed: dict[str, str], needs_record: bool) -> None:
    if changed or (needs_record and "identity" not in record):
        why = "; ".join(changed.values()) or f"it has {folder.models()[0].name}, which hf-clm did not write"
        raise UserError(
            f"{folder.path} holds a different run: {why}. Choose another output_dir or run_name, or {_START_OVER}."
        )


def _problem(checkpoint: Checkpoint) -> str | None:
    if checkpoint.manifest.get("resumable") is False:
        return "save_only_model left out its optimizer"
    return atomic.damage(checkpoint.path)


def _newest_whole(checkpoints: list[Checkpoint], start: Start) -> Checkpoint | None:
    for checkpoint in checkpoints:
        if (problem := _problem(checkpoint)) is None:
            return checkpoint
        start.warnings.append(f"passing over {checkpoint.path}: {problem}.")
    return None


def _named(path: Path, start: Start) -> Checkpoint:
    if not (path / "trainer_state.json").exists() and not (path / "optimizer.pt").exists():
        raise UserError(
            f"resume_from_checkpoint: {path} is not a checkpoint. "
            "Give a checkpoint-N folder; for a model alone, use model_name_or_path."
        )
    checkpoint = Checkpoint.at(path)
    if (path / "training_args.bin").exists() and not checkpoint.manifest:
        has_optimizer = any(path.glob("global_step*")) or (
            any(path.glob("optimizer*")) and (path / "scheduler.pt").exists()
        )
        if not has_optimizer or not (path / "trainer_state.json").exists():
            raise UserError(
                f"resume_from_checkpoint: {path} lacks its optimizer's state. "
                "To use its weights alone, give it as model_name_or_path."
            )
        start.warnings.append(
            f"{path} is a stock Trainer's: its settings cannot be checked, and shuffled data goes on in our order."
        )
    elif problem := _problem(checkpoint):
        raise UserError(
            f"resume_from_checkpoint: {path} is damaged: {problem}. "
            "Name another, or leave the key out to take the newest whole one."
        )
    return checkpoint


def _check_settings(where: Path, before: dict[str, Any], now: dict[str, Any], explicit: bool) -> list[str]:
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
            f"{where} holds a different run: {'; '.join(changed.values())}.{hint} Otherwise restore the settings, "
            "choose "
            f"another output_dir or run_name (model_name_or_path can start from this run's weights), or {_START_OVER}."
        )
    return notes


def _check_backend(checkpoint: Checkpoint, backend: str, processes: int) -> None:
    before, count = checkpoint.manifest.get("backend", backend), checkpoint.manifest.get("processes", processes)
    if before != backend or (backend.startswith("ZeRO") and count != processes):
        raise UserError(
            f"{checkpoint.path} holds {before}'s optimizer state for {count} processes, which {backend} on {processes} "
            "cannot "
            f"read. Continue with {before} on {count} processes, or start a new run from its weights: "
            f"--model_name_or_path {checkpoint.path} with another run_name."
        )
