"""A copy of training state in host memory, so that it can be written while training goes on."""

import copy
import random
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from transformers.trainer_pt_utils import safe_globals

from hf_clm.system.device import Device, device_at


class Snapshot:
    """The buffers are kept from one checkpoint to the next, since filling fresh memory costs more than the copy."""

    def __init__(self) -> None:
        self.buffers: dict[tuple, Tensor] = {}

    def fits(self, state: Any) -> bool:
        return bool(self.buffers) or 1.5 * _bytes(state) < psutil.virtual_memory().available

    def of(self, state: Any, device: Device) -> Any:
        copied = self._copy(state, (), {})
        device.synchronize()
        return copied

    def _copy(self, value: Any, path: tuple, shared: dict[tuple, Tensor]) -> Any:
        if isinstance(value, dict):
            return {key: self._copy(item, (*path, key), shared) for key, item in value.items()}
        if isinstance(value, list):
            return [self._copy(item, (*path, index), shared) for index, item in enumerate(value)]
        if type(value) is not Tensor:
            return copy.deepcopy(value)
        identity = value.data_ptr(), value.shape, value.stride()  # tied weights must stay one tensor
        if identity not in shared:
            key, pinned = (path, value.shape, value.dtype), device_at(value.device).pins_memory
            if key not in self.buffers:
                self.buffers[key] = torch.empty(value.shape, dtype=value.dtype, pin_memory=pinned)
            shared[identity] = self.buffers[key].copy_(value, non_blocking=pinned)
        return shared[identity]


def _bytes(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_bytes, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, Tensor) else 0


def random_state(device: Device, distributed: bool) -> dict[str, Any]:
    """In the form that Trainer restores."""
    host = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    return {**host, **device.random_state(distributed)}


def restore_device_random_state(device: Device, checkpoint: Path) -> None:
    """Trainer restores the host's state and CUDA's. An Apple GPU, which trains on one process only, is left to us."""
    file = checkpoint / "rng_state.pth"
    if file.exists():
        with safe_globals():
            device.restore_random_state(torch.load(file, weights_only=True))
