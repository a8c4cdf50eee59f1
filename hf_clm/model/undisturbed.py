"""Running a model on the side, so that training goes on as if that had not happened."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import nn

from hf_clm.system.device import Device


@contextmanager
def undisturbed(model: nn.Module, device: Device, training: bool = False) -> Iterator[None]:
    """Leave the random state, the model's mode and its buffers as they were."""
    modes = {module: module.training for module in model.modules()}
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if training else []
    states = random.getstate(), np.random.get_state()
    with device.forked_random_state():
        try:
            model.train(training)
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            for module, mode in modes.items():
                module.training = mode
            for buffer, before in buffers:
                buffer.copy_(before)
