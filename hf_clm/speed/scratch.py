"""Memory that one layer after another uses for a passing copy of its weight, on a CPU.

glibc cannot give a freed, aligned block to the next request of the same size. With a new tensor for each layer, the
process would grow by about half of the whole model in float32.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_clm.system.device import device_at

_buffers: dict[torch.dtype, Tensor] = {}


def serves(tensor: Tensor) -> bool:
    """Whether a copy of this belongs here. A compiler plans its own memory, and a fake tensor has none."""
    return not torch.compiler.is_compiling() and type(tensor.data) is Tensor and device_at(tensor.device).is_cpu


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Its values last until the next call with this type."""
    size = math.prod(shape)
    if dtype not in _buffers or len(_buffers[dtype]) < size:
        _buffers[dtype] = torch.empty(size, dtype=dtype)
    return _buffers[dtype][:size].view(*shape)


def copy_of(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """On any device. It may be written to, and must be used before the next one is made."""
    return empty(tensor.shape, dtype).copy_(tensor) if serves(tensor) else tensor.to(dtype, copy=True)
