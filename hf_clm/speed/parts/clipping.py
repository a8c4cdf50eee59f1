"""Gradient clipping folded into the fused optimizer's step, which saves a sweep over all the gradients."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers.training_args import OptimizerNames

from hf_clm.speed import usage
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning


class ClippingInStep(SpeedUp):
    name = "clipping inside AdamW"
    why_idle = "the optimizer is not torch's fused AdamW"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        args = setup.args
        # Loss scaling uses the optimizer's `grad_scale` itself, and the other backends clip their own shards.
        free = args.backend == "DDP" and not args.fp16 and setup.device.fused_adam_scales
        return args.fast and free and args.max_grad_norm > 0 and args.optim == OptimizerNames.ADAMW_TORCH_FUSED

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return dataclasses.replace(tuning, clips_in_step=True)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return self.name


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
    usage.mark(ClippingInStep.name)
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients)
    optimizer.grad_scale = ((norm.float() + 1e-6) / max_norm).clamp(min=1)
    return norm
