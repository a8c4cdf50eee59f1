"""The stored runs that a command may be continuing. Their identities say which commits and tokens they began with."""

from dataclasses import dataclass
from pathlib import Path

from hf_clm.checkpoints import catalog, identity
from hf_clm.checkpoints.catalog import Checkpoint
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.data.sampling.order import ORDER_KEY
from hf_clm.system.types import JsonObject

_DEFAULT_FOLDER = "*-" + "[0-9a-f]" * 8  # The glob for a model's name and the digest of a run's identity.


@dataclass
class EarlierRun:
    identity: JsonObject
    # A default folder is named after its run's identity, so only a job that arrives at this name continues the run.
    default_folder: Path | None = None
    is_trunk: bool = False  # A new branch keeps its commits and, where it can, its tokens.

    @property
    def has_former_order(self) -> bool:
        """Whether its order is drawn whole, however many samples it has. A trunk's checkpoint says that by itself."""
        return not self.is_trunk and ORDER_KEY not in self.identity


def in_checkpoint(checkpoint: Path) -> EarlierRun | None:
    stored = Checkpoint.at(checkpoint).identity
    return EarlierRun(stored) if stored else None


def in_folder(folder: Path) -> EarlierRun | None:
    """A run that has saved no model yet leaves nothing to continue."""
    stored = RunFolder(folder).read().get("identity")
    return EarlierRun(stored) if stored and catalog.models(folder) else None


def in_default_folders(root: Path, settings: JsonObject) -> list[EarlierRun]:
    """Those whose identity agrees with these settings, the most recently used first."""
    records = sorted(root.glob(f"{_DEFAULT_FOLDER}/run.json"), key=lambda path: path.stat().st_mtime, reverse=True)
    runs = []
    for record in records:
        run = in_folder(record.parent)
        if run is not None and not identity.differences(run.identity, settings):
            runs.append(EarlierRun(run.identity, default_folder=record.parent))
    return runs
