"""What `accelerate launch` asks for, by its flags or its config file, as our settings.

The launcher hands all of it over in environment variables. If it were left there, accelerate would act on it while the
arguments, and all that reads them, say otherwise.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from hf_clm.system.types import Json, JsonObject

_FSDP_CONFIG_KEYS = {
    "FSDP_VERSION": "version",
    "FSDP_RESHARD_AFTER_FORWARD": "reshard_after_forward",
    "FSDP_OFFLOAD_PARAMS": "cpu_offload",
    "FSDP_AUTO_WRAP_POLICY": "auto_wrap_policy",
    "FSDP_TRANSFORMER_CLS_TO_WRAP": "transformer_layer_cls_to_wrap",
    "FSDP_STATE_DICT_TYPE": "state_dict_type",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "cpu_ram_efficient_loading",
    "FSDP_ACTIVATION_CHECKPOINTING": "activation_checkpointing",
}


class Compiler(NamedTuple):
    backend: str
    mode: str | None


def _stated(variable: str) -> str | None:
    """The launcher also sets variables for what it was not asked to do."""
    value = os.environ.get(variable, "")
    return None if value.lower() in ("", "no", "none", "false", "auto") else value


def precision() -> str | None:
    return _stated("ACCELERATE_MIXED_PRECISION")


def wants_cpu() -> bool:
    return str(_stated("ACCELERATE_USE_CPU")).lower() in ("true", "1")


def compiler() -> Compiler | None:
    backend = _stated("ACCELERATE_DYNAMO_BACKEND")
    mode = _stated("ACCELERATE_DYNAMO_MODE")
    if backend is None:
        return None
    return Compiler(backend.lower(), None if mode == "default" else mode)


def backend_settings(given: Mapping[str, Json]) -> JsonObject:
    """The settings for DeepSpeed or FSDP, unless `given` chooses a backend itself, or says `fsdp: false`."""
    if given.get("deepspeed") or given.get("fsdp"):
        return {}
    # Any Trainer on these backends leaves its ACCELERATE_USE_… variable behind. Only the launcher sets the second one.
    if _stated("ACCELERATE_USE_DEEPSPEED") and "ACCELERATE_CONFIG_DS_FIELDS" in os.environ:
        if given.get("deepspeed") == {}:  # an empty config stands for "no DeepSpeed"
            return {}
        settings = _deepspeed_settings()
        if "global_batch_size" in given:
            settings.pop("gradient_accumulation_steps", None)
        return {key: value for key, value in settings.items() if key == "deepspeed" or key not in given}
    if _stated("ACCELERATE_USE_FSDP") and "FSDP_VERSION" in os.environ and given.get("fsdp") is not False:
        if "fsdp_config" in given:
            return {"fsdp": True}
        return {"fsdp": True, "fsdp_config": _fsdp_config()}
    return {}


def _deepspeed_settings() -> JsonObject:
    settings: JsonObject = {"deepspeed": _stated("ACCELERATE_DEEPSPEED_CONFIG_FILE") or _deepspeed_config()}
    if accumulation := _stated("ACCELERATE_GRADIENT_ACCUMULATION_STEPS"):
        settings["gradient_accumulation_steps"] = int(accumulation)
    if clipping := _stated("ACCELERATE_GRADIENT_CLIPPING"):
        settings["max_grad_norm"] = float(clipping)
    return settings


def _deepspeed_config() -> JsonObject:
    zero: JsonObject = {"stage": int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", 2))}
    for state in ("optimizer", "param"):
        prefix = f"ACCELERATE_DEEPSPEED_OFFLOAD_{state.upper()}"
        if device := _stated(f"{prefix}_DEVICE"):
            zero[f"offload_{state}"] = {"device": device, "nvme_path": _stated(f"{prefix}_NVME_PATH")}
    return {"zero_optimization": zero}


def _fsdp_config() -> JsonObject:
    config: JsonObject = {"min_num_params": int(float(os.environ.get("FSDP_MIN_NUM_PARAMS", 0)))}
    for variable, key in _FSDP_CONFIG_KEYS.items():
        if text := os.environ.get(variable):
            config[key] = {"true": True, "false": False}.get(text.lower(), text)
    config["version"] = int(config["version"])
    if layers := config.get("transformer_layer_cls_to_wrap"):
        config["transformer_layer_cls_to_wrap"] = [name.strip() for name in layers.split(",")]
    return config


@contextmanager
def backend_hidden(*, deepspeed: bool, fsdp: bool) -> Iterator[None]:
    """Within this, accelerate takes the backend from the arguments alone. The keywords say which one they name."""
    # accelerate refuses a DeepSpeed config beside the launcher's own values, which are in that config by now.
    hidden = ["ACCELERATE_CONFIG_DS_FIELDS"]
    if deepspeed:
        # `accelerate launch --cpu` sets this, and accelerate then drops DeepSpeed without a word.
        hidden.append("ACCELERATE_USE_CPU")
    else:
        hidden.append("ACCELERATE_USE_DEEPSPEED")
    if not fsdp:
        hidden.append("ACCELERATE_USE_FSDP")
    values = {variable: os.environ.pop(variable) for variable in hidden if variable in os.environ}
    try:
        yield
    finally:
        os.environ.update(values)


def problems() -> Iterator[str]:
    if precision() not in (None, "fp16", "bf16"):
        yield (
            f"accelerate launch asks for mixed_precision {precision()} (ACCELERATE_MIXED_PRECISION). "
            "Launch with no, fp16 or bf16; for float8, set fp8: true."
        )
    for variable in ("ACCELERATE_USE_MEGATRON_LM", "ACCELERATE_USE_PARALLELISM_CONFIG"):
        if _stated(variable):
            yield f"accelerate launch sets {variable}, and only data parallelism is supported. Launch without it."
