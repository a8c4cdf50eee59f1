"""Clipping and skipping by torch's fused Adam itself, which reads a scale and a flag as it does for loss scaling."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

_EPSILON = 1e-6  # As in torch's clip_grad_norm_.


def is_fused_adam(optimizer: Optimizer) -> bool:
    """Such an optimizer obeys its `grad_scale` and `found_inf` on the device. torch declares neither attribute."""
    if type(optimizer) not in (torch.optim.AdamW, torch.optim.Adam):
        return False
    for group in optimizer.param_groups:
        if not group.get("fused") or any(type(parameter) is not torch.nn.Parameter for parameter in group["params"]):
            return False
    return True


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    return torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])


def clip_in_step(optimizer: Optimizer, max_norm: float) -> Tensor:
    """Returns the norm. The gradients are scaled when the optimizer reads them."""
    norm = gradient_norm(parameter for group in optimizer.param_groups for parameter in group["params"])
    optimizer.grad_scale = ((norm.float() + _EPSILON) / max_norm).clamp(min=1)  # type: ignore[attr-defined]
    return norm


def skip_step_unless_finite(optimizer: Optimizer, norm: Tensor) -> None:
    optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
