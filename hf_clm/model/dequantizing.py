"""Twins of a quantized model with plain layers. peft would round a merged weight to 4 or 8 bits again."""

import copy
import warnings
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_clm.model import quantization
from hf_clm.model.anatomy import has_adapters, language_model
from hf_clm.model.quantization import QuantizedLayer
from hf_clm.model.skeleton import empty_model
from hf_clm.model.twin import Model, twin_of

if TYPE_CHECKING:
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTuner


def plain_twin_of(model: Model, weights: Mapping[str, Tensor]) -> Model:
    """As `twin_of`, on the host and without quantization. `fill` gives the layers that had it their weights."""
    quantized = {f"{name}.weight" for name in quantization.quantized_layers(model)}
    own = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    not_gathered = {name: value.cpu() for name, value in own.items() if name not in quantized and name not in weights}
    return twin_of(cast(Model, plain_skeleton_of(model)), {**not_gathered, **weights})


def plain_skeleton_of(model: nn.Module) -> nn.Module:
    """The model without quantization and without weights, but with its adapters' layers."""
    base = language_model(model)
    config = copy.deepcopy(base.config)
    del config.quantization_config
    with torch.random.fork_rng(devices=[]):
        skeleton = empty_model(config, base.dtype, model_class=type(base))
        if base.can_generate():
            skeleton.generation_config = copy.deepcopy(base.generation_config)
        return _with_adapters_of(model, skeleton) if has_adapters(model) else skeleton


def _with_adapters_of(model: "PeftModel", skeleton: PreTrainedModel) -> "PeftModel":
    (first_name, first_config), *others = copy.deepcopy(model.peft_config).items()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # peft has said it all when the model got its adapters
        adapted = type(model)(skeleton, first_config, first_name, low_cpu_mem_usage=True)
        for name, config in others:
            adapted.add_adapter(name, config, low_cpu_mem_usage=True)
    cast("BaseTuner", adapted.base_model).set_adapter(model.active_adapters)
    return adapted


def fill(plain: nn.Module, quantized: QuantizedLayer) -> None:
    plain.weight = nn.Parameter(weight_for(plain, quantized), requires_grad=False)


def weight_for(plain: nn.Module, quantized: QuantizedLayer) -> Tensor:
    """The weight of a plain twin's layer, in float32 and on the host."""
    weight = quantization.dequantized_weight(quantized).to("cpu", torch.float32)
    return weight.T.contiguous() if isinstance(plain, Conv1D) else weight


def compute_without_rounding(twin: nn.Module) -> None:
    """Have a twin's quantized layers compute in the type of its other weights, so that it can be compared closely."""
    quantization.compute_in(twin, language_model(twin).dtype)
    for layer in quantization.quantized_layers(twin).values():
        if not quantization.is_4bit(layer):  # an 8-bit layer rounds its inputs to 8 bits too
            layer.forward = partial(_plain_forward, layer)  # type: ignore[method-assign]


def _plain_forward(layer: QuantizedLayer, inputs: Tensor) -> Tensor:
    return nn.functional.linear(inputs, quantization.dequantized_weight(layer).to(inputs.dtype), layer.bias)
