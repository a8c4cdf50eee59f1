"""What a run folder holds: its checkpoints, its exports and its final model."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hf_clm.checkpoints import manifests
from hf_clm.system import disk, ownership
from hf_clm.system.run_files import CHECKPOINT, MANIFEST, NUMBERED, TRAINER_STATE
from hf_clm.system.types import JsonObject

# The two values of a manifest's "kind".
AUTOMATIC = "automatic"  # hf-clm decided to save.
REQUESTED = "requested"  # The user's save_steps or save_strategy did.

_MODEL_FILES = (
    "config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "adapter_config.json",
)
_STATE_FILES = (MANIFEST, TRAINER_STATE, "optimizer.pt")
_DIGEST_READS_WHOLE_UP_TO = 2**24  # bytes


@dataclass
class Checkpoint:
    path: Path
    manifest: JsonObject  # empty where it cannot be read

    @classmethod
    def at(cls, path: Path) -> "Checkpoint":
        return cls(path, manifests.read_manifest(path) or {})

    @property
    def step(self) -> int:
        """The manifest knows it best, then Trainer's state, and last the folder's name."""
        if self.manifest.get("step"):
            return self.manifest["step"]
        try:
            return int(disk.read_json(self.path / TRAINER_STATE)["global_step"])
        except (OSError, ValueError, KeyError, TypeError):
            digits = re.sub(r"\D", "", self.path.name)
            return int(digits) if digits else 0

    @property
    def sequence(self) -> int:
        """Which save of the run this was. After a return to an earlier one, the highest step is not the newest."""
        return self.manifest.get("sequence", 0)

    @property
    def identity(self) -> JsonObject:
        """That of the run which wrote it. It is empty if no job of ours did."""
        return self.manifest.get("identity", {})

    @property
    def resumable(self) -> bool:
        return self.manifest.get("resumable") is not False

    @property
    def is_branch_point(self) -> bool:
        """Whether it is a branch's copy of its trunk's checkpoint. Its optimizer then has the trunk's settings."""
        return bool(self.manifest.get("branch_point"))

    def lies_in(self, run: Path) -> bool:
        return self.path.parent.resolve() == run.resolve()

    def problem(self) -> str | None:
        """Why a run cannot continue from it. This reads all of it."""
        if not self.resumable:
            return "save_only_model left out its optimizer"
        return manifests.damage(self.path)

    def digest(self) -> str | None:
        """A name for its content, which stays the same wherever it is moved."""
        files = [self.path / MANIFEST, self.path / TRAINER_STATE, *self.path.glob("*.safetensors")]
        digests = [disk.sampled_digest(file, _DIGEST_READS_WHOLE_UP_TO) for file in sorted(files) if file.is_file()]
        return disk.digest_of(digests) if digests else None


class Search(NamedTuple):
    checkpoint: Checkpoint | None
    warnings: list[str]  # one for each checkpoint that was tried before it


def checkpoints(run: Path) -> list[Checkpoint]:
    """Those that hf-clm wrote, newest first. One that has lost its manifest leads, so that its loss is reported."""
    folders = [path for path in run.glob("checkpoint-*") if CHECKPOINT.fullmatch(path.name)]
    candidates = [Checkpoint.at(path) for path in folders if _holds_a_model(path)]
    without_manifest = [checkpoint for checkpoint in candidates if not checkpoint.manifest]
    # An export that the user has saved under a checkpoint's name has a manifest too, but no sequence number.
    with_manifest = [checkpoint for checkpoint in candidates if "sequence" in checkpoint.manifest]
    return _newest_first(_written_by_the_run(without_manifest, run)) + _newest_first(with_manifest)


def _written_by_the_run(candidates: list[Checkpoint], run: Path) -> list[Checkpoint]:
    if not candidates:  # This spares reading the record in the usual case.
        return []
    written = ownership.read(run)
    ours = []
    for checkpoint in candidates:
        if any(written.owns(f"{checkpoint.path.name}/{name}") for name in _STATE_FILES):
            ours.append(checkpoint)
    return ours


def _newest_first(candidates: list[Checkpoint]) -> list[Checkpoint]:
    return sorted(candidates, key=lambda checkpoint: (checkpoint.sequence, checkpoint.step), reverse=True)


def current(run: Path, record: JsonObject) -> list[Checkpoint]:
    """The checkpoints without those that a rollback or a named resume has abandoned. `record` is run.json."""
    abandoned = record.get("abandoned", [])
    return [checkpoint for checkpoint in checkpoints(run) if checkpoint.sequence not in abandoned]


def next_sequence(run: Path, record: JsonObject) -> int:
    """A number above all that run.json mentions too, since those checkpoints may be gone."""
    used = [checkpoint.sequence for checkpoint in checkpoints(run)]
    used += record.get("abandoned", [])
    used.append(record.get("resumed_after", 0))
    return max(used) + 1


def newest_whole(checkpoints: list[Checkpoint], *, to_resume: bool = True) -> Search:
    """The first of `checkpoints` that is undamaged. `to_resume` asks for the optimizer's state too."""
    warnings: list[str] = []
    for checkpoint in checkpoints:
        problem = checkpoint.problem() if to_resume else manifests.damage(checkpoint.path)
        if problem is None:
            return Search(checkpoint, warnings)
        warnings.append(f"cannot use {checkpoint.path}: {problem}.")
    return Search(None, warnings)


def models(run: Path) -> list[Path]:
    """The checkpoints, exports and files of a final model, whoever wrote them."""
    if not run.is_dir():
        return []
    paths = []
    for path in sorted(run.iterdir()):
        is_numbered_model = NUMBERED.fullmatch(path.name) and _holds_a_model(path)
        if is_numbered_model or path.name in _MODEL_FILES:
            paths.append(path)
    return paths


def _holds_a_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _STATE_FILES + _MODEL_FILES)


def final_model_problem(run: Path) -> str | None:
    """What is wrong with the final model. The user may edit its settings, so only lost files and cut weights count."""
    manifest = manifests.read_manifest(run)
    if manifest is None:
        return f"its {MANIFEST} is missing"
    for name, expected in manifest["files"].items():
        if "/" in name:  # The model loads without its subfolders, such as the adapter's.
            continue
        if not (run / name).is_file():
            return f"{name} is missing"
        if name.endswith(".safetensors") and (run / name).stat().st_size != expected["bytes"]:
            return f"{name} has the wrong size"
    return None
