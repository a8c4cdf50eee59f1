"""A command that `wandb agent` has started as one trial of a wandb sweep."""

import os
from collections.abc import Mapping
from pathlib import Path

import yaml

from hf_clm.config.folder import DEFAULT_ROOT, folder_named_by
from hf_clm.system.run_files import LOCK, TRAINER_STATE
from hf_clm.system.types import Json, JsonObject

ORIGIN = "wandb agent"
_PARAMETER_FILE = "WANDB_SWEEP_PARAM_PATH"


def run_id() -> str | None:
    """Of the trial's wandb run. None without an agent."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def is_parameter_file(path: str) -> bool:
    """Whether this is the agent's ${args_json_file}, which lies beside the file that its variable names."""
    named = os.environ.get(_PARAMETER_FILE, "")
    return named.endswith(".yaml") and Path(path) == Path(named).with_suffix(".json")


def settings_for_trial(given: Mapping[str, Json]) -> JsonObject:
    """What a trial needs beyond the settings that all share: to report to wandb, and a folder that is free."""
    trial = run_id()
    if not trial:
        return {}
    added: JsonObject = {}
    if "report_to" not in given:
        added["report_to"] = ["wandb"]
    folder = folder_named_by(given)  # Without one, each choice of settings has its own anyway.
    says_how_to_start = given.get("resume_from_checkpoint") is not None
    if folder and trial not in str(folder) and not says_how_to_start and _holds_another_run(folder, trial):
        added["output_dir"] = str(Path(given.get("output_dir") or DEFAULT_ROOT, trial))
    return added


def _holds_another_run(folder: Path, trial: str) -> bool:
    """A run leaves its lock file from its first moment on, and its wandb id in each state that it saves."""
    states = [*folder.glob(TRAINER_STATE), *folder.glob(f"checkpoint-*/{TRAINER_STATE}")]
    is_the_trials = any(f'"wandb_id": "{trial}"'.encode() in state.read_bytes() for state in states)
    return (folder / LOCK).exists() and not is_the_trials


def parameters() -> JsonObject:
    """What the sweep has chosen for this trial, and what wandb will show. Empty without an agent."""
    path = Path(os.environ.get(_PARAMETER_FILE, ""))
    if not path.is_file():
        return {}
    stored = yaml.safe_load(path.read_text(encoding="utf-8")) or {}
    return {key: entry["value"] for key, entry in stored.items() if isinstance(entry, dict)}
