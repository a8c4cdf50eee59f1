"""Gradient clipping by torch's fused Adam itself, which reads a scale and a skip flag as it does for loss scaling."""

import torch
from torch import Tensor
from torch.optim import Optimizer

_EPSILON = 1e-6  # as in torch's clip_grad_norm_


def is_fused_adam(optimizer: Optimizer) -> bool:
    """Such an optimizer obeys its `grad_scale` and `found_inf` on the device."""
    if type(optimizer) not in (torch.optim.AdamW, torch.optim.Adam):
        return False
    for group in optimizer.param_groups:
        if not group.get("fused") or any(type(parameter) is not torch.nn.Parameter for parameter in group["params"]):
            return False
    return True


def clip_in_step(optimizer: Optimizer, max_norm: float) -> Tensor:
    """Returns the norm. The gradients are scaled when the optimizer reads them."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
    optimizer.grad_scale = ((norm.float() + _EPSILON) / max_norm).clamp(min=1)  # type: ignore[attr-defined]
    return norm
