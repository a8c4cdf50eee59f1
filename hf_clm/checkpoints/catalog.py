"""The checkpoints of a run folder: which there are, and which to keep."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import atomic

AUTOMATIC, REQUESTED = "automatic", "requested"  # ours, or from the user's save_steps or save_strategy
_KEPT = 2


@dataclass
class Checkpoint:
    path: Path
    manifest: dict[str, Any]  # empty where it cannot be read

    @classmethod
    def at(cls, path: Path) -> "Checkpoint":
        return cls(path, atomic.read_manifest(path) or {})

    @property
    def step(self) -> int:
        return self.manifest.get("step") or int("0" + re.sub(r"\D", "", self.path.name))

    @property
    def sequence(self) -> int:
        """Counts the saves. After a return to an earlier checkpoint, the highest step is not the newest."""
        return self.manifest.get("sequence", 0)


def checkpoints(run: Path) -> list[Checkpoint]:
    """Newest first. One without a manifest leads, so that passing over it is reported."""
    found = [
        Checkpoint.at(path)
        for path in run.glob("checkpoint-*")
        if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir()
    ]
    return sorted(found, key=lambda c: (not c.manifest, c.sequence, c.step), reverse=True)


def newest_whole(run: Path) -> Checkpoint | None:
    return next((checkpoint for checkpoint in checkpoints(run) if atomic.damage(checkpoint.path) is None), None)


def prune(run: Path, limit: int | None, best: str | None) -> None:
    """The newest and the best always stay. One that has lost its manifest is left for the user to judge."""
    known = [checkpoint for checkpoint in checkpoints(run) if checkpoint.manifest]
    protected = [c for c in known if best and c.path.name == Path(best).name]
    requested = [c for c in known if c.manifest.get("kind") == REQUESTED]
    if limit:
        first = [c for c in requested if c in protected or c is known[0]]
        requested = [*first, *(c for c in requested if c not in first)][: max(limit, len(first))]
    automatic = [c for c in known if c.manifest.get("kind") != REQUESTED][:_KEPT]
    if limit:
        automatic = automatic[: max(0, limit - len(requested))]
    for checkpoint in known[1:]:
        if checkpoint not in (*requested, *automatic, *protected):
            atomic.remove(checkpoint.path)
