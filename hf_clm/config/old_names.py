"""Keys from the legacy script, transformers 4, run_clm.py and earlier TRL, and what each means here."""

from collections.abc import Callable
from dataclasses import dataclass
from types import UnionType
from typing import TypeAlias

from hf_clm.system.types import Json, JsonObject

_TypeHint: TypeAlias = type | UnionType

# The legacy script's keys, each with the option that it stands for.
LEGACY = {
    "model_name": "model_name_or_path",
    "revision": "model_revision",
    "data_dir": "train_file",
    "eval_data_dir": "validation_file",
    "batch_size": "per_device_train_batch_size",
    "eval_batch_size": "per_device_eval_batch_size",
    "accumulate_grad_batches": "gradient_accumulation_steps",
    "num_epochs": "num_train_epochs",
}
# Defaults that a file takes on by using the legacy script's key.
LEGACY_DEFAULTS: dict[str, JsonObject] = {
    "num_epochs": {"max_steps_caps_epochs": True},
    "eval_data_dir": {"per_device_eval_batch_size": 1, "validation_split": "train"},
}


def _unchanged(value: Json) -> Json:
    return value


@dataclass(frozen=True)
class Renamed:
    """An old key, and how its value reaches the option that took its place."""

    new: str  # the option's name, or `option.entry` for an entry of a mapping
    type: _TypeHint | None = None  # what the old key takes, where that differs from the option
    translate: Callable[[Json], Json] = _unchanged  # gives the option's value, or None if the old one asks for nothing
    quiet: bool = False  # true for a spelling that stays in use, and so gets no notice


def _true_means(new_value: Json) -> Callable[[bool], Json]:
    """The translation of an old switch. When it is off, it asks for nothing."""
    return lambda is_on: new_value if is_on else None


def _tracker_name(logger: bool | str) -> str:
    if isinstance(logger, bool):
        return "wandb" if logger else "none"
    return logger


def _warmup_share(ratio: float) -> float | None:
    """warmup_steps reads a number below 1 as a share of the run, and any other as steps."""
    if not 0 <= ratio < 1:
        raise ValueError(f"must be at least 0 and below 1, not {ratio:g}. For a number of steps, use warmup_steps.")
    return _unless_zero(ratio)


def _unless_zero(number: float) -> float | None:
    return None if number == 0 else number


def _token_if_text(token: bool | str) -> str | None:
    """True asks for the saved login, which is used anyway."""
    return token if isinstance(token, str) else None


RENAMED = {
    **{old: Renamed(new, quiet=True) for old, new in LEGACY.items()},
    "logger": Renamed("report_to", bool | str, _tracker_name, quiet=True),
    "evaluation_strategy": Renamed("eval_strategy"),
    "evaluate_during_training": Renamed("eval_strategy", bool, _true_means("steps")),
    "warmup_ratio": Renamed("warmup_steps", float, _warmup_share),
    "no_cuda": Renamed("use_cpu", bool, _true_means(new_value=True)),
    "group_by_length": Renamed("train_sampling_strategy", bool, _true_means("group_by_length")),
    "dispatch_batches": Renamed("accelerator_config.dispatch_batches", bool),
    "split_batches": Renamed("accelerator_config.split_batches", bool),
    "torch_dtype": Renamed("dtype"),
    "per_gpu_train_batch_size": Renamed("per_device_train_batch_size"),
    "per_gpu_eval_batch_size": Renamed("per_device_eval_batch_size"),
    "adafactor": Renamed("optim", bool, _true_means("adafactor")),
    "push_to_hub_model_id": Renamed("hub_model_id"),
    "push_to_hub_token": Renamed("hub_token"),
    "use_auth_token": Renamed("token", bool | str, _token_if_text),
    "fsdp_min_num_params": Renamed("fsdp_config.min_num_params", int, _unless_zero),
    "fsdp_transformer_layer_cls_to_wrap": Renamed("fsdp_config.transformer_layer_cls_to_wrap", str),
    "gradient_checkpointing": Renamed("activation_checkpointing"),
    "gradient_checkpointing_kwargs": Renamed("activation_checkpointing_kwargs"),
    "torchdynamo": Renamed("torch_compile_backend"),
    "xpu_backend": Renamed("ddp_backend"),
    "max_seq_length": Renamed("max_length"),
}
# This key's value becomes the first half of hub_model_id, so RENAMED cannot describe it.
ORGANIZATION = "push_to_hub_organization"

# The new spelling of a value, by the option and the old spelling.
RENAMED_VALUES = {("optim", "adamw_hf"): "adamw_torch", ("optim", "adamw_apex_fused"): "adamw_torch_fused"}

_DROPPED = "transformers 5 dropped it"
_ONLY_SUMS = "evaluation keeps only sums, never predictions"
# Keys that no option has. Each is accepted with a notice that gives this reason.
NO_EFFECT = {
    "accelerator": "the launcher decides the devices (torchrun --nproc_per_node N)",
    "devices": "the launcher decides the devices (torchrun --nproc_per_node N)",
    "logging_dir": "TensorBoard's files go to TENSORBOARD_LOGGING_DIR, or into the run folder",
    "save_safetensors": "weights are always saved as safetensors",
    "include_tokens_per_second": "train/tokens_per_second is always logged",
    "keep_linebreaks": "line breaks are always kept",
    "low_cpu_mem_usage": "weights always load that way",
    "use_mps_device": "Apple GPUs are used without it",
    "sharded_ddp": "use fsdp or deepspeed to shard",
    "include_inputs_for_metrics": _ONLY_SUMS,
    "fp16_opt_level": _DROPPED,
    "fp16_backend": _DROPPED,
    "half_precision_backend": _DROPPED,
    "tpu_num_cores": _DROPPED,
    "tpu_metrics_debug": _DROPPED,
    "jit_mode_eval": _DROPPED,
    "use_ipex": _DROPPED,
    "past_index": _DROPPED,
    "use_legacy_prediction_loop": _DROPPED,
    "mp_parameters": _DROPPED,
    "ray_scope": _DROPPED,
    "_n_gpu": _DROPPED,
}
# Trainer still has these options, but they steer code that hf-clm replaces. They get a notice too.
REPLACED = {
    "eval_do_concat_batches": _ONLY_SUMS,
    "eval_use_gather_object": _ONLY_SUMS,
    "eval_accumulation_steps": _ONLY_SUMS,
    "include_for_metrics": _ONLY_SUMS,
    "prediction_loss_only": _ONLY_SUMS,
    "batch_eval_metrics": _ONLY_SUMS,
    "remove_unused_columns": "only the column with the tokens is read",
    "dataloader_pin_memory": "batches always reach a GPU through pinned memory",
    "dataloader_persistent_workers": "workers only slice the token store, and start anew each epoch at little cost",
    "length_column_name": "lengths come from the token store",
    "logging_nan_inf_filter": "a non-finite loss is logged as null",
    "enable_jit_checkpoint": "SIGTERM always saves a checkpoint",
    "hub_always_push": "a checkpoint always waits for the push of the one before",
    "do_predict": "there is no test set to predict on",
    "use_cache": "training keeps no key-value cache, and exports keep the model's own setting",
}
