"""The weights that the start-up check computes with. The model's own are set aside and never written to."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_SPREAD = 0.02  # that of most models' initialisation
_PERIOD = 100_003  # a prime, so that the rows of a matrix cut from a repeated draw all differ
_STRIDE = 448  # between the starts of two tensors; a multiple of 64, since kernels want aligned addresses


class ProbeWeights:
    """The model's own weights, or fresh ones.

    In half precision a trained model's gradients are mostly rounding error in some tensors, and a fault could hide
    there. On fresh weights that error is small in every tensor. They are views of one draw, so they take little memory.
    """

    def __init__(self, model: nn.Module) -> None:
        self.parameters = {name: p for name, p in model.named_parameters() if type(p) is nn.Parameter}
        self.parameters = {name: p for name, p in self.parameters.items() if p.is_floating_point() and p.numel()}
        # An adapter's second matrix starts at zero, and so the first one's gradient would be zero too.
        trained = {name: p for name, p in self.parameters.items() if p.requires_grad}
        self.zero = {name for name, p in trained.items() if not p.detach().flatten()[0] and not p.detach().any()}
        self._draw = _SPREAD * torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0))
        self._pools: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    @contextmanager
    def in_place(self, fresh: bool, dtype: torch.dtype | None) -> Iterator[None]:
        own = {name: parameter.data for name, parameter in self.parameters.items()}
        try:
            for number, (name, parameter) in enumerate(self.parameters.items()):
                wanted = dtype or parameter.dtype
                if name in self.zero:
                    parameter.data = self._drawn(parameter, number, wanted)
                elif not fresh:
                    parameter.data = parameter.data.to(wanted)
                elif parameter.dim() > 1 or name.endswith("bias"):
                    parameter.data = self._drawn(parameter, number, wanted)
                else:  # a norm's gain
                    parameter.data = 1 + self._drawn(parameter, number, wanted)
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = own[name]

    def _drawn(self, like: Tensor, number: int, dtype: torch.dtype) -> Tensor:
        start = number * _STRIDE
        end, key = start + like.numel(), (like.device, dtype)
        if key not in self._pools or len(self._pools[key]) < end:
            self._pools[key] = self._draw.to(*key).repeat(end // _PERIOD + 2)
        return self._pools[key][start:end].view(like.shape)
