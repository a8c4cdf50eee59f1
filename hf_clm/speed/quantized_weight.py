"""A weight that bitsandbytes holds in 4 or 8 bits. It is dequantized for one matmul at a time, and never kept so."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_clm.model import quantization
from hf_clm.model.quantization import QuantizedLayer
from hf_clm.speed import scratch

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState
    from bitsandbytes.nn import Int8Params, Linear8bitLt, Params4bit

_INT8 = "int8"
_LARGEST_INT8 = 127
_NESTED_BLOCK = 256  # So many quantized scales share one scale of their own.


def served_layers(model: nn.Module) -> list[QuantizedLayer]:
    """bitsandbytes' layers that do nothing but multiply by a frozen, quantized weight."""
    layers = quantization.quantized_layers(model).values()
    if not layers:
        return []
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    plain_forwards = (Linear4bit.forward, Linear8bitLt.forward)
    return [layer for layer in layers if type(layer).forward in plain_forwards and _is_quantized(layer)]


def _is_quantized(layer: QuantizedLayer) -> bool:
    if quantization.is_4bit(layer):
        state = state_of_4bit(layer)
        return state is not None and not getattr(state, "packing_format_for_cpu", False)
    return layer.weight.dtype == torch.int8


def state_of_4bit(layer: QuantizedLayer) -> "QuantState":
    return cast("QuantState", cast("Params4bit", layer.weight).quant_state)


def scales_of_8bit(layer: QuantizedLayer) -> Tensor:
    """Once they are settled."""
    return cast(Tensor, cast("Linear8bitLt", layer).state.SCB)


def settle_scales(layer: QuantizedLayer) -> None:
    """Leave an 8-bit layer's scales in its state and nowhere else, as its own first call does."""
    if quantization.is_4bit(layer):
        return
    layer = cast("Linear8bitLt", layer)
    weight = cast("Int8Params", layer.weight)
    if layer.state.SCB is not None:  # DoRA may have put them there, and other values may have come into the weight.
        weight.SCB = layer.state.SCB
    weight.CB = weight.data
    layer.init_8bit_state()


@dataclass(frozen=True)
class QuantizedWeight:
    """In the plain types that an operator of torch's can take."""

    tensors: list[Tensor]  # The codes and their scales. Quantized scales add their own scales, table and offset.
    kind: str  # nf4, fp4 or int8
    block: int  # So many weights share a scale.
    shape: list[int]  # outputs, inputs

    @classmethod
    def of(cls, layer: QuantizedLayer) -> "QuantizedWeight":
        shape = [layer.out_features, layer.in_features]
        if not quantization.is_4bit(layer):
            return cls([layer.weight.data, scales_of_8bit(layer)], _INT8, layer.in_features, shape)
        state = state_of_4bit(layer)
        tensors = [layer.weight.data, state.absmax]
        if state.nested:
            tensors += [state.state2.absmax, state.state2.code, state.offset]
        return cls(tensors, state.quant_type, state.blocksize, shape)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """It may be written to, and must be used before the next weight is dequantized."""
        codes, scales, *of_scales = self.tensors
        if self.kind == _INT8:
            return scratch.copy_of(codes, dtype).mul_(scales[:, None] / _LARGEST_INT8)
        operators = torch.ops.bitsandbytes
        if of_scales:
            their_scales, table, offset = of_scales
            scales = operators.dequantize_blockwise(scales, their_scales, table, _NESTED_BLOCK, torch.float32) + offset
        if dtype == torch.float32 and scratch.serves(codes) and 2 * codes.nbytes == len(scales) * self.block:
            return self._dequantized_in_scratch(codes.view(torch.uint8).flatten(), scales)
        return operators.dequantize_4bit(codes, scales, self.block, self.kind, self.shape, dtype)

    def _dequantized_in_scratch(self, codes: Tensor, scales: Tensor) -> Tensor:
        """For whole blocks. bitsandbytes' kernel for a CPU is no faster, and always makes a new tensor."""
        weight = scratch.empty(self.shape, torch.float32)
        indices = scratch.empty(codes.shape, torch.int32).copy_(codes)
        torch.index_select(_pairs_by_byte(self.kind), 0, indices, out=weight.flatten().view(torch.int64))
        weight.view(-1, self.block).mul_(scales[:, None])
        return weight

    def linear(self, inputs: Tensor) -> Tensor:
        """inputs @ weightᵀ, in the inputs' type."""
        return _product(inputs, self.tensors, self.kind, self.block, self.shape, backward=False)


@cache
def _pairs_by_byte(kind: str) -> Tensor:
    """For each byte, the two float32 values that it stands for, as one number of 64 bits."""
    all_bytes = torch.arange(256, dtype=torch.uint8)
    values = torch.ops.bitsandbytes.dequantize_4bit(all_bytes, torch.ones(1), 512, kind, [1, 512], torch.float32)
    return values.flatten().view(torch.int64)


# As an operator it is opaque to the compiler, which would otherwise keep every dequantized weight for backward.
@torch.library.custom_op("hf_clm::quantized_product", mutates_args=())
def _product(inputs: Tensor, tensors: list[Tensor], kind: str, block: int, shape: list[int], backward: bool) -> Tensor:
    weight = QuantizedWeight(tensors, kind, block, shape).dequantized(inputs.dtype)
    return inputs @ weight if backward else F.linear(inputs, weight)


@_product.register_fake
def _empty_product(
    inputs: Tensor, tensors: list[Tensor], kind: str, block: int, shape: list[int], backward: bool
) -> Tensor:
    out_features, in_features = shape
    return inputs.new_empty(*inputs.shape[:-1], in_features if backward else out_features)


class _Context(torch.autograd.function.FunctionCtx):
    """What _product keeps for backward."""

    saved_tensors: tuple[Tensor, ...]
    settings: Sequence[object]
    is_backward: bool


def _keep_weight(ctx: _Context, inputs: tuple, output: Tensor) -> None:
    _, tensors, *ctx.settings, ctx.is_backward = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: _Context, gradient: Tensor) -> tuple[object, ...]:
    tensors = list(ctx.saved_tensors)
    for_inputs = _product(gradient, tensors, *ctx.settings, backward=not ctx.is_backward)
    return for_inputs, [None] * len(tensors), None, None, None, None


_product.register_autograd(_gradients, setup_context=_keep_weight)
