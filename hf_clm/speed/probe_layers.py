"""Quantized layers as the start-up check runs them: plain ones, with the weights that bitsandbytes dequantizes.

Their own forward cannot judge a speed-up. It rounds whatever the trial's precision is, and in 8 bits it rounds by the
rest of the batch, so two right layouts would differ by as much as a wrong one.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_clm.model import quantization
from hf_clm.model.quantization import QuantizedLayer
from hf_clm.speed.quantized_weight import scales_of_8bit, served_layers, settle_scales, state_of_4bit
from hf_clm.system.attributes import replaced
from hf_clm.system.device import device_at

_LARGE_LAYER = 2**19  # weights
_FRESH_SCALE = 0.05  # The largest weight of a block. The weights are then about as large as a new model's.


@contextmanager
def plain_quantized_layers(model: nn.Module, *, fresh: bool) -> Iterator[None]:
    """With `fresh`, the weights are as small as a new model's. Backward dequantizes again, so none is kept."""
    layers = set(served_layers(model))
    with ExitStack() as stack:
        for layer in layers:
            settle_scales(layer)
            stack.callback(settle_scales, layer)
            stack.enter_context(replaced(layer, forward=partial(checkpoint, _plain, layer, use_reentrant=False)))
            if quantization.is_4bit(layer):
                stack.enter_context(replaced(state_of_4bit(layer), dtype=torch.float32))
            if fresh:
                stack.enter_context(_with_fresh_scales(layer))
        for module in model.modules() if layers else ():
            if getattr(module, "lora_variant", None) and module.base_layer in layers:  # DoRA dequantizes by itself.
                stack.enter_context(replaced(module, forward=partial(checkpoint, module.forward, use_reentrant=False)))
        yield


def _plain(layer: QuantizedLayer, inputs: Tensor) -> Tensor:
    device = device_at(inputs.device)
    if device.is_cpu and layer.in_features * layer.out_features >= _LARGE_LAYER:
        device.release_memory()  # Otherwise the earlier layers' copies add up, as scratch.py explains.
    weight = quantization.dequantized_weight(layer).to(inputs.dtype)
    return F.linear(inputs, weight, None if layer.bias is None else layer.bias.to(inputs.dtype))


@contextmanager
def _with_fresh_scales(layer: QuantizedLayer) -> Iterator[None]:
    with ExitStack() as stack:
        if not quantization.is_4bit(layer):
            stack.enter_context(replaced(layer.state, SCB=torch.full_like(scales_of_8bit(layer), _FRESH_SCALE)))
        elif (state := state_of_4bit(layer)).nested:
            stack.enter_context(replaced(state, offset=torch.full_like(state.offset, _FRESH_SCALE)))
            stack.enter_context(replaced(state.state2, absmax=torch.full_like(state.state2.absmax, _FRESH_SCALE / 2)))
        else:
            stack.enter_context(replaced(state, absmax=torch.full_like(state.absmax, _FRESH_SCALE)))
        yield
