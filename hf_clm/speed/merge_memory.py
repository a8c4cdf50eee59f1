"""The memory that merging adapters into the final model takes. It can be more than training's.

Loading never is: a quantized model is quantized one layer at a time, and training dequantizes one at a time too.
"""

import torch

from hf_clm.model.anatomy import has_adapters, parameter_count
from hf_clm.speed.memory import SLACK, Memory, quantized_weights
from hf_clm.speed.speed_up import Setup


def bytes_to_merge(setup: Setup, training: Memory, export_dtype: torch.dtype | None) -> float:
    """On the host, which makes a whole copy of the model for it. It is 0 without adapters."""
    if not has_adapters(setup.model):
        return 0
    quantized = quantized_weights(setup)
    own_dtype = setup.weights_dtype
    count = parameter_count(setup.model)
    float32 = torch.float32.itemsize
    if quantized.names:  # One layer at a time is in float32, beside its update.
        copy = count * (export_dtype or own_dtype).itemsize + quantized.bytes + 2 * float32 * quantized.largest
    elif export_dtype in (None, own_dtype):
        copy = count * own_dtype.itemsize
    else:  # It is merged in float32, and cast then.
        copy = count * (float32 + min(own_dtype.itemsize, export_dtype.itemsize))
    held = training.weights  # From another device, they are first gathered to the host.
    if setup.device.is_cpu:
        held += training.optimizer + training.runtime - SLACK * training.activations
    return held + (1 + SLACK) * copy
