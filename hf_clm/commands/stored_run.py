"""What `hf-clm eval` takes from a run folder: its models, and how the run read its data. Nothing is written."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_clm.checkpoints import catalog, manifests
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.config import args_file, old_names
from hf_clm.config.arguments import DataArguments
from hf_clm.errors import UserError, first_line
from hf_clm.system import disk

_TRAINING_SOURCES = ("train_file", "dataset_name", "dataset_config_name", "dataset_revision", "dataset_train_split")
_WHICH_DATA = (
    *_TRAINING_SOURCES,
    "validation_file",
    "validation_split",
    "dataset_test_split",
    "validation_split_percentage",
    "max_eval_samples",
)
_TRAINING_ONLY = ("streaming", "shuffle_buffer", "max_train_samples", "overwrite_cache")
# Keys that run code, such as trust_remote_code and eval_metrics, are never taken from a folder.
_BESIDES_THE_DATA = ("cache_dir", "dtype", "per_device_eval_batch_size")


@dataclasses.dataclass
class StoredRun:
    folder: Path
    given: dict[str, Any]  # the settings that it was started with

    @classmethod
    def around(cls, model: Path) -> "StoredRun | None":
        """The run that `model` is the folder of, or is an export or a checkpoint of."""
        is_part = model.is_dir() and model.absolute().name.startswith(("epoch-", "checkpoint-", "adapter"))
        folder = model.absolute().parent if is_part and not (model / "args.json").exists() else model
        recorded = _read(folder / "args.json")
        if "_format_version" not in recorded:  # it is some other program's
            return None
        return cls(folder, args_file.given_keys(recorded, str(folder / "args.json")))

    def settings_for(self, model: Path, flags: Sequence[str]) -> dict[str, Any]:
        """The run's way of reading, and its own evaluation data unless `flags` name other data."""
        left_out = set(_TRAINING_ONLY)
        if _names_data(flags):
            left_out.update(_WHICH_DATA)
        elif self.given.get("validation_file"):  # the training data is not needed, and may be gone
            left_out.update(_TRAINING_SOURCES)
        keys = [*(field.name for field in dataclasses.fields(DataArguments)), *_BESIDES_THE_DATA]
        if not (model / "config.json").exists():  # an adapter, whose base must be built as the run built it
            keys += ["config_name", "config_overrides"]
        return {key: self.given[key] for key in keys if key in self.given and key not in left_out}

    def check_held_out(self, ledger: Mapping[str, Any], flags: Sequence[str]) -> None:
        """Without evaluation data, a share of the training data is scored. That is fair only if the run left it out."""
        recorded = _read(self.folder / "ledger.json")
        if recorded and not _names_data(flags) and _holds_out(ledger) and not _holds_out(recorded):
            raise UserError(
                f"the run in {self.folder} names no evaluation files, and was trained on all of its training data. "
                "Give --validation_file."
            )


def models_in(folder: Path) -> dict[str, Path]:
    """A run's models by name, the most advanced last. Empty for a folder that is just a model, and no run."""
    epochs = [path for path in folder.glob("epoch-*") if path.name.removeprefix("epoch-").isdigit()]
    models = {path.name: path for path in sorted(epochs, key=lambda path: int(path.name.removeprefix("epoch-")))}
    models = {name: _only_adapter_in(path) or path for name, path in models.items()}
    has_final = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
    record = RunFolder(folder).read()
    status = record.get("status")
    if has_final and (models or status):
        models["final"] = folder
    # A run that is being extended still has its earlier final model.
    if not has_final or status not in (None, "finished"):
        paths = (checkpoint.path for checkpoint in catalog.current(folder, record))
        if newest := next((path for path in paths if manifests.damage(path) is None), None):
            models[newest.name] = _only_adapter_in(newest) or newest
    if status and not models:
        raise UserError(f"the run in {folder} has saved no model yet. Try again after its first checkpoint.")
    return models


def _only_adapter_in(folder: Path) -> Path | None:
    """peft saves an adapter that is not named "default" in a folder of its name."""
    inner = list(folder.glob("*/adapter_config.json"))
    is_a_model = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
    return inner[0].parent if len(inner) == 1 and not is_a_model else None


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(disk.read_json(path)) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {path}: {first_line(error)}. Restore it, or move it away.") from error


def _names_data(flags: Sequence[str]) -> bool:
    keys = [flag.removeprefix("--").partition("=")[0].replace("-", "_") for flag in flags if flag.startswith("--")]
    keys = [old_names.RENAMED[key].new if key in old_names.RENAMED else key for key in keys]
    return any(key in ("validation_file", "train_file", "dataset_name") for key in keys)


def _holds_out(ledger: Mapping[str, Any]) -> bool:
    return any("held_out_tokens" in source for source in ledger.get("train", {}).get("sources", []))
