"""Gradient clipping folded into the fused optimizer's step, which saves a sweep over all the gradients."""

import dataclasses

from torch import Tensor
from transformers.training_args import OptimizerNames

from hf_clm.config.extensions import Extensions
from hf_clm.optim import clipping
from hf_clm.optim.wrappers import inner_optimizer
from hf_clm.speed import usage
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning


class ClippingInStep(SpeedUp):
    name = "clipping inside AdamW"
    why_idle = "the optimizer is not torch's fused AdamW"

    def obstacle(self, extensions: Extensions) -> str | None:
        if extensions.gradient_reader:
            return f"{extensions.gradient_reader} expects the gradient to be clipped"
        return None

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        args = setup.args
        # Loss scaling uses the optimizer's `grad_scale` itself, and the other backends clip their own shards.
        may_set_scale = setup.backend.keeps_plain_state and not args.fp16 and setup.device.fused_adam_scales
        is_fused_adamw = args.optim == OptimizerNames.ADAMW_TORCH_FUSED and not setup.extensions.optimizer
        return args.fast and may_set_scale and args.max_grad_norm > 0 and is_fused_adamw

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return dataclasses.replace(tuning, clips_in_step=True)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return self.name


def clip_if_in_step(tuning: Tuning, optimizer: object, max_norm: float) -> Tensor | None:
    """The gradient's norm, or None where Trainer must clip."""
    inner = inner_optimizer(optimizer)
    if not tuning.clips_in_step or not clipping.is_fused_adam(inner):
        return None
    usage.mark(ClippingInStep.name)
    return clipping.clip_in_step(inner, max_norm)
