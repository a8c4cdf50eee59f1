"""What `accelerate launch` asks for through the environment, as our settings.

Left there, accelerate would act on it while the arguments, and all that reads them, say otherwise.
"""

import os
from collections.abc import Iterator, Mapping
from typing import Any

_FSDP_CONFIG = {
    "FSDP_VERSION": "version",
    "FSDP_RESHARD_AFTER_FORWARD": "reshard_after_forward",
    "FSDP_OFFLOAD_PARAMS": "cpu_offload",
    "FSDP_AUTO_WRAP_POLICY": "auto_wrap_policy",
    "FSDP_TRANSFORMER_CLS_TO_WRAP": "transformer_layer_cls_to_wrap",
    "FSDP_STATE_DICT_TYPE": "state_dict_type",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "cpu_ram_efficient_loading",
    "FSDP_ACTIVATION_CHECKPOINTING": "activation_checkpointing",
}


def _stated(name: str) -> str | None:
    value = os.environ.get(name, "")
    return None if value.lower() in ("", "no", "none", "false", "auto") else value


def precision() -> str | None:
    return _stated("ACCELERATE_MIXED_PRECISION")


def wants_cpu() -> bool:
    return str(_stated("ACCELERATE_USE_CPU")).lower() in ("true", "1")


def compiler() -> tuple[str, str | None] | None:
    """The backend and the mode for torch.compile."""
    backend, mode = _stated("ACCELERATE_DYNAMO_BACKEND"), _stated("ACCELERATE_DYNAMO_MODE")
    return (backend.lower(), None if mode == "default" else mode) if backend else None


def backend_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """DeepSpeed or FSDP, unless `given` chooses a backend itself."""
    if given.get("deepspeed") or given.get("fsdp"):
        return {}
    # Any Trainer on these backends leaves ACCELERATE_USE_… behind. Only the launcher sets the second name.
    if _stated("ACCELERATE_USE_DEEPSPEED") and "ACCELERATE_CONFIG_DS_FIELDS" in os.environ:
        found: dict[str, Any] = {"deepspeed": _stated("ACCELERATE_DEEPSPEED_CONFIG_FILE") or _deepspeed_config()}
        if "global_batch_size" not in given:
            found["gradient_accumulation_steps"] = _stated("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")
        found["max_grad_norm"] = _stated("ACCELERATE_GRADIENT_CLIPPING")
        return {key: value for key, value in found.items() if value is not None and key not in given}
    if _stated("ACCELERATE_USE_FSDP") and "FSDP_VERSION" in os.environ:
        config: dict[str, Any] = {key: os.environ[name] for name, key in _FSDP_CONFIG.items() if name in os.environ}
        config["min_num_params"] = int(float(os.environ.get("FSDP_MIN_NUM_PARAMS", 0)))
        return {"fsdp": True} if "fsdp_config" in given else {"fsdp": True, "fsdp_config": config}
    return {}


def _deepspeed_config() -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", 2))}
    for what in ("optimizer", "param"):
        prefix = f"ACCELERATE_DEEPSPEED_OFFLOAD_{what.upper()}"
        if device := _stated(f"{prefix}_DEVICE"):
            zero[f"offload_{what}"] = {"device": device, "nvme_path": _stated(f"{prefix}_NVME_PATH")}
    return {"zero_optimization": zero}


def problems() -> Iterator[str]:
    if precision() not in (None, "fp16", "bf16"):
        yield (
            f"accelerate launch asks for mixed_precision {precision()} (ACCELERATE_MIXED_PRECISION). "
            "Launch with no, fp16 or bf16; for float8, set fp8: true."
        )
    for name in ("ACCELERATE_USE_MEGATRON_LM", "ACCELERATE_USE_PARALLELISM_CONFIG"):
        if _stated(name):
            yield f"accelerate launch sets {name}, and only data parallelism is supported. Launch without it."
