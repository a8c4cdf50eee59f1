"""A branch's first checkpoint: a copy of its trunk's, without the trunk's logs, scores and schedule.

From then on the branch is a run like any other, which resumes, rolls back and retries without its trunk.
"""

import dataclasses
import json
from pathlib import Path

import torch
from transformers import TrainerControl, TrainerState, TrainingArguments

from hf_clm.backends.backend import Backend
from hf_clm.checkpoints import catalog, manifests, trunk
from hf_clm.checkpoints.held_files import HeldFiles
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import STATE_KEY, BranchRecord, RunState, run_state
from hf_clm.system.run_files import MANIFEST, TRAINER_STATE
from hf_clm.system.types import JsonObject

# The rest of a RunState is the trunk's own account, of its logs, its trackers and its optimizer's course.
_INHERITED = ("samples_without_target", "recent_norms", "stream", "data", "sources")


def write(folder: RunFolder, files: HeldFiles, branch: BranchRecord, *, identity: JsonObject, backend: Backend) -> None:
    """`identity` and `backend` are the branch's."""
    name = f"checkpoint-{branch['step']}"
    folder.open_staging(name)
    with folder.writing(name) as staged:
        for file in files.names:
            files.copy(file, staged / file)
        trunks_manifest = manifests.read_manifest(staged)
        if trunks_manifest is not None:
            if problem := manifests.damage(staged):
                raise trunk.damaged(Path(branch["checkpoint"]), problem)
            _remove_unlisted(staged, files.names, listed=trunks_manifest["files"])

        _rewrite_state(staged / TRAINER_STATE, branch, backend.args)
        # Trainer reads this file, and the branch's scheduler ignores what it holds.
        torch.save({"last_epoch": branch["step"]}, staged / "scheduler.pt")
        manifest = {
            "step": branch["step"],
            "kind": catalog.AUTOMATIC,
            "resumable": True,
            "backend": backend.name,
            "processes": backend.args.world_size,
            "identity": identity,
            "branch_point": True,
            "sequence": catalog.next_sequence(folder.path, folder.read()),
        }
        if trunks_manifest is None or trunks_manifest.get("stock"):
            manifest["stock"] = True
        folder.publish(name, manifest)


def _remove_unlisted(staged: Path, names: list[str], *, listed: JsonObject) -> None:
    """Files that the user has put into the trunk's checkpoint are no part of it. The manifest is made anew."""
    for name in names:
        if name == MANIFEST or name not in listed:
            (staged / name).unlink()


def _rewrite_state(path: Path, branch: BranchRecord, args: TrainingArguments) -> None:
    trunks = TrainerState.load_from_json(str(path))
    inherited = {key: value for key, value in run_state(trunks).items() if key in _INHERITED}
    state = TrainerState(
        epoch=trunks.epoch,
        global_step=trunks.global_step,
        total_flos=trunks.total_flos,
        num_input_tokens_seen=trunks.num_input_tokens_seen,
        # Trainer warns where these differ from its arguments.
        train_batch_size=args.train_batch_size,
        logging_steps=args.logging_steps,
        eval_steps=args.eval_steps,
        save_steps=args.save_steps,
    )
    stateful = {
        "TrainerControl": TrainerControl().state(),
        STATE_KEY: {**inherited, **RunState(tokens=branch["tokens"], branch=branch)},
    }
    fields = {**dataclasses.asdict(state), "stateful_callbacks": stateful}
    path.write_text(json.dumps(fields, sort_keys=True) + "\n", encoding="utf-8")


def remove(folder: RunFolder) -> None:
    for checkpoint in catalog.checkpoints(folder.path):
        if checkpoint.is_branch_point:
            folder.remove(checkpoint.path.name)
