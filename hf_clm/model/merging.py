"""Merging adapters into their base model. peft does the arithmetic, for every method that it can merge."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import psutil
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_clm.model.anatomy import language_model
from hf_clm.model.twin import twin_of
from hf_clm.system import console

if TYPE_CHECKING:
    from peft import PeftModel

_ENOUGH_KEPT = 0.9
_LAYERS_MEASURED = 16


def merged_copy(model: "PeftModel", weights: Mapping[str, Tensor]) -> PreTrainedModel:
    """From gathered `weights`, so it suits every backend. On the host, where a second copy is likeliest to fit."""
    copies = {name: value.to("cpu", copy=True) for name, value in weights.items()}
    twin = twin_of(model, copies).cpu()
    kept = _share_that_survives_rounding(twin)
    if kept < _ENOUGH_KEPT:
        loss = f"merged into half-precision weights, only {kept:.0%} of the adapters' update would survive rounding"
        if 8 * sum(parameter.numel() for parameter in twin.parameters()) < psutil.virtual_memory().total:
            console.note(f"{loss}, so the final model is float32.")
            twin.float()
        else:
            console.note(f"{loss}, and float32 would not fit in memory. Use adapter/, which holds all of it.")
    return merge_in_place(twin)


@torch.no_grad()
def _share_that_survives_rounding(model: "PeftModel") -> float:
    """A change of less than half the gap between two bfloat16 values leaves the weight as it was."""
    layers = [
        layer
        for layer in model.modules()
        if hasattr(layer, "get_delta_weight") and getattr(layer.get_base_layer(), "weight", None) is not None
    ]
    layers = [layer for layer in layers if layer.get_base_layer().weight.element_size() == 2]
    kept = whole = 0.0
    for layer in layers[:: 1 + len(layers) // _LAYERS_MEASURED]:
        weight = layer.get_base_layer().weight
        for adapter in layer.active_adapters:
            try:
                update = layer.get_delta_weight(adapter).float()
            except (KeyError, TypeError):  # it is not on this layer, or its method is no sum
                continue
            if update.shape == weight.shape:
                survives = (weight.float() + update).to(weight.dtype).float() - weight.float()
                kept += float((survives * update).sum())
                whole += float(update.square().sum())
    return kept / whole if whole else 1.0


def require_a_merge(model: "PeftModel") -> None:
    if not hasattr(model.base_model, "merge_and_unload"):
        raise NotImplementedError(f"peft cannot merge {model.active_peft_config.peft_type.value} into weights")


def merge_in_place(model: "PeftModel") -> PreTrainedModel:
    require_a_merge(model)
    config = language_model(model).config
    tied = [part for part in (config, config.get_text_config()) if getattr(part, "tie_word_embeddings", False)]
    untie(model)  # peft adds to a weight in place, and would so change every layer that shares it
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*tie_word_embeddings", category=UserWarning)
        merged = model.merge_and_unload()
    if tied:
        still_tied = _tie_again(merged)
        for part in tied:
            part.tie_word_embeddings = still_tied
    return merged


def untie(model: nn.Module, frozen_only: bool = False) -> None:
    """Give each layer its own copy of a weight that it shares."""
    seen = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in seen and not (frozen_only and parameter.requires_grad):
                module.register_parameter(name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
            seen.add(parameter)


def _tie_again(model: PreTrainedModel) -> bool:
    """If the merge has left each of the pairs that the model ties equal."""
    parameters = dict(model.named_parameters())
    pairs = [pair for pair in model.all_tied_weights_keys.items() if set(pair) <= parameters.keys()]
    for target, source in pairs:
        if not parameters[source].is_meta and not torch.equal(parameters[target], parameters[source]):
            return False
    for target, source in pairs:
        owner, _, name = target.rpartition(".")
        model.get_submodule(owner).register_parameter(name, parameters[source])
    return True
