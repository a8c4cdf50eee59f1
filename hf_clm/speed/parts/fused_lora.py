"""A frozen layer and its LoRA adapter as one operation.

peft writes the adapter's output out in full, scales it and adds it, and so does backward. Here the scale is applied at
the adapter's narrow middle, and its second matmul adds straight into the layer's result.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...device import Device
from ...model.anatomy import language_model
from .. import usage
from ..objective import Forwards
from ..speed_up import Setup, SpeedUp, Tuning


class FusedLora(SpeedUp):
    name = "fused LoRA"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        # ZeRO-3 gathers a weight when its own module is called, and oneDNN replaces that call.
        if not setup.args.fast or setup.args.backend == "ZeRO-3" or setup.device.onednn:
            return False
        one_type = setup.args.compute_dtype is not None or len({p.dtype for p in setup.model.parameters()}) == 1
        return one_type and bool(forwards(setup.device, setup.model))

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_objective(faster_layers=(*tuning.objective.faster_layers, partial(forwards, setup.device)))

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "fused LoRA"


def forwards(device: Device, model: nn.Module) -> Forwards:
    """For plain LoRA on plain frozen layers. peft's variants keep their own forward."""
    if language_model(model) is model:
        return {}
    from peft.tuners.lora import Linear

    found: Forwards = {}
    adapted: list[Linear] = [layer for layer in model.modules() if type(layer) is Linear]
    for layer in adapted:
        if layer.lora_variant or layer.merged or layer.disable_adapters:
            continue
        base, names = layer.base_layer, [name for name in layer.active_adapters if name in layer.lora_A]
        plain = type(base) in (nn.Linear, Conv1D) and not any(p.requires_grad for p in base.parameters())
        if plain and len(names) == 1 and layer.lora_B[names[0]].bias is None:
            name = names[0]
            modules = base, layer.lora_dropout[name], layer.lora_A[name], layer.lora_B[name]
            found[layer] = partial(_forward, device, *modules, layer.scaling[name])
    return found


def _forward(
    device: Device, base: nn.Linear, dropout: nn.Module, down: nn.Linear, up: nn.Linear, scale: float, inputs: Tensor
) -> Tensor:
    usage.mark(FusedLora.name)
    dropped = dropout(inputs)
    if torch.compiler.is_compiling():  # which fuses the sum itself
        return base(inputs) + F.linear(F.linear(dropped, down.weight) * scale, up.weight)
    dtype = device.autocast_dtype() or base.weight.dtype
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
        dropped: Tensor | None,  # the adapter's input, if it is another than the layer's
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        ctx.scale, ctx.has_dropout = scale, dropped is not None
        source = inputs if dropped is None else dropped
        middle = (source @ down.t()).mul_(scale)
        ctx.save_for_backward(source, middle, weight, down, up)
        return F.linear(inputs, weight, bias).addmm_(middle, up.t())

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        source, middle, weight, down, up = ctx.saved_tensors
        for_middle = (gradient @ up).mul_(ctx.scale)
        for_inputs = for_dropped = None
        if ctx.needs_input_grad[0]:
            for_inputs = gradient @ weight
            if ctx.has_dropout:
                for_dropped = for_middle @ down
            else:
                for_inputs.addmm_(for_middle, down)
        # With the narrow side on the left, this product takes less than half the time on a CPU.
        for_up = (middle.t() @ gradient).t().contiguous()
        return for_inputs, for_dropped, None, None, for_middle.t() @ source, for_up, None
