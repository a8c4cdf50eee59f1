"""A copy of training state in host memory, so that it can be written while training goes on."""

import copy
import random
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import psutil
import torch
from torch import Tensor
from transformers.trainer_pt_utils import safe_globals

from hf_clm.system.device import Device, device_at

_HEADROOM = 1.5  # The free memory must be this many times the state's size.

# The keys and indices that lead to a value through nested dicts and lists.
_Place: TypeAlias = tuple[object, ...]


class _BufferKey(NamedTuple):
    place: _Place
    shape: torch.Size
    dtype: torch.dtype


class _TensorKey(NamedTuple):
    """It is the same for tied weights, which must stay one tensor in the copy."""

    address: int
    shape: torch.Size
    strides: tuple[int, ...]


class Snapshot:
    """The buffers are kept from one checkpoint to the next, since filling fresh memory costs more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[_BufferKey, Tensor] = {}

    def fits(self, state: dict) -> bool:
        if self._buffers:
            return True
        return _HEADROOM * _tensor_bytes(state) < psutil.virtual_memory().available

    def of(self, state: dict, device: Device) -> dict:
        """The copy holds until the next one is made."""
        copied = self._copy_dict(state, place=(), copies={})
        device.synchronize()
        return copied

    def _copy_dict(self, values: dict, place: _Place, copies: dict[_TensorKey, Tensor]) -> dict:
        return {key: self._copy(value, (*place, key), copies) for key, value in values.items()}

    def _copy(self, value: object, place: _Place, copies: dict[_TensorKey, Tensor]) -> object:
        if isinstance(value, dict):
            return self._copy_dict(value, place, copies)
        if isinstance(value, list):
            return [self._copy(item, (*place, index), copies) for index, item in enumerate(value)]
        if type(value) is not Tensor:  # A subclass, such as a quantized tensor, would not fit a plain buffer.
            return copy.deepcopy(value)
        key = _TensorKey(value.data_ptr(), value.shape, value.stride())
        if key not in copies:
            copies[key] = self._copy_into_buffer(value, place)
        return copies[key]

    def _copy_into_buffer(self, tensor: Tensor, place: _Place) -> Tensor:
        pinned = device_at(tensor.device).pins_memory
        key = _BufferKey(place, tensor.shape, tensor.dtype)
        if key not in self._buffers:
            self._buffers[key] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=pinned)
        return self._buffers[key].copy_(tensor, non_blocking=pinned)


def _tensor_bytes(value: object) -> int:
    if isinstance(value, dict):
        return sum(_tensor_bytes(item) for item in value.values())
    if isinstance(value, list):
        return sum(_tensor_bytes(item) for item in value)
    return value.nbytes if isinstance(value, Tensor) else 0


def random_state(device: Device, distributed: bool) -> dict[str, object]:
    """In the form that Trainer restores."""
    host = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    return {**host, **device.random_state(distributed)}


def restore_device_random_state(device: Device, checkpoint: Path) -> None:
    """Trainer restores the host's state and CUDA's. An Apple GPU, which trains on one process only, is left to us."""
    file = checkpoint / "rng_state.pth"
    if file.exists():
        with safe_globals():
            device.restore_random_state(torch.load(file, weights_only=True))
