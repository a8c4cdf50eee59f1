"""Gradient clipping folded into the fused optimizer's step, which saves a pass over all the gradients."""

from typing import Any

import torch
from torch import Tensor


def innermost(optimizer: Any) -> Any:
    """The optimizer under accelerate's and DeepSpeed's wrappers."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def is_fused_adam(optimizer: Any) -> bool:
    """Such an optimizer reads `grad_scale` and `found_inf` on the device, as it does for loss scaling."""
    return type(optimizer) in (torch.optim.AdamW, torch.optim.Adam) and all(
        group.get("fused") and all(type(parameter) is torch.nn.Parameter for parameter in group["params"])
        for group in optimizer.param_groups
    )


def clip_in_step(optimizer: Any, max_norm: float) -> Tensor:
    """Returns the norm. The gradients are scaled when the optimizer reads them."""
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients)
    optimizer.grad_scale = ((norm.float() + 1e-6) / max_norm).clamp(min=1)
    return norm
