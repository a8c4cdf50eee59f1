"""A base model in 4 or 8 bits, through bitsandbytes."""

import torch
from torch import nn
from transformers import BitsAndBytesConfig

from hf_clm.config.arguments import ModelArguments


def config_of(options: ModelArguments, dtype: torch.dtype) -> BitsAndBytesConfig:
    if options.load_in_8bit:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=options.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=options.use_bnb_nested_quant,
        bnb_4bit_compute_dtype=dtype,
    )


def describe(model: nn.Module) -> str | None:
    """For the plan. None for a model that is not quantized."""
    if getattr(model, "is_loaded_in_4bit", False):
        return "4-bit linear layers"
    return "8-bit linear layers" if getattr(model, "is_loaded_in_8bit", False) else None
