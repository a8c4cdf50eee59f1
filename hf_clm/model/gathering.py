"""Gathering a model's whole weights from the backend that holds them."""

from collections.abc import Container

import torch
from torch import Tensor, nn

from hf_clm.system import internals


def whole_weights(
    model: nn.Module, *, keep: bool, dtype: torch.dtype | None = None, only: Container[str] | None = None
) -> dict[str, Tensor]:
    """The model's state dict, or the names in `only`, with every tensor whole and the parameters cast to `dtype`.

    Every rank must call this. A rank that does not `keep` the result only helps to gather it, and gets an empty dict.
    """
    parameters = {
        internals.stored_name(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)
    }
    weights: dict[str, Tensor] = {}
    first_name_of: dict[int, str] = {}  # by a parameter's id, since tied weights must stay one tensor
    for name, value in model.state_dict().items():
        if only is not None and name not in only:
            continue
        parameter = parameters.get(name)
        if parameter is not None and first_name_of.setdefault(id(parameter), name) != name:
            if keep:
                weights[name] = weights[first_name_of[id(parameter)]]
            continue
        whole = _gathered(value, parameter)
        if not keep:
            continue
        if whole is not value:
            whole = whole.cpu()  # gathered copies would fill the device
        if dtype is not None and parameter is not None:
            whole = whole.to(dtype)
        weights[name] = whole
    return weights


def _gathered(value: Tensor, parameter: nn.Parameter | None) -> Tensor:
    """`value` itself, unless FSDP or DeepSpeed keeps the whole of it elsewhere. `parameter` is None for a buffer."""
    if hasattr(value, "full_tensor"):
        return value.full_tensor()
    from_deepspeed = None if parameter is None else internals.deepspeed_weight(parameter)
    return value if from_deepspeed is None else from_deepspeed
