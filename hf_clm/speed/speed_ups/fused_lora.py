"""A frozen layer and its LoRA adapter as one operation.

peft writes the adapter's output out in full, scales it and adds it, and so does backward. Here the scale is applied at
the adapter's narrow middle, and its second matmul adds straight into the layer's result.
"""

from collections.abc import Mapping
from types import MethodType
from typing import TYPE_CHECKING, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_clm.model.anatomy import has_adapters
from hf_clm.speed import usage
from hf_clm.speed.objective import Forwards
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.speed.speed_ups import onednn
from hf_clm.system.device import device_at

if TYPE_CHECKING:
    from peft.tuners.lora import Linear


class FusedLora(SpeedUp):
    name = "fused LoRA"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        # ZeRO-3 gathers a weight when its own module is called, and oneDNN replaces that call.
        uses_onednn = onednn.forwards in tuning.objective.faster_layers
        if not setup.args.fast or setup.backend.gathers_weights_in_hooks or uses_onednn:
            return False
        weight_types = {parameter.dtype for parameter in setup.model.parameters()}
        computes_in_one_type = setup.recipe.compute_dtype is not None or len(weight_types) == 1
        return computes_in_one_type and bool(forwards(setup.model))

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_faster_layers(forwards)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "fused LoRA"


def forwards(model: nn.Module) -> Forwards:
    if not has_adapters(model):
        return {}
    from peft.tuners.lora import Linear

    return {layer: MethodType(_forward, layer) for layer in model.modules() if type(layer) is Linear and _suits(layer)}


def _suits(layer: "Linear") -> bool:
    """One plain adapter on a plain frozen layer. peft's variants keep their own forward."""
    if layer.lora_variant or layer.merged or layer.disable_adapters or list(layer.lora_A) != layer.active_adapters:
        return False
    base = layer.base_layer
    is_frozen = not any(parameter.requires_grad for parameter in base.parameters())
    ups = list(layer.lora_B.values())
    return type(base) in (nn.Linear, Conv1D) and is_frozen and len(ups) == 1 and ups[0].bias is None


class _SuitedLayer(Protocol):
    """What a layer holds if it suits. peft's own annotations allow any module in each place."""

    base_layer: nn.Linear | Conv1D
    lora_A: Mapping[str, nn.Linear]
    lora_B: Mapping[str, nn.Linear]
    lora_dropout: Mapping[str, nn.Module]
    scaling: Mapping[str, float]
    disable_adapters: bool
    merged: bool

    def forward(self, inputs: Tensor) -> Tensor: ...


def _forward(layer: _SuitedLayer, inputs: Tensor) -> Tensor:
    # A user's loss may turn the adapter off for a while, as when the base model is the teacher.
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, inputs)
    usage.mark(FusedLora.name)
    (adapter,) = layer.scaling
    base = layer.base_layer
    down = layer.lora_A[adapter]
    up = layer.lora_B[adapter]
    scale = layer.scaling[adapter]
    dropped = layer.lora_dropout[adapter](inputs)
    if torch.compiler.is_compiling():  # The compiler fuses the sum itself.
        return base(inputs) + F.linear(F.linear(dropped, down.weight) * scale, up.weight)
    dtype = device_at(inputs.device).autocast_dtype() or base.weight.dtype
    weight = base.weight.t() if isinstance(base, Conv1D) else base.weight
    output = _FusedLora.apply(
        inputs.flatten(0, -2).to(dtype),
        None if dropped is inputs else dropped.flatten(0, -2).to(dtype),
        weight.to(dtype),
        None if base.bias is None else base.bias.to(dtype),
        down.weight.to(dtype),
        up.weight.to(dtype),
        scale,
    )
    return output.view(*inputs.shape[:-1], len(weight))


class _Context(torch.autograd.function.FunctionCtx):
    """What _FusedLora keeps for backward."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]
    scale: float
    has_dropout: bool


class _FusedLora(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        inputs: Tensor,
        dropped: Tensor | None,  # The adapter's input after dropout, if there is any.
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        ctx.scale = scale
        ctx.has_dropout = dropped is not None
        adapter_inputs = inputs if dropped is None else dropped
        middle = (adapter_inputs @ down.t()).mul_(scale)
        ctx.save_for_backward(adapter_inputs, middle, weight, down, up)
        return F.linear(inputs, weight, bias).addmm_(middle, up.t())

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        adapter_inputs, middle, weight, down, up = ctx.saved_tensors
        for_middle = (gradient @ up).mul_(ctx.scale)
        for_inputs = None
        for_dropped = None
        if ctx.needs_input_grad[0]:
            for_inputs = gradient @ weight
            if ctx.has_dropout:
                for_dropped = for_middle @ down
            else:
                for_inputs.addmm_(for_middle, down)
        # With the narrow side on the left, this product takes less than half the time on a CPU.
        for_up = (middle.t() @ gradient).t().contiguous()
        for_down = for_middle.t() @ adapter_inputs
        return for_inputs, for_dropped, None, None, for_down, for_up, None
