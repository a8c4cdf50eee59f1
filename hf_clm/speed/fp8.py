"""Float8 matmuls in the blocks, through torchao. Weights and exports keep their type."""

import torch
from torch import nn

from ..errors import UserError
from ..model.anatomy import blocks


def check_device(device: torch.device, emulate: bool) -> None:
    if not emulate and (device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9)):
        raise UserError("fp8 needs an NVIDIA GPU of compute capability 8.9 or later. Remove it, or set fp8: emulate.")


def convert(model: nn.Module, emulate: bool) -> int:
    """Returns the number of layers converted."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def suits(layer: nn.Module, name: str = "") -> bool:
        return type(layer) is nn.Linear and layer.in_features % 16 == 0 and layer.out_features % 16 == 0

    count = sum(suits(layer) for block in blocks(model) for layer in block.modules())
    if not count:
        raise UserError("fp8 found no nn.Linear layers whose sides are multiples of 16 (GPT-2 has none). Remove it.")
    config = Float8LinearConfig(emulate=emulate, pad_inner_dim=True)
    for block in blocks(model):
        convert_to_float8_training(block, module_filter_fn=suits, config=config)
    return count
