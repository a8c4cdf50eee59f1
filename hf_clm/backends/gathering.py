"""Gathering a model's whole weights from the backend that holds them."""

from collections.abc import Container

import torch
from torch import Tensor, nn

from hf_clm.backends import BACKENDS
from hf_clm.model import quantization
from hf_clm.model.anatomy import has_adapters
from hf_clm.system import internals


def whole_weights(
    model: nn.Module, *, keep: bool, dtype: torch.dtype | None = None, only: Container[str] | None = None
) -> dict[str, Tensor]:
    """The model's state dict, or the names in `only`, with every tensor whole and the parameters cast to `dtype`.

    Every rank must call this. A rank that does not `keep` the result only helps to gather it, and gets an empty dict.
    Under adapters, quantized weights are left out: they never change, and no file holds them.
    """
    parameters = {
        internals.stored_name(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)
    }
    left_out = quantization.stored_names(model) if has_adapters(model) else set()
    weights: dict[str, Tensor] = {}
    first_name_of: dict[int, str] = {}  # by a parameter's id, since tied weights must stay one tensor
    for name, value in model.state_dict().items():
        if name in left_out or (only is not None and name not in only):
            continue
        parameter = parameters.get(name)
        if parameter is not None and first_name_of.setdefault(id(parameter), name) != name:
            if keep:
                weights[name] = weights[first_name_of[id(parameter)]]
            continue
        whole = gathered(value, parameter)
        if not keep:
            continue
        if whole is not value:
            whole = whole.cpu()  # gathered copies would fill the device
        if dtype is not None and parameter is not None:
            whole = whole.to(dtype)
        weights[name] = whole
    return weights


def gathered(value: Tensor, parameter: nn.Parameter | None) -> Tensor:
    """`value` itself, unless a backend keeps the whole of it elsewhere. `parameter` is None for a buffer."""
    # The tensor itself shows who holds it, so this serves a stock Trainer too, however that was launched.
    for backend in BACKENDS:
        whole = backend.whole_tensor(value, parameter)
        if whole is not None:
            return whole
    return value
