"""The weights that the start-up check computes with. The model's own are set aside and never written to."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_STANDARD_DEVIATION = 0.02  # Most models are initialised with it.
_PERIOD = 100_003  # A prime, so that the rows of a matrix cut from a repeated draw all differ.
_STRIDE = 448  # Between the starts of two tensors. It is a multiple of 64, since kernels want aligned addresses.


class ProbeWeights:
    """The model's own weights, or fresh ones.

    In half precision a trained model's gradients are mostly rounding error in some tensors, and a fault could hide
    there. On fresh weights that error is small in every tensor. They are views of one draw, so they take little memory.
    """

    def __init__(self, model: nn.Module) -> None:
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if _is_plain(parameter)}
        # An adapter's second matrix starts at zero, and so the first one's gradient would be zero too.
        self._always_fresh = {
            name for name, parameter in self.parameters.items() if parameter.requires_grad and _is_zero(parameter)
        }
        self._draw = _STANDARD_DEVIATION * torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0))
        self._repeated_draws: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    @contextmanager
    def in_place(self, *, fresh: bool, dtype: torch.dtype | None) -> Iterator[None]:
        """Within this, the model has these weights. Without a `dtype`, each keeps its type."""
        own = {name: parameter.data for name, parameter in self.parameters.items()}
        try:
            for index, (name, parameter) in enumerate(self.parameters.items()):
                wanted_dtype = dtype or parameter.dtype
                if name in self._always_fresh:
                    parameter.data = self._random_like(parameter, index, wanted_dtype)
                elif not fresh:
                    parameter.data = parameter.data.to(wanted_dtype)
                elif parameter.dim() > 1 or name.endswith("bias"):
                    parameter.data = self._random_like(parameter, index, wanted_dtype)
                else:  # It is a norm's gain.
                    parameter.data = 1 + self._random_like(parameter, index, wanted_dtype)
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = own[name]

    def _random_like(self, parameter: Tensor, index: int, dtype: torch.dtype) -> Tensor:
        start = index * _STRIDE
        end = start + parameter.numel()
        key = (parameter.device, dtype)
        if key not in self._repeated_draws or len(self._repeated_draws[key]) < end:
            self._repeated_draws[key] = self._draw.to(parameter.device, dtype).repeat(end // _PERIOD + 2)
        return self._repeated_draws[key][start:end].view(parameter.shape)


def _is_plain(parameter: Tensor) -> bool:
    """A quantized weight is not."""
    return type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.numel() > 0


def _is_zero(parameter: Tensor) -> bool:
    """The first entry nearly always tells, which saves reading the whole model."""
    values = parameter.detach()
    return not values.flatten()[0] and not values.any()
