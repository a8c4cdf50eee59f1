"""What commands take from a run folder: its models, and how the run read its data. Nothing is written."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from hf_clm.checkpoints import catalog
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.config import args_file, old_names
from hf_clm.config.arguments import DataArguments
from hf_clm.errors import UserError, first_line
from hf_clm.model import quantization
from hf_clm.system import disk, sweep_record
from hf_clm.system.run_files import NUMBERED
from hf_clm.system.types import Json, JsonObject

KEYS_OF_TRAINING_DATA = ("train_file", "dataset_name", "datasets")
TRAINING_SOURCES = (
    "train_file",
    "dataset_name",
    "dataset_config_name",
    "dataset_revision",
    "dataset_train_split",
    "datasets",
    "test_split_size",
    "dataset_config",
)
EVALUATION_SOURCES = (
    "validation_file",
    "validation_split",
    "dataset_test_split",
    "validation_split_percentage",
    "max_eval_samples",
)
_KEYS_THAT_LEAD_TO_EVALUATION_DATA = ("validation_file", "dataset_test_split", "dataset_name", "datasets")
_TRAINING_ONLY = ("streaming", "shuffle_buffer", "max_train_samples", "overwrite_cache")
# Keys that run code, such as trust_remote_code, eval_metrics and eval_tasks, are never taken from a folder.
_BESIDES_THE_DATA = ("cache_dir", "dtype", "per_device_eval_batch_size")
TRLS_WAY_OF_READING = (
    "recipe",
    "dataset_config",
    "dataset_text_field",
    "dataset_kwargs",
    "packing_strategy",
    "eval_packing",
)
_MODEL_FOLDER_PREFIXES = ("epoch-", "checkpoint-", "adapter")


@dataclasses.dataclass
class StoredRun:
    folder: Path
    given: JsonObject  # the settings that it was started with

    @classmethod
    def around(cls, model: Path) -> "StoredRun | None":
        """The run that `model` is the folder of, or is an export or a checkpoint of."""
        folder = model
        may_lie_in_a_run = model.is_dir() and model.absolute().name.startswith(_MODEL_FOLDER_PREFIXES)
        if may_lie_in_a_run and not (model / "args.json").exists():
            folder = model.absolute().parent
        args_json = _read_if_there(folder / "args.json")
        if "_format_version" not in args_json:  # It is missing, or is some other program's.
            return None
        return cls(folder, args_file.given_keys(args_json, str(folder / "args.json")))

    @cached_property
    def record(self) -> JsonObject:
        return RunFolder(self.folder).read()

    @cached_property
    def ledger(self) -> JsonObject:
        return _read_if_there(self.folder / "ledger.json")

    @property
    def identity(self) -> JsonObject:
        return self.record.get("identity", {})

    @property
    def started(self) -> JsonObject:
        """What job/start_record.py wrote. It is empty in a run of an earlier release."""
        return self.record.get("started", {})

    def reading_settings(self, flags: Sequence[str]) -> JsonObject:
        """The run's way of reading, and its own evaluation data unless `flags` name other data."""
        keys = [field.name for field in dataclasses.fields(DataArguments)]
        keys += [*_BESIDES_THE_DATA, *TRLS_WAY_OF_READING]
        names_tasks = "eval_tasks" in _keys_in(flags)
        if names_tasks:
            keys += ["eval_tasks_limit", "eval_tasks_num_fewshot"]

        left_out = set(_TRAINING_ONLY)
        if _names_data(flags) or (names_tasks and not self._has_evaluation_data_at_hand()):
            left_out.update(TRAINING_SOURCES, EVALUATION_SOURCES)
        elif self.given.get("validation_file"):  # The training data is not needed, and may be gone.
            left_out.update(TRAINING_SOURCES)
        return {key: self.given[key] for key in keys if key in self.given and key not in left_out}

    def _has_evaluation_data_at_hand(self) -> bool:
        """Data that came as an object from Python is not."""
        if self.given.get("validation_file"):
            return True
        names_training_data = any(self.given.get(key) for key in KEYS_OF_TRAINING_DATA)
        return names_training_data and bool(self.ledger.get("eval", {}).get("sources"))

    def base_settings_for(self, model: Path) -> JsonObject:
        """An adapter's base must be built as the run built it. A whole model needs nothing."""
        if (model / "config.json").exists():
            return {}
        keys = ("config_name", "config_overrides")
        settings: JsonObject = {key: self.given[key] for key in keys if key in self.given}
        if quantized_by := self._quantization():  # Nothing can be merged into such a base.
            settings |= {**quantized_by, "adapter_name_or_path": str(model)}
        return settings

    def _quantization(self) -> JsonObject:
        """The options that quantize a base as the run's was, also where that came to it quantized already."""
        stored = self.identity.get("model config", {}).get("quantization_config")
        options = quantization.as_options(stored) if stored else self.identity
        return {key: options[key] for key in quantization.OPTION_NAMES if options.get(key)}

    def check_has_something_to_score(self, flags: Sequence[str]) -> None:
        """Ahead of tokenizing. Unlike a data set, files of training data have no other split unless one is named."""
        named = self.given.keys() | _keys_in(flags)
        may_have_data = _names_data(flags) or not named.isdisjoint(_KEYS_THAT_LEAD_TO_EVALUATION_DATA)
        may_have_held_out = not self.ledger or _has_held_out_tokens(self.ledger)
        if not may_have_data and not may_have_held_out and "eval_tasks" not in _keys_in(flags):
            raise self._nothing_held_out()

    def check_held_out(self, ledger: Mapping[str, Json], flags: Sequence[str]) -> None:
        """Without evaluation data, a share of the training data is scored. That is fair only if the run left it out."""
        if not self.ledger or _names_data(flags):
            return
        if _has_held_out_tokens(ledger) and not _has_held_out_tokens(self.ledger):
            raise self._nothing_held_out()

    def _nothing_held_out(self) -> UserError:
        return UserError(
            f"the run in {self.folder} names no evaluation files, and was trained on all of its training data. "
            "Give --validation_file or --eval_tasks."
        )


def refuse_mistaken_path(path: Path) -> None:
    """Two things look like a run's: a checkpoint that was pruned since the user saw it, and a sweep's folder."""
    if NUMBERED.fullmatch(path.name) and not path.exists() and StoredRun.around(path.parent):
        kept = ", ".join(model.name for model in catalog.models(path.parent) if model.is_dir())
        raise UserError(
            f"there is no {path}. The run holds {kept or 'no checkpoint or export'}. "
            f"Give one of those, or {path.parent} itself."
        )
    if (path / sweep_record.FILE).exists() and not _is_a_model(path):
        raise UserError(f"{path} holds a sweep. Give one of its trials, which `hf-clm status {path}` lists.")


def settings_to_load(model: str, run: StoredRun | None) -> JsonObject:
    """For scoring a model, which may be one of `run`'s."""
    settings = run.base_settings_for(Path(model).expanduser()) if run else {}
    if "adapter_name_or_path" not in settings:  # As for an adapter on a quantized base, which it cannot be merged into.
        settings["model_name_or_path"] = model
    return settings | {"do_eval": True, "do_train": False}


def models_in(folder: Path) -> dict[str, Path]:
    """A run's models by name, the most advanced last. Empty for a folder that is just a model, and no run."""
    record = RunFolder(folder).read()
    status = record.get("status")
    models = {path.name: loadable_folder(path) for path in _epoch_exports(folder)}
    has_final_model = _is_a_model(folder)
    if has_final_model and (models or status):
        models["final"] = folder
    # A run that is being extended still has its earlier final model, and its checkpoints are ahead of that.
    if not has_final_model or status not in (None, "finished"):
        newest = catalog.newest_whole(catalog.current(folder, record), to_resume=False).checkpoint
        if newest is not None:
            models[newest.path.name] = loadable_folder(newest.path)
    if status and not models:
        raise UserError(f"the run in {folder} has saved no model yet. Try again after its first checkpoint.")
    return models


def _epoch_exports(folder: Path) -> list[Path]:
    exports = [path for path in folder.glob("epoch-*") if path.name.removeprefix("epoch-").isdigit()]
    return sorted(exports, key=lambda path: int(path.name.removeprefix("epoch-")))


def _is_a_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / "adapter_config.json").exists()


def loadable_folder(folder: Path) -> Path:
    """peft saves an adapter that is not named "default" in a subfolder of its name."""
    adapter_configs = list(folder.glob("*/adapter_config.json"))
    if len(adapter_configs) == 1 and not _is_a_model(folder):
        return adapter_configs[0].parent
    return folder


def _read_if_there(path: Path) -> JsonObject:
    try:
        return dict(disk.read_json(path)) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {path}: {first_line(error)}. Restore it, or move it away.") from error


def key_of(flag: str) -> str:
    key = flag.removeprefix("--").partition("=")[0].replace("-", "_")
    return old_names.RENAMED[key].new if key in old_names.RENAMED else key


def _keys_in(flags: Sequence[str]) -> set[str]:
    """`--validation_file.code` counts as validation_file."""
    return {key_of(flag).partition(".")[0] for flag in flags if flag.startswith("--")}


def _names_data(flags: Sequence[str]) -> bool:
    return not _keys_in(flags).isdisjoint(("validation_file", *KEYS_OF_TRAINING_DATA))


def _has_held_out_tokens(ledger: Mapping[str, Json]) -> bool:
    sources = ledger.get("train", {}).get("sources", [])
    return any("held_out_tokens" in source for source in sources)
