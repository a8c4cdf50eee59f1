"""A user's DeepSpeed file, completed from the arguments. The file on disk is never changed."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import TrainingArguments

from hf_clm.config import launch
from hf_clm.config.files import parse_json, read_mapping
from hf_clm.config.training_options import TrainingOptions
from hf_clm.errors import UserError, missing_package, raise_all
from hf_clm.system.types import Json, JsonObject

INSTALL = "DS_BUILD_OPS=0 pip install deepspeed ninja"
_BATCH_KEYS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")
# Values that both sides can state. The file's is adopted where the user gave no argument.
_SHARED = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
}
# DeepSpeed takes these with or without the prefix stage3_. Trainer and accelerate know only the long names.
STAGE3_KEYS = (
    *("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold", "max_live_parameters"),
    *("max_reuse_distance", "gather_16bit_weights_on_model_save", "module_granularity_threshold"),
    *("use_all_reduce_for_fetch_params", "allgather_sequential"),
)
ZERO_ALIASES = {
    **{key: f"stage3_{key}" for key in STAGE3_KEYS},
    "stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
}
# Where Trainer or accelerate fills in an "auto". They refuse any other.
_FILLED = {
    *_SHARED,
    *("train_batch_size", "optimizer.params.betas", "scheduler.params.warmup_min_lr"),
    *("scheduler.params.total_num_steps", "zero_optimization.reduce_bucket_size"),
    *("zero_optimization.stage3_prefetch_bucket_size", "zero_optimization.stage3_param_persistence_threshold"),
}


def load(source: dict | str) -> JsonObject:
    if isinstance(source, dict):
        config = copy.deepcopy(source)
    elif source.lstrip().startswith("{"):
        config = parse_json(source, "deepspeed")
    else:
        config = read_mapping(Path(source).expanduser())
    _rename(config, "bfloat16", "bf16", source)
    if isinstance(config.get("zero_optimization"), bool):  # its oldest form
        config["zero_optimization"] = {"stage": int(config["zero_optimization"])}
    for block in ("zero_optimization", "optimizer", "scheduler", "bf16", "fp16", "compile"):
        if not isinstance(config.get(block, {}), dict):
            raise UserError(f"{_label(source)}: {block} must be a mapping, not {config[block]!r}.")
    for block in ("optimizer.params", "scheduler.params"):
        if not isinstance(_get(config, block), dict | None):
            raise UserError(f"{_label(source)}: {block} must be a mapping, not {_get(config, block)!r}.")
    zero = config.get("zero_optimization", {})
    for key in {"cpu_offload", "cpu_offload_param"} & zero.keys():
        if zero.pop(key):
            zero[key] = {"device": "cpu"}
    for old, new in ZERO_ALIASES.items():
        _rename(zero, old, new, source)
    compiling = config.pop("compile", {})
    if compiling.get("deepcompile") or compiling.get("enabled"):
        raise UserError(
            f"{_label(source)}: the compile block is not supported, since hf-clm compiles the model itself. "
            "Remove it, and set torch_compile: true."
        )
    if (stage := config.get("zero_optimization", {}).get("stage", 0)) not in (0, 1, 2, 3):
        raise UserError(f"{_label(source)}: zero_optimization.stage must be 0, 1, 2 or 3, not {stage!r}.")
    for key in ("tensor_parallel.autotp_size", "sequence_parallel_size"):
        if _get(config, key) not in (None, 0, 1):
            raise UserError(f"{_label(source)}: {key} splits a sample over processes, which we do not. Remove it.")
    return config


def _rename(block: JsonObject, old: str, new: str, source: dict | str) -> None:
    if old in block and block.setdefault(new, block[old]) != block.pop(old):
        raise UserError(f"{_label(source)}: {old} and {new} are one setting, with different values. Keep one of them.")


def _without_unfilled(block: JsonObject, prefix: str = "") -> JsonObject:
    """An "auto" that nothing fills in is left to DeepSpeed's default."""
    return {
        key: _without_unfilled(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in block.items()
        if value != "auto" or f"{prefix}{key}" in _FILLED
    }


class StatedValue(NamedTuple):
    """A value that the file fixes."""

    key: str  # in the file
    name: str  # of our option
    value: Json


def stated_values(config: JsonObject) -> Iterator[StatedValue]:
    for key, name in _SHARED.items():
        if _get(config, key) not in (None, "auto"):
            yield StatedValue(key, name, _get(config, key))
    betas = _get(config, "optimizer.params.betas")
    if isinstance(betas, list) and len(betas) == 2:
        yield StatedValue("optimizer.params.betas", "adam_beta1", betas[0])
        yield StatedValue("optimizer.params.betas", "adam_beta2", betas[1])
    if _get(config, "train_batch_size") not in (None, "auto"):
        yield StatedValue("train_batch_size", "global_batch_size", config["train_batch_size"])


def states(config: JsonObject, name: str) -> bool:
    """Whether the file fixes the value of this option of ours."""
    return any(stated.name == name for stated in stated_values(config))


def adopt(stated: StatedValue, settings: JsonObject, source: dict | str) -> None:
    """Put the file's value into `settings`, unless they have one. Raises if theirs is another."""
    if settings.get(stated.name) is None:
        settings[stated.name] = stated.value
    elif settings[stated.name] != stated.value:
        raise UserError(conflict(source, stated, settings[stated.name]))


def config_of(args: TrainingArguments) -> JsonObject:
    """The DeepSpeed config in settled arguments. It is empty for a run without DeepSpeed."""
    return args.deepspeed if isinstance(args.deepspeed, dict) else {}


def complete(args: TrainingOptions) -> JsonObject:
    """The file's settings, with "auto" wherever the arguments decide. Options left open get the file's values."""
    raise_all(missing_package("deepspeed", "deepspeed", INSTALL))
    source = args.deepspeed or {}
    config = _without_unfilled(load(source))
    global_batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * launch.world_size()
    settings = {**vars(args), "global_batch_size": global_batch}
    conflicts = []
    for stated in stated_values(config):
        try:
            adopt(stated, settings, source)
        except UserError as error:
            conflicts.append(str(error))
        if stated.name != "global_batch_size":
            setattr(args, stated.name, settings[stated.name])
    raise_all(conflicts)

    for key in (*_BATCH_KEYS, "gradient_clipping"):
        config[key] = "auto"
    zero = config.setdefault("zero_optimization", {"stage": 0})
    zero.setdefault("stage", 0)
    if zero["stage"] == 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    if "optimizer" in config:
        config.setdefault("zero_allow_untested_optimizer", True)  # as Trainer sets it for its own
        parameters = config["optimizer"]["params"] = config["optimizer"].get("params") or {}
        parameters.setdefault("lr", "auto")
        if "adam" in str(config["optimizer"].get("type")).lower():
            for key in ("betas", "eps", "weight_decay"):
                parameters.setdefault(key, "auto")
    if "scheduler" in config:
        args.cycle_beta1 = False
    for name in ("bf16", "fp16"):
        config.setdefault(name, {}).setdefault("enabled", "auto")
    # Without this a non-finite gradient reaches the weights in every mode but fp16.
    config["bf16"].setdefault("check_grad_overflow", True)
    config.setdefault("steps_per_print", 10**12)
    return config


def conflict(source: dict | str, stated: StatedValue, ours: Json) -> str:
    return (
        f"{_label(source)} sets {stated.key} to {stated.value}, but {stated.name} is {ours}. "
        f'Make them agree, or set {stated.key} to "auto" in the file.'
    )


def leaves_open(config: JsonObject, precision: str) -> bool:
    """Whether the file lets the arguments turn on "fp16" or "bf16"."""
    return _get(config, f"{precision}.enabled") == "auto" and autocast_dtype(config) is None


def use_autocast(config: JsonObject) -> None:
    # With no module listed, gradients are reduced in float32 too.
    config.setdefault("torch_autocast", {"enabled": True, "dtype": "bfloat16", "lower_precision_safe_modules": []})


def autocast_dtype(config: JsonObject) -> torch.dtype | None:
    if not _get(config, "torch_autocast.enabled"):
        return None
    is_bfloat16 = "b" in str(_get(config, "torch_autocast.dtype"))  # DeepSpeed takes many spellings
    return torch.bfloat16 if is_bfloat16 else torch.float16


def offloads(config: JsonObject, what: str) -> bool:
    """Whether the file moves the "optimizer" or "param" state off the device."""
    return _get(config, f"zero_optimization.offload_{what}.device") in ("cpu", "nvme")


def _label(source: dict | str) -> str:
    return source if isinstance(source, str) and not source.lstrip().startswith("{") else "the deepspeed config"


def _get(config: Json, dotted: str) -> Json:
    for part in dotted.split("."):
        config = config.get(part) if isinstance(config, dict) else None
    return config
