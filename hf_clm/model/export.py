"""A model's whole weights, from whichever backend holds them, in a folder that from_pretrained opens."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import internals
from . import lora
from .anatomy import language_model


def has_adapters(model: Any) -> bool:
    return language_model(model) is not model


def whole_weights(
    model: Any, keep: bool, dtype: torch.dtype | None = None, adapters_only: bool = False
) -> dict[str, Tensor]:
    """Every rank must call this. Those that do not `keep` the result only help to gather it."""
    weights: dict[str, Tensor] = {}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    made: dict[int, Tensor | None] = {}  # tied weights must stay one tensor
    grown = getattr(language_model(model), "embeddings_grown", False)
    for name, value in model.state_dict().items():
        parameter = parameters.get(name)
        if adapters_only and not grown and not (parameter is not None and parameter.requires_grad):
            continue
        key = id(value if parameter is None else parameter)
        if key not in made or parameter is None:
            whole = value.full_tensor() if hasattr(value, "full_tensor") else value
            if parameter is not None and (master := internals.deepspeed_weight(parameter)) is not None:
                whole = master
            if keep and whole is not value:
                whole = whole.cpu()  # gathered copies would fill the device
            made[key] = (whole.to(dtype) if dtype and parameter is not None else whole) if keep else None
        if (tensor := made[key]) is not None:
            weights[name] = tensor
    return weights


def write_model(
    folder: Path, model: Any, weights: dict[str, Tensor], tokenizer: Any, merge: bool = False, **options: Any
) -> None:
    """With adapters, this writes them alone, unless asked to `merge`."""
    base = language_model(model)
    if has_adapters(model) and not merge:
        model.save_pretrained(
            folder, state_dict=weights, save_embedding_layers=getattr(base, "embeddings_grown", False)
        )
    else:
        weights = lora.merged_weights(model, weights) if has_adapters(model) else dict(weights)
        dtype = next(value.dtype for value in weights.values() if value.is_floating_point())
        with internals.saving_on_any_rank(base):
            base.save_pretrained(folder, state_dict=weights, **options)
        # save_pretrained describes the live module, which a backend may have cast and Trainer has changed.
        config = copy.deepcopy(base.config)
        config.dtype = dtype
        config.architectures = [name.removeprefix("FSDP") for name in config.architectures]
        if getattr(config, "use_cache", None) is False:
            config.use_cache = getattr(base, "cached_before_training", True)
        config.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
