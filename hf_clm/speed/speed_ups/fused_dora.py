"""DoRA as fused LoRA, times one factor for each output.

peft finds the adapter's matrix by running it on an identity matrix, and keeps several copies of the layer's output for
backward. With dropout on a quantized model, it also keeps every dequantized weight.
"""

from collections.abc import Mapping
from types import MethodType
from typing import Protocol

import torch
from torch import Tensor, nn

from hf_clm.speed import scratch, usage
from hf_clm.speed.objective import Forwards
from hf_clm.speed.quantized_weight import QuantizedWeight
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.speed.speed_ups import fused_lora


class FusedDora(SpeedUp):
    name = "fused DoRA"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        return fused_lora.may_fuse(tuning, setup) and bool(forwards(setup.model))

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_faster_layers(forwards)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "fused DoRA"


def forwards(model: nn.Module) -> Forwards:
    layers = fused_lora.suited_layers(model)
    if not layers:
        return {}
    from peft.tuners.lora.variants import DoraLinearVariant

    with_dora = [layer for layer in layers if list(map(type, layer.lora_variant.values())) == [DoraLinearVariant]]
    return {layer: MethodType(_forward, layer) for layer in with_dora}


class _DoraLayer(fused_lora.SuitedLayer, Protocol):
    lora_magnitude_vector: Mapping[str, nn.Linear]  # Of each, only `weight` is read.


def _forward(layer: _DoraLayer, inputs: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, inputs)
    usage.mark(FusedDora.name)
    (adapter,) = layer.scaling
    base = layer.base_layer
    dropped = layer.lora_dropout[adapter](inputs)
    adapted = fused_lora.adapted_output(layer, dropped, dropped)
    factors = layer.lora_magnitude_vector[adapter].weight / _row_norms(layer, adapter)
    output = factors * (adapted if base.bias is None else adapted - base.bias)
    if dropped is not inputs:  # The frozen layer gets the inputs without dropout. Its call adds the bias too.
        output = output + base(inputs - dropped)
    elif base.bias is not None:
        output = output + base.bias
    return output.to(adapted.dtype)


@torch.no_grad()  # DoRA treats them as constants.
def _row_norms(layer: _DoraLayer, adapter: str) -> Tensor:
    """Of the weight with the adapter's product added."""
    frozen = fused_lora.frozen_weight(layer.base_layer)
    if isinstance(frozen, QuantizedWeight):
        weight = frozen.dequantized(torch.float32)
    else:
        weight = scratch.copy_of(frozen, torch.float32)
    up = layer.lora_B[adapter].weight.float()
    down = layer.lora_A[adapter].weight.float()
    return torch.linalg.vector_norm(weight.addmm_(up, down, alpha=layer.scaling[adapter]), dim=1)
