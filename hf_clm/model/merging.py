"""Merging adapters into their base model. peft does the arithmetic, for every method that it can merge."""

import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Protocol, cast, runtime_checkable

import psutil
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_clm.model import dequantizing, export_dtype, quantization
from hf_clm.model.anatomy import language_model
from hf_clm.model.quantization import QuantizedLayer
from hf_clm.model.twin import twin_of
from hf_clm.system import console

if TYPE_CHECKING:
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

_BASE_LAYER = ".base_layer"  # what peft adds to the name of a layer that it wraps
_BYTES_TO_MERGE_IN_FLOAT32 = 8  # per parameter: float32 beside two copies in half precision


@runtime_checkable
class _AdaptedLayer(Protocol):
    """A layer of peft whose adapters can state their update. peft has no base class for those."""

    active_adapters: list[str]

    def get_base_layer(self) -> nn.Linear: ...

    def get_delta_weight(self, adapter: str) -> Tensor: ...


def merged_copy(model: "PeftModel", weights: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> PreTrainedModel:
    """Made from gathered `weights`, so it suits every backend. It lies on the host, where it is likeliest to fit.

    With a `dtype`, the caller will cast the result to that, so the sums are rounded to no other type before.
    """
    copies = {name: value.to("cpu", copy=True) for name, value in weights.items()}
    quantized = quantization.quantized_layers(model)
    twin = dequantizing.plain_twin_of(model, copies) if quantized else twin_of(model, copies).cpu()
    own_dtype = language_model(twin).dtype
    if dtype is None:
        dtype = own_dtype if _may_stay_in(own_dtype, twin, quantized) else torch.float32
    elif (share := _share_that_survives(twin, quantized, dtype)) < export_dtype.SHARE_THAT_SHOULD_SURVIVE:
        console.note(
            f"with export_dtype {export_dtype.name_of(dtype)}, only {share:.0%} of the adapters' update survives the "
            "merge's rounding. Use adapter/, which holds all of it, or set export_dtype: float32."
        )
    if dtype != own_dtype:
        twin.float()
    if quantized:
        _merge_into_dequantized(twin, quantized, dtype)
    return merge_in_place(twin)


@torch.no_grad()
def _merge_into_dequantized(twin: "PeftModel", quantized: Mapping[str, QuantizedLayer], dtype: torch.dtype) -> None:
    """One layer at a time is in float32, so this takes little more memory than its result."""
    for name, source in quantized.items():
        plain = twin.get_submodule(name)
        dequantizing.fill(plain, source)
        if name.endswith(_BASE_LAYER):
            cast("BaseTunerLayer", twin.get_submodule(name.removesuffix(_BASE_LAYER))).merge()
        plain.to(dtype)


def _may_stay_in(dtype: torch.dtype, twin: "PeftModel", quantized: Mapping[str, QuantizedLayer]) -> bool:
    """False where the merge needs float32, and that fits."""
    share = _share_that_survives(twin, quantized, dtype)
    if share >= export_dtype.SHARE_THAT_SHOULD_SURVIVE:
        return True
    problem = f"merged into half-precision weights, only {share:.0%} of the adapters' update would survive rounding"
    bytes_needed = _BYTES_TO_MERGE_IN_FLOAT32 * sum(parameter.numel() for parameter in twin.parameters())
    if bytes_needed < psutil.virtual_memory().total:
        console.note(f"{problem}, so the final model is float32.")
        return False
    console.note(f"{problem}, and float32 would not fit in memory. Use adapter/, which holds all of it.")
    return True


@torch.no_grad()
def _share_that_survives(twin: "PeftModel", quantized: Mapping[str, QuantizedLayer], dtype: torch.dtype) -> float:
    if dtype.itemsize > 2:
        return 1.0
    return export_dtype.share_that_survives(_some_weights_and_updates(twin, quantized), dtype)


def _some_weights_and_updates(
    twin: "PeftModel", quantized: Mapping[str, QuantizedLayer]
) -> Iterator[tuple[Tensor, Tensor]]:
    layers = [
        (name, module)
        for name, module in twin.named_modules()
        if isinstance(module, _AdaptedLayer) and hasattr(module.get_base_layer(), "weight")
    ]
    stride = 1 + len(layers) // export_dtype.MATRICES_MEASURED
    for name, layer in layers[::stride]:
        base_layer = layer.get_base_layer()
        source = quantized.get(name + _BASE_LAYER)
        weight = base_layer.weight if source is None else dequantizing.weight_for(base_layer, source)
        for adapter in layer.active_adapters:
            try:
                update = layer.get_delta_weight(adapter).float()
            except (KeyError, TypeError):  # the adapter is not on this layer, or its method does not add to the weight
                continue
            if update.shape == weight.shape:
                yield weight, update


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
        warnings.filterwarnings("ignore", message=".*already merged", category=UserWarning)  # as quantized layers are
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
