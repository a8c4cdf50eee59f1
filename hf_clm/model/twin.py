"""A plain copy of a model that a backend holds, to merge, save or run while the model itself stays as it is."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hf_clm.system import internals


def twin_of(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """In evaluation mode, holding `weights` themselves and not copies. Names that share a tensor are tied."""
    twin = internals.bare_copy(model)
    parameters: dict[int, nn.Parameter] = {}
    for prefix, module in twin.named_modules():
        path = f"{prefix}." if prefix else ""
        for name, own in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            value = weights.get(path + name, own)
            if id(value) not in parameters:
                parameters[id(value)] = value if isinstance(value, nn.Parameter) else nn.Parameter(value, False)
            module.register_parameter(name, parameters[id(value)])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, weights[path + name] if path + name in weights else buffer.clone())
    return twin.eval()


def weightless_twin_of(model: nn.Module) -> nn.Module:
    """On the meta device. It asks nothing of other ranks."""
    empty: dict[int, Tensor] = {}
    weights = {}
    for name, value in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        if id(value) not in empty:
            empty[id(value)] = torch.empty(internals.whole_shape(value), dtype=value.dtype, device="meta")
        weights[internals.stored_name(name)] = empty[id(value)]
    return twin_of(model, weights)
