"""Merging adapters into their base model. peft does the arithmetic, for every method that it can merge."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import psutil
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_clm.model import dequantizing, quantization
from hf_clm.model.anatomy import language_model
from hf_clm.model.twin import twin_of
from hf_clm.system import console

if TYPE_CHECKING:
    from peft import PeftModel

_SHARE_THAT_MUST_SURVIVE = 0.9  # of the adapters' update, for a merge to stay in half precision
_LAYERS_MEASURED = 16
_BYTES_TO_MERGE_IN_FLOAT32 = 8  # per parameter: float32 beside two copies in half precision


@runtime_checkable
class _AdaptedLayer(Protocol):
    """A layer of peft whose adapters can state their update. peft has no base class for those."""

    active_adapters: list[str]

    def get_base_layer(self) -> nn.Linear: ...

    def get_delta_weight(self, adapter: str) -> Tensor: ...


def merged_copy(model: "PeftModel", weights: Mapping[str, Tensor]) -> PreTrainedModel:
    """Made from gathered `weights`, so it suits every backend. It lies on the host, where it is likeliest to fit."""
    copies = {name: value.to("cpu", copy=True) for name, value in weights.items()}
    if quantization.quantized_layers(model):
        return _merged_into_dequantized(model, copies, language_model(model).dtype)
    twin = twin_of(model, copies).cpu()
    share = _share_that_survives_rounding(twin)
    if share < _SHARE_THAT_MUST_SURVIVE:
        problem = f"merged into half-precision weights, only {share:.0%} of the adapters' update would survive rounding"
        bytes_needed = _BYTES_TO_MERGE_IN_FLOAT32 * sum(parameter.numel() for parameter in twin.parameters())
        if bytes_needed < psutil.virtual_memory().total:
            console.note(f"{problem}, so the final model is float32.")
            twin.float()
        else:
            console.note(f"{problem}, and float32 would not fit in memory. Use adapter/, which holds all of it.")
    return merge_in_place(twin)


@torch.no_grad()
def _merged_into_dequantized(model: "PeftModel", weights: Mapping[str, Tensor], dtype: torch.dtype) -> PreTrainedModel:
    """One layer at a time is in float32, so this takes little more memory than its result."""
    twin = dequantizing.plain_twin_of(model, weights)
    for name, quantized in quantization.quantized_layers(model).items():
        dequantizing.fill(twin.get_submodule(name), quantized)
        layer = twin.get_submodule(name.removesuffix(".base_layer")).cpu()
        if name.endswith(".base_layer"):
            layer.merge()
        layer.to(dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*already merged", category=UserWarning)
        return merge_in_place(twin.cpu())


@torch.no_grad()
def _share_that_survives_rounding(model: "PeftModel") -> float:
    """A change of less than half the gap between two bfloat16 values leaves the weight as it was."""
    layers = _adapted_half_precision_layers(model)
    stride = 1 + len(layers) // _LAYERS_MEASURED
    survived = 0.0
    intended = 0.0
    for layer in layers[::stride]:
        weight = layer.get_base_layer().weight
        for adapter in layer.active_adapters:
            try:
                update = layer.get_delta_weight(adapter).float()
            except (KeyError, TypeError):  # the adapter is not on this layer, or its method does not add to the weight
                continue
            if update.shape == weight.shape:
                rounded_update = (weight.float() + update).to(weight.dtype).float() - weight.float()
                survived += float((rounded_update * update).sum())
                intended += float(update.square().sum())
    return survived / intended if intended else 1.0


def _adapted_half_precision_layers(model: nn.Module) -> list[_AdaptedLayer]:
    layers: list[_AdaptedLayer] = []
    for module in model.modules():
        if isinstance(module, _AdaptedLayer):
            weight = getattr(module.get_base_layer(), "weight", None)
            if weight is not None and weight.element_size() == 2:
                layers.append(module)
    return layers


def require_a_merge(model: "PeftModel") -> None:
    if not hasattr(model.base_model, "merge_and_unload"):
        raise NotImplementedError(f"peft cannot merge {model.active_peft_config.peft_type.value} into weights")


def merge_in_place(model: "PeftModel") -> PreTrainedModel:
    """The head stays tied to the embeddings if the adapters leave the two equal, and the config says whether it is."""
    require_a_merge(model)
    config = language_model(model).config
    configs = [config, config.get_text_config()]
    configs_with_a_tie = [each for each in configs if getattr(each, "tie_word_embeddings", False)]
    untie(model)  # peft adds to a weight in place, and would so change every layer that shares it
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*tie_word_embeddings", category=UserWarning)
        merged = model.merge_and_unload()
    if configs_with_a_tie:
        is_tied = _tie_again_if_equal(merged)
        for each in configs_with_a_tie:
            each.tie_word_embeddings = is_tied
    return merged


def untie(model: nn.Module, *, frozen_only: bool = False) -> None:
    """Give each layer its own copy of a weight that it shares."""
    seen = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            stays_shared = frozen_only and parameter.requires_grad
            if parameter in seen and not stays_shared:
                own_copy = nn.Parameter(parameter.detach().clone(), requires_grad=parameter.requires_grad)
                module.register_parameter(name, own_copy)
            seen.add(parameter)


def _tie_again_if_equal(model: PreTrainedModel) -> bool:
    """Tie the pairs of weights that the model declares tied, unless any pair differs. Returns whether it did."""
    parameters = dict(model.named_parameters())
    pairs = [
        (target, source)
        for target, source in model.all_tied_weights_keys.items()
        if target in parameters and source in parameters
    ]
    for target, source in pairs:
        if not parameters[source].is_meta and not torch.equal(parameters[target], parameters[source]):
            return False
    for target, source in pairs:
        module_name, _, parameter_name = target.rpartition(".")
        model.get_submodule(module_name).register_parameter(parameter_name, parameters[source])
    return True
