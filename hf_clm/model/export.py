"""A model's whole weights, from whichever backend holds them, in a folder that from_pretrained opens."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_clm.model.adapter_files import changed_base_weights, is_part_of_an_adapter, write_adapters
from hf_clm.model.anatomy import language_model
from hf_clm.model.merging import merged_copy
from hf_clm.system import internals


def has_adapters(model: Any) -> bool:
    return language_model(model) is not model


def whole_weights(
    model: Any, keep: bool, dtype: torch.dtype | None = None, adapters_only: bool = False
) -> dict[str, Tensor]:
    """Every rank must call this. Those that do not `keep` the result only help to gather it."""
    weights: dict[str, Tensor] = {}
    parameters = {internals.stored_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    made: dict[int, Tensor | None] = {}  # tied weights must stay one tensor
    grown = getattr(language_model(model), "embeddings_grown", False)
    adapters_only = adapters_only and has_adapters(model) and not grown
    changed = changed_base_weights(model) if adapters_only else set()
    for name, value in model.state_dict().items():
        parameter = parameters.get(name)
        if adapters_only and name not in changed and not is_part_of_an_adapter(model, name):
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
    if not has_adapters(model):
        write_whole_model(folder, model, weights, **options)
    elif merge:
        merged = merged_copy(model, weights)
        write_whole_model(folder, merged, merged.state_dict(), **options)
    else:
        write_adapters(folder, model, weights)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def write_whole_model(folder: Path, model: PreTrainedModel, weights: dict[str, Tensor], **options: object) -> None:
    if model.can_generate():
        internals.accept_as_published(model.generation_config)
    with internals.saving_on_any_rank(model):
        model.save_pretrained(folder, state_dict=dict(weights), **options)
    # save_pretrained describes the live module, which a backend may have cast and Trainer has changed.
    config = copy.deepcopy(model.config)
    config.dtype = next(value.dtype for value in weights.values() if value.is_floating_point())
    config.architectures = [name.removeprefix("FSDP") for name in config.architectures]
    if getattr(config, "use_cache", None) is False:
        config.use_cache = getattr(model, "cached_before_training", True)
    config.save_pretrained(folder)
