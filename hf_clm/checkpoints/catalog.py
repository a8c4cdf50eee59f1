"""What a run folder holds: its checkpoints, its exports and its final model."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_clm.checkpoints import atomic
from hf_clm.system import disk, ownership

AUTOMATIC, REQUESTED = "automatic", "requested"  # ours, or from the user's save_steps or save_strategy
_MODEL_FILES = (
    "config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "adapter_config.json",
)
_STATE_FILES = (ownership.MANIFEST, "trainer_state.json", "optimizer.pt")


@dataclass
class Checkpoint:
    path: Path
    manifest: dict[str, Any]  # empty where it cannot be read

    @classmethod
    def at(cls, path: Path) -> "Checkpoint":
        return cls(path, atomic.read_manifest(path) or {})

    @property
    def step(self) -> int:
        if self.manifest.get("step"):
            return self.manifest["step"]
        try:
            return int(disk.read_json(self.path / "trainer_state.json")["global_step"])
        except (OSError, ValueError, KeyError, TypeError):
            return int("0" + re.sub(r"\D", "", self.path.name))

    @property
    def sequence(self) -> int:
        """Counts the saves. After a return to an earlier checkpoint, the highest step is not the newest."""
        return self.manifest.get("sequence", 0)

    @property
    def resumable(self) -> bool:
        return self.manifest.get("resumable") is not False

    def problem(self) -> str | None:
        """Why a run cannot continue from it. This reads all of it."""
        return atomic.damage(self.path) if self.resumable else "save_only_model left out its optimizer"

    def digest(self) -> str | None:
        """The same wherever it is moved."""
        files = [self.path / ownership.MANIFEST, self.path / "trainer_state.json", *self.path.glob("*.safetensors")]
        digests = [disk.sampled_digest(file, 1 << 24) for file in sorted(files) if file.is_file()]
        return disk.digest_of(digests) if digests else None


def checkpoints(run: Path) -> list[Checkpoint]:
    """Those that hf-clm wrote, newest first. One that has lost its manifest leads, so that its loss is reported."""
    folders = [path for path in run.glob("checkpoint-*") if ownership.CHECKPOINT.fullmatch(path.name)]
    found = [Checkpoint.at(path) for path in folders if _holds_a_model(path)]
    found = [c for c in found if not c.manifest or "sequence" in c.manifest]  # and not an export under such a name
    if not all(checkpoint.manifest for checkpoint in found):
        written = ownership.read(run)
        found = [c for c in found if c.manifest or any(written.owns(f"{c.path.name}/{name}") for name in _STATE_FILES)]
    return sorted(found, key=lambda c: (not c.manifest, c.sequence, c.step), reverse=True)


def current(run: Path, record: dict[str, Any]) -> list[Checkpoint]:
    """Without those that a rollback or a named resume has left behind. `record` is run.json."""
    return [checkpoint for checkpoint in checkpoints(run) if checkpoint.sequence not in record.get("abandoned", [])]


def next_sequence(run: Path, record: dict[str, Any]) -> int:
    used = [checkpoint.sequence for checkpoint in checkpoints(run)]
    return 1 + max([*used, *record.get("abandoned", []), record.get("resumed_after", 0)])


def newest_whole(checkpoints: list[Checkpoint], warnings: list[str]) -> Checkpoint | None:
    """Adds a warning for each that it passes over."""
    for checkpoint in checkpoints:
        problem = checkpoint.problem()
        if problem is None:
            return checkpoint
        warnings.append(f"passing over {checkpoint.path}: {problem}.")
    return None


def models(run: Path) -> list[Path]:
    """The checkpoints, exports and files of a final model, whoever wrote them."""
    entries = sorted(run.iterdir()) if run.is_dir() else []
    return [
        path
        for path in entries
        if path.name in _MODEL_FILES or (ownership.NUMBERED.fullmatch(path.name) and _holds_a_model(path))
    ]


def _holds_a_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (*_STATE_FILES, *_MODEL_FILES))


def final_model_problem(run: Path) -> str | None:
    """Its settings are the user's to edit, so only missing files and cut weights count."""
    manifest = atomic.read_manifest(run)
    if manifest is None:
        return f"its {ownership.MANIFEST} is missing"
    for name, entry in manifest["files"].items():
        if "/" not in name and not (run / name).is_file():
            return f"{name} is missing"
        if "/" not in name and name.endswith(".safetensors") and (run / name).stat().st_size != entry["bytes"]:
            return f"{name} has the wrong size"
    return None
