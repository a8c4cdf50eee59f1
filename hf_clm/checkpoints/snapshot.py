"""A copy of training state in host memory, so that it can be written while training goes on."""

import copy
import random
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor


class Snapshot:
    """The buffers are kept from one checkpoint to the next, since filling fresh memory costs more than the copy."""

    def __init__(self) -> None:
        self.buffers: dict[tuple, Tensor] = {}

    def fits(self, state: Any) -> bool:
        return bool(self.buffers) or 1.5 * _bytes(state) < psutil.virtual_memory().available

    def of(self, state: Any) -> Any:
        copied = self._copy(state, (), {})
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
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
            key = path, value.shape, value.dtype
            if key not in self.buffers:
                self.buffers[key] = torch.empty(value.shape, dtype=value.dtype, pin_memory=value.is_cuda)
            shared[identity] = self.buffers[key].copy_(value, non_blocking=value.is_cuda)
        return shared[identity]


def _bytes(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_bytes, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, Tensor) else 0


def random_state(distributed: bool) -> dict[str, Any]:
    """In the form that Trainer restores."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if torch.cuda.is_available():
        state["cuda"] = torch.cuda.get_rng_state_all() if distributed else torch.cuda.get_rng_state()
    return state
