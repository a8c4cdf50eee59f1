"""A plain copy of a model that a backend holds, to merge, save or run while the model itself stays as it is."""

from collections.abc import Mapping
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from hf_clm.system import internals

Model = TypeVar("Model", bound=nn.Module)


def twin_of(model: Model, weights: Mapping[str, Tensor]) -> Model:
    """A copy in evaluation mode that holds `weights` themselves, and the model's own parameter where they lack one.

    Names that share a tensor are tied in the twin.
    """
    twin = cast(Model, internals.bare_copy(model))
    parameter_for: dict[int, nn.Parameter] = {}  # by the tensor's id
    for module_name, module in twin.named_modules():
        prefix = f"{module_name}." if module_name else ""
        for name, original in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            value = weights.get(prefix + name, original)
            if id(value) not in parameter_for:
                parameter_for[id(value)] = _as_parameter(value)
            module.register_parameter(name, parameter_for[id(value)])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            value = weights[prefix + name] if prefix + name in weights else buffer.clone()
            setattr(module, name, value)
    return twin.eval()


def _as_parameter(value: Tensor) -> nn.Parameter:
    return value if isinstance(value, nn.Parameter) else nn.Parameter(value, requires_grad=False)


def weightless_twin_of(model: Model) -> Model:
    """A twin on the meta device. Making it asks nothing of other ranks."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    empty_for: dict[int, Tensor] = {}  # by the tensor's id
    weights = {}
    for name, value in tensors:
        if id(value) not in empty_for:
            empty_for[id(value)] = torch.empty(internals.whole_shape(value), dtype=value.dtype, device="meta")
        weights[internals.stored_name(name)] = empty_for[id(value)]
    return twin_of(model, weights)
