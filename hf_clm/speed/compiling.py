"""Whether, and in what units, to compile a model's body. The head's loss stays outside."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..model.anatomy import blocks, language_model

# Compiling takes about a minute and saves a fifth of the time or more.
_REPAYS_AFTER_SECONDS = 300
_EAGER_SHARE_OF_PEAK = 0.25
# Below this a pass waits on kernel launches, which CUDA graphs remove.
_LAUNCH_BOUND_SECONDS = 0.05
_PEAK_BF16_FLOPS = (
    *(("B200", 2250e12), ("H200 NVL", 835e12), ("H100 NVL", 835e12), ("H100 PCIe", 756e12), ("H200", 989e12)),
    *(("H100", 989e12), ("A100", 312e12), ("L40S", 362e12), ("L40", 181e12), ("L4", 121e12), ("RTX 4090", 165e12)),
)


def peak_flops(device: torch.device) -> float | None:
    """The dense bfloat16 peak, where the device is known."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak for known, peak in _PEAK_BF16_FLOPS if known in name), None)


def eager_seconds(flops: float, peak: float | None) -> float:
    return flops / (_EAGER_SHARE_OF_PEAK * (peak or 100e12))


def repays(flops_per_device: float, peak: float | None) -> bool:
    return eager_seconds(flops_per_device, peak) > _REPAYS_AFTER_SECONDS


def launch_bound(flops_per_pass: float, peak: float | None) -> bool:
    return eager_seconds(flops_per_pass, peak) < _LAUNCH_BOUND_SECONDS


@dataclass(frozen=True)
class Compilation:
    whole: bool  # one graph, or one per block, which lets gradients be reduced while backward goes on
    dynamic: bool
    backend: str = "inductor"
    mode: str | None = None

    @property
    def graphs(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")

    def forwards(self, model: nn.Module) -> dict[nn.Module, Callable]:
        units = [language_model(model).get_decoder()] if self.whole else blocks(model)
        if not units or units[0] is language_model(model):
            raise ValueError("the model's body was not found")
        options: dict[str, Any] = {"backend": self.backend, "mode": self.mode, "dynamic": self.dynamic}
        return {unit: torch.compile(unit.forward, **options) for unit in units}

    def __str__(self) -> str:
        return ("compiled whole" if self.whole else "compiled per block") + (" with CUDA graphs" if self.graphs else "")
