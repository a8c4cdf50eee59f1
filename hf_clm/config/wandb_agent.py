"""A command that `wandb agent` has started as one trial of a wandb sweep."""

import os
from collections.abc import Mapping
from pathlib import Path

import yaml

from hf_clm.system.types import Json, JsonObject

ORIGIN = "wandb agent"


def is_parameter_file(path: str) -> bool:
    """Whether this is the agent's ${args_json_file}, which lies beside the file that its variable names."""
    named = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    return named is not None and Path(path) == Path(named).with_suffix(".json")


def settings_for_trial(given: Mapping[str, Json]) -> JsonObject:
    """What a trial needs beyond the settings that all share: to report to wandb, and a folder of its own."""
    sweep_id, run_id = os.environ.get("WANDB_SWEEP_ID"), os.environ.get("WANDB_RUN_ID")
    if not sweep_id or not run_id:
        return {}
    added: JsonObject = {}
    if "report_to" not in given:
        added["report_to"] = ["wandb"]
    root, run_name = given.get("output_dir"), given.get("run_name")
    if run_id not in f"{root}/{run_name}":  # Otherwise the user has seen to it.
        added["output_dir"] = str(Path(root or f"runs/{sweep_id}", run_id))
    return added


def parameters() -> JsonObject:
    """What the sweep has chosen for this trial, and what wandb will show. Empty without an agent."""
    path = Path(os.environ.get("WANDB_SWEEP_PARAM_PATH", ""))
    if not path.is_file():
        return {}
    stored = yaml.safe_load(path.read_text(encoding="utf-8"))
    return {key: entry["value"] for key, entry in stored.items() if isinstance(entry, dict)}
