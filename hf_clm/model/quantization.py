"""A base model in 4 or 8 bits, through bitsandbytes."""

import re
import sys
from typing import TYPE_CHECKING, TypeAlias, cast

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, TrainingArguments
from transformers.quantizers.base import get_keys_to_not_convert

from hf_clm.config.arguments import ModelArguments
from hf_clm.config.recipe import compute_dtype_of
from hf_clm.errors import UserError
from hf_clm.model.anatomy import has_adapters, language_model
from hf_clm.system import internals
from hf_clm.system.types import JsonObject

if TYPE_CHECKING:
    from bitsandbytes.nn import Int8Params, Linear4bit, Linear8bitLt

QuantizedLayer: TypeAlias = "Linear4bit | Linear8bitLt"
# Each of our options, with its name in a BitsAndBytesConfig.
OPTION_NAMES = {
    "load_in_4bit": "load_in_4bit",
    "load_in_8bit": "load_in_8bit",
    "bnb_4bit_quant_type": "bnb_4bit_quant_type",
    "use_bnb_nested_quant": "bnb_4bit_use_double_quant",
}


def as_options(settings: JsonObject) -> JsonObject:
    """Our options for a quantization config. Empty for one of another method."""
    if settings.get("load_in_4bit"):
        return {ours: settings.get(theirs) for ours, theirs in OPTION_NAMES.items()}
    return {"load_in_8bit": True} if settings.get("load_in_8bit") else {}


def _as_settings(options: ModelArguments) -> JsonObject:
    return {
        "load_in_4bit": options.load_in_4bit,
        "load_in_8bit": options.load_in_8bit,
        "bnb_4bit_quant_type": options.bnb_4bit_quant_type,
        "bnb_4bit_use_double_quant": options.use_bnb_nested_quant,
    }


def stored_settings(config: PreTrainedConfig) -> JsonObject:
    """How the model's files are quantized, by any method. Empty for those of a plain model."""
    stored = getattr(config, "quantization_config", None) or {}
    return stored if isinstance(stored, dict) else stored.to_dict()


def stored_bits(config: PreTrainedConfig) -> int | None:
    """4 or 8 for a model that bitsandbytes has quantized already."""
    stored = stored_settings(config)
    if stored.get("load_in_4bit"):
        return 4
    return 8 if stored.get("load_in_8bit") else None


def bits_of(options: ModelArguments, config: PreTrainedConfig) -> int | None:
    """4 or 8 for a model that will be quantized by bitsandbytes once it is loaded."""
    if options.load_in_4bit:
        return 4
    return 8 if options.load_in_8bit else stored_bits(config)


def loading_keywords(
    options: ModelArguments, config: PreTrainedConfig, skeleton: nn.Module, args: TrainingArguments
) -> dict[str, object]:
    """For from_pretrained, which then quantizes each layer as it arrives on this rank's device."""
    keywords: dict[str, object] = {"device_map": {"": args.device}}
    if stored_bits(config) is None:
        keywords["quantization_config"] = BitsAndBytesConfig(
            **_as_settings(options),
            bnb_4bit_compute_dtype=compute_dtype_of(args) or language_model(skeleton).dtype,
            llm_int8_skip_modules=[re.escape(name) for name in layers_kept_whole(skeleton)],
        )
    return keywords


def layers_kept_whole(skeleton: nn.Module) -> list[str]:
    """The names of the modules that are not quantized: the head, and those that train in full beside the adapters."""
    return sorted({*get_keys_to_not_convert(language_model(skeleton)), *_trained_in_full(skeleton)})


def _trained_in_full(skeleton: nn.Module) -> list[str]:
    if not has_adapters(skeleton):
        return []
    from peft.utils import ModulesToSaveWrapper

    modules = language_model(skeleton).named_modules()
    return [name for name, module in modules if isinstance(module, ModulesToSaveWrapper)]


def check_can_train(model: nn.Module, skeleton: nn.Module) -> None:
    """In a model that came quantized, we could not choose the layers to leave whole."""
    for name in _trained_in_full(skeleton):
        if quantized_layers(model.get_submodule(name)):
            raise UserError(
                f"{name} is to train in full, and the model's files hold it quantized. "
                "Remove it from the modules to save, or start from the unquantized model."
            )


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLayer]:
    """By their names. Empty for a model that bitsandbytes has not quantized."""
    layers = sys.modules.get("bitsandbytes.nn")  # It is optional, and no model has its layers before it is imported.
    if layers is None:
        return {}
    classes = (layers.Linear4bit, layers.Linear8bitLt)
    return {name: module for name, module in model.named_modules() if isinstance(module, classes)}


def carries_adapters(model: nn.Module) -> bool:
    """Through peft's wrapper, or through transformers' own add_adapter."""
    return has_adapters(model) or internals.saves_its_own_adapter(language_model(model))


def stored_names(model: nn.Module) -> set[str]:
    """The entries of the model's state dict that hold the quantized weights and their scales."""
    layers = quantized_layers(model)
    return {f"{name}.{key}" for name, layer in layers.items() for key in layer.state_dict() if key != "bias"}


def is_4bit(layer: QuantizedLayer) -> bool:
    return hasattr(layer.weight, "quant_state")


def compute_in(model: nn.Module, dtype: torch.dtype) -> None:
    """The 8-bit layers have no such setting."""
    for layer in quantized_layers(model).values():
        if is_4bit(layer):
            layer.compute_dtype = dtype


def keep_weights_unchanged(model: nn.Module) -> None:
    """Guard the quantized weights against two things that the libraries do to them on a CPU."""
    for layer in quantized_layers(model).values():
        if is_4bit(layer):  # with AVX512-BF16, evaluating would repack the weight for good, and round its scales
            layer.support_avx512bf16_for_cpu = False
        else:
            layer.register_forward_pre_hook(_restore_scales)


def _restore_scales(layer: "Linear8bitLt", inputs: object) -> None:
    """DoRA replaces the weight by a copy without scales, which the layer's forward would then take for its own."""
    weight = cast("Int8Params", layer.weight)
    if weight.SCB is None and weight.CB is not None:
        weight.SCB = layer.state.SCB


def dequantized_weight(layer: QuantizedLayer) -> Tensor:
    """The values that the layer computes with, in the shape of a linear layer's weight and on the layer's device."""
    from peft.utils.integrations import dequantize_bnb_weight

    return dequantize_bnb_weight(cast(nn.Parameter, layer.weight), state=getattr(layer, "state", None))


def describe(model: nn.Module) -> str | None:
    """For the plan and the model card, as in "4-bit nf4 linear layers". None for a model that is not quantized."""
    return describe_settings(stored_settings(language_model(model).config))


def describe_planned(options: ModelArguments, config: PreTrainedConfig) -> str | None:
    """As `describe`, before the model is loaded."""
    return describe_settings(stored_settings(config) or _as_settings(options))


def describe_settings(settings: JsonObject) -> str | None:
    if settings.get("load_in_8bit"):
        return "8-bit linear layers"
    if not settings.get("load_in_4bit"):
        return None
    text = f"4-bit {settings.get('bnb_4bit_quant_type', 'fp4')} linear layers"
    return f"{text} with quantized scales" if settings.get("bnb_4bit_use_double_quant") else text
