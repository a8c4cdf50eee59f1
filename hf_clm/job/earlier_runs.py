"""The stored runs that a command may be continuing. Their identities say which commits and tokens they began with."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_clm.checkpoints import catalog, identity, manifests
from hf_clm.checkpoints.run_folder import RunFolder


@dataclass
class EarlierRun:
    identity: dict[str, Any]
    # A default folder is named after its run's identity, so only a job that arrives at this name continues the run.
    default_folder: Path | None = None


def in_folder(folder: Path) -> list[EarlierRun]:
    run = RunFolder(folder)
    stored = run.read().get("identity")
    return [EarlierRun(stored)] if stored and catalog.models(folder) else []


def in_checkpoint(checkpoint: Path) -> list[EarlierRun]:
    stored = (manifests.read_manifest(checkpoint) or {}).get("identity")
    return [EarlierRun(stored)] if stored else []


def in_default_folders(root: Path, settings: Mapping[str, Any]) -> list[EarlierRun]:
    """Those with these settings, the most recently used first."""
    records = sorted(root.glob("*-" + "[0-9a-f]" * 8 + "/run.json"), key=lambda path: -path.stat().st_mtime)
    return [
        EarlierRun(run.identity, record.parent)
        for record in records
        for run in in_folder(record.parent)
        if not identity.differences(run.identity, settings)
    ]
