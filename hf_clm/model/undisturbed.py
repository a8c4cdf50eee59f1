"""Running a model on the side, so that training goes on as if that had not happened."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import nn

from hf_clm.system.device import Device


@contextmanager
def undisturbed(model: nn.Module, device: Device, training: bool = False) -> Iterator[None]:
    """Set the model's mode, and afterwards restore the mode, the buffers and the random state."""
    was_training = {module: module.training for module in model.modules()}
    # Only training mode changes buffers, such as a batch norm's statistics.
    saved_buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if training else []
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with device.forked_random_state():
        try:
            model.train(training)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for module, mode in was_training.items():
                module.training = mode
            for buffer, saved in saved_buffers:
                buffer.copy_(saved)
