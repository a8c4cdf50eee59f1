"""Keys from the legacy script, transformers 4 and run_clm.py, and what each means here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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
LEGACY_DEFAULTS: dict[str, dict[str, Any]] = {
    "num_epochs": {"max_steps_caps_epochs": True},
    "eval_data_dir": {"per_device_eval_batch_size": 1, "validation_split": "train"},
}


@dataclass(frozen=True)
class Renamed:
    """`new` may be `key.inner`, for an entry of a mapping. `translate` gives None if the value asks for nothing."""

    new: str
    type: Any = None
    translate: Callable[[Any], Any] = lambda value: value
    quiet: bool = False


def _if_true(result: Any) -> Callable[[Any], Any]:
    return lambda value: result if value else None


def _ratio(value: float) -> float | None:
    if not 0 <= value < 1:
        raise ValueError(f"must be at least 0 and below 1, not {value:g}. For a number of steps, use warmup_steps.")
    return value or None


RENAMED = {
    **{old: Renamed(new, quiet=True) for old, new in LEGACY.items()},
    "logger": Renamed("report_to", bool | str, lambda name: {True: "wandb", False: "none"}.get(name, name), quiet=True),
    "evaluation_strategy": Renamed("eval_strategy"),
    "evaluate_during_training": Renamed("eval_strategy", bool, _if_true("steps")),
    "warmup_ratio": Renamed("warmup_steps", float, _ratio),
    "no_cuda": Renamed("use_cpu", bool, _if_true(True)),
    "group_by_length": Renamed("train_sampling_strategy", bool, _if_true("group_by_length")),
    "dispatch_batches": Renamed("accelerator_config.dispatch_batches", bool),
    "split_batches": Renamed("accelerator_config.split_batches", bool),
    "torch_dtype": Renamed("dtype"),
    "per_gpu_train_batch_size": Renamed("per_device_train_batch_size"),
    "per_gpu_eval_batch_size": Renamed("per_device_eval_batch_size"),
    "adafactor": Renamed("optim", bool, _if_true("adafactor")),
    "push_to_hub_model_id": Renamed("hub_model_id"),
    "push_to_hub_token": Renamed("hub_token"),
    "use_auth_token": Renamed("token", bool | str, lambda token: token if isinstance(token, str) else None),
    "fsdp_min_num_params": Renamed("fsdp_config.min_num_params", int, lambda number: number or None),
    "fsdp_transformer_layer_cls_to_wrap": Renamed("fsdp_config.transformer_layer_cls_to_wrap", str),
    "gradient_checkpointing": Renamed("activation_checkpointing"),
    "gradient_checkpointing_kwargs": Renamed("activation_checkpointing_kwargs"),
    "torchdynamo": Renamed("torch_compile_backend"),
    "xpu_backend": Renamed("ddp_backend"),
}
# Joined with hub_model_id, so it has no single new name.
ORGANIZATION = "push_to_hub_organization"

RENAMED_VALUES = {("optim", "adamw_hf"): "adamw_torch", ("optim", "adamw_apex_fused"): "adamw_torch_fused"}

_GONE = "transformers 5 dropped it"
_SUMS = "evaluation keeps only sums, never predictions"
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
    "include_inputs_for_metrics": _SUMS,
    **dict.fromkeys(
        (
            *("fp16_opt_level", "fp16_backend", "half_precision_backend", "tpu_num_cores", "tpu_metrics_debug"),
            *("jit_mode_eval", "use_ipex", "past_index", "use_legacy_prediction_loop", "mp_parameters", "ray_scope"),
            "_n_gpu",
        ),
        _GONE,
    ),
}
# Trainer still has these, but they steer code that our order and loss replace, to the same result.
REPLACED = {
    "eval_do_concat_batches": _SUMS,
    "eval_use_gather_object": _SUMS,
    "eval_accumulation_steps": _SUMS,
    "include_for_metrics": _SUMS,
    "prediction_loss_only": _SUMS,
    "batch_eval_metrics": _SUMS,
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
