"""A user's DeepSpeed file, completed from the arguments. The file on disk is never changed."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_clm.config import launch
from hf_clm.config.files import parse_json, read_mapping
from hf_clm.errors import UserError, missing_package, raise_all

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


def load(source: dict | str) -> dict[str, Any]:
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


def _rename(block: dict[str, Any], old: str, new: str, source: dict | str) -> None:
    if old in block and block.setdefault(new, block[old]) != block.pop(old):
        raise UserError(f"{_label(source)}: {old} and {new} are one setting, with different values. Keep one of them.")


def _without_unfilled(block: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """An "auto" that nothing fills in is left to DeepSpeed's default."""
    return {
        key: _without_unfilled(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in block.items()
        if value != "auto" or f"{prefix}{key}" in _FILLED
    }


def stated_arguments(config: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """The values that the file fixes, as (its key, our key, value)."""
    for key, name in _SHARED.items():
        if _get(config, key) not in (None, "auto"):
            yield key, name, _get(config, key)
    if isinstance(betas := _get(config, "optimizer.params.betas"), list) and len(betas) == 2:
        yield "optimizer.params.betas", "adam_beta1", betas[0]
        yield "optimizer.params.betas", "adam_beta2", betas[1]
    if _get(config, "train_batch_size") not in (None, "auto"):
        yield "train_batch_size", "global_batch_size", config["train_batch_size"]


def complete(args: Any) -> dict[str, Any]:
    """The file's settings, with the arguments' values wherever it is silent."""
    raise_all(missing_package("deepspeed", "deepspeed", INSTALL))
    config = _without_unfilled(load(args.deepspeed))
    global_batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * launch.world_size()
    conflicts = []
    for key, name, value in stated_arguments(config):
        ours = global_batch if name == "global_batch_size" else getattr(args, name)
        if ours is None:
            setattr(args, name, value)
        elif ours != value:
            conflicts.append(conflict(args.deepspeed, key, value, name, ours))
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


def conflict(source: dict | str, key: str, value: Any, name: str, ours: Any) -> str:
    return (
        f"{_label(source)} sets {key} to {value}, but {name} is {ours}. "
        f'Make them agree, or set {key} to "auto" in the file.'
    )


def leaves_open(config: dict[str, Any], precision: str) -> bool:
    """Whether the file lets the arguments turn on "fp16" or "bf16"."""
    return _get(config, f"{precision}.enabled") == "auto" and autocast_dtype(config) is None


def use_autocast(config: dict[str, Any]) -> None:
    # With no module listed, gradients are reduced in float32 too.
    config.setdefault("torch_autocast", {"enabled": True, "dtype": "bfloat16", "lower_precision_safe_modules": []})


def autocast_dtype(config: dict[str, Any]) -> str | None:
    if not _get(config, "torch_autocast.enabled"):
        return None
    return "bfloat16" if "b" in str(_get(config, "torch_autocast.dtype")) else "float16"


def offloads(config: dict[str, Any], what: str) -> bool:
    """Whether the file moves the "optimizer" or "param" state off the device."""
    return _get(config, f"zero_optimization.offload_{what}.device") in ("cpu", "nvme")


def _label(source: dict | str) -> str:
    return source if isinstance(source, str) and not source.lstrip().startswith("{") else "the deepspeed config"


def _get(config: Any, dotted: str) -> Any:
    for part in dotted.split("."):
        config = config.get(part) if isinstance(config, dict) else None
    return config
