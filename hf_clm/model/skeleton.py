"""Models without their weights, for planning, and small ones that stand in for a model too large to probe."""

import copy
import inspect
import math
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from hf_clm.model.anatomy import language_model, parameter_count
from hf_clm.system import internals
from hf_clm.system.device import Device

_PROBED_WHOLE = 500e6  # parameters
_CHECKED_SHARE = 0.6  # of the device's memory


def empty_model(config: Any, dtype: torch.dtype, kind: Any = None, trust_remote_code: bool = False) -> Any:
    with torch.device("meta"), internals.zero_init_off():
        return _build(config, dtype, kind, trust_remote_code)


def is_built_from_its_config(model: nn.Module) -> bool:
    """False for a user's class whose constructor needs more, which only the user can load again."""
    try:
        inspect.signature(type(model).__init__).bind(model, model.config)
    except TypeError:
        return False
    return True


def _build(config: Any, dtype: torch.dtype, kind: Any, trust_remote_code: bool = False) -> Any:
    if kind is not None:
        return kind(config).to(dtype)
    return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)


def stand_in(model: nn.Module, device: Device, sharded: bool) -> nn.Module:
    """The model itself, on the device. For one that is too large to check, a fresh one with a layer of each kind."""
    too_large = _too_large(model, device, sharded)
    if not (sharded and too_large) and not hasattr(model, "hf_device_map"):
        model.to(device.place)
    if not too_large:
        return model
    return with_few_layers(model).to(device.place)


def with_few_layers(model: nn.Module) -> nn.Module:
    """A fresh model like this one, with a layer of each kind."""
    real = language_model(model)
    config = copy.deepcopy(real.config)
    text = config.get_text_config()
    kinds = list(dict.fromkeys(getattr(text, "layer_types", None) or []))
    text.num_hidden_layers = min(text.num_hidden_layers, max(2, len(kinds)))
    if kinds:
        text.layer_types = (kinds * 2)[: text.num_hidden_layers]
    with torch.random.fork_rng([]), internals.zero_init_off():
        fresh = _build(config, next(real.parameters()).dtype, type(real))
        if real is not model:
            from peft import get_peft_model

            fresh = get_peft_model(fresh, copy.deepcopy(model.active_peft_config))
    return fresh


def _too_large(model: nn.Module, device: Device, sharded: bool) -> bool:
    if sharded:
        return parameter_count(model) >= _PROBED_WHOLE or internals.is_partitioned(model)
    # The check makes a float32 copy of weights that are held in half precision.
    with_copy = 6 * sum(p.numel() for p in model.parameters() if p.element_size() == 2)
    return with_copy > _CHECKED_SHARE * (device.capacity() or math.inf)
