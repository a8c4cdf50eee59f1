"""Updates that weights in bfloat16 are too coarse to take."""

import math

import torch
from torch import nn

from hf_clm.config.training import ClmTrainingArguments
from hf_clm.system import console

_SAFE_RATE = 5e-4  # From this rate on, all but the largest weights move.
_BFLOAT16_PRECISION_BITS = 8
# These mark an optimizer that carries the rounding error along, or rounds at random.
_COMPENSATING_SETTINGS = ("stable_adamw", "use_kahan_summation=true", "bf16_stochastic_round=true")


def warn(
    args: ClmTrainingArguments, model: nn.Module | None, *, loaded_as: torch.dtype, has_float32_copies: bool
) -> None:
    """`model` is None where it is still to be loaded."""
    dtypes = {loaded_as} if model is None else _trained_dtypes(model)
    rate = args.learning_rate
    if torch.bfloat16 not in dtypes or not 0 < rate < _SAFE_RATE:
        return
    if has_float32_copies or _optimizer_compensates(args):
        return
    # Adam moves a weight by about the rate, and a move under half the gap to the next bfloat16 value is rounded away.
    frozen_above = 2.0 ** (math.floor(math.log2(rate)) + _BFLOAT16_PRECISION_BITS + 1)
    console.warn(
        f"the weights are bfloat16, which rounds an update of learning_rate {rate:g} away on any weight larger than "
        f"{frozen_above:.2g}. Those will never change, and in fine-tuning they are usually most of the model. "
        "Set dtype: float32 with bf16: true, which computes in bfloat16 over float32 weights, or train "
        "adapters alone, with lora_r."
    )


def _trained_dtypes(model: nn.Module) -> set[torch.dtype]:
    return {weight.dtype for weight in model.parameters() if weight.requires_grad}


def _optimizer_compensates(args: ClmTrainingArguments) -> bool:
    settings = f"{args.optim} {args.optim_args}".lower().replace(" ", "")
    return any(setting in settings for setting in _COMPENSATING_SETTINGS)
