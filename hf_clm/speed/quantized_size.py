"""Which of a model's weights are quantized, or will be once it is loaded, and what each of them takes."""

from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from hf_clm.config.arguments import ModelArguments
from hf_clm.model import quantization
from hf_clm.model.adapter_files import is_part_of_an_adapter
from hf_clm.model.anatomy import has_adapters, language_model
from hf_clm.speed.quantized_weight import state_of_4bit

# With their scales. 64 weights share one of 32 bits, or one of 8 bits, of which 256 again share one of 32.
BITS_IN_4BIT = 4 + 32 / 64
_BITS_IN_NESTED_4BIT = 4 + 8 / 64 + 32 / 64 / 256
_BITS_IN_8BIT = 8  # Without the scale of each row.


def planned_bits(options: ModelArguments, config: PreTrainedConfig) -> float | None:
    """For each quantized weight. None for a model that will not be quantized."""
    bits = quantization.bits_of(options, config)
    if bits is None:
        return None
    is_nested = options.use_bnb_nested_quant or quantization.stored_settings(config).get("bnb_4bit_use_double_quant")
    return _with_scales(is_4bit=bits == 4, is_nested=bool(is_nested))


def _with_scales(*, is_4bit: bool, is_nested: bool) -> float:
    if not is_4bit:
        return _BITS_IN_8BIT
    return _BITS_IN_NESTED_4BIT if is_nested else BITS_IN_4BIT


def bits_by_weight(model: nn.Module, planned: float | None) -> dict[str, float]:
    """By the weights' names. `planned` is what `planned_bits` gives, where the model is a skeleton."""
    if layers := quantization.quantized_layers(model):
        return {f"{name}.weight": _with_row_scales(_bits_in(layer), layer) for name, layer in layers.items()}
    if planned is None:
        return {}
    base = language_model(model)
    names_kept_whole = set(quantization.layers_kept_whole(model))
    kept_whole = {
        part for name, module in base.named_modules() if name in names_kept_whole for part in module.modules()
    }
    linear = {name: layer for name, layer in model.named_modules() if type(layer) in (nn.Linear, Conv1D)}
    return {
        f"{name}.weight": _with_row_scales(planned, layer)
        for name, layer in linear.items()
        if layer not in kept_whole and not (has_adapters(model) and is_part_of_an_adapter(model, name))
    }


def _with_row_scales(bits: float, layer: nn.Linear | Conv1D) -> float:
    if bits != _BITS_IN_8BIT:
        return bits
    return bits + 32 / (layer.nx if isinstance(layer, Conv1D) else layer.in_features)


def _bits_in(layer: quantization.QuantizedLayer) -> float:
    is_4bit = quantization.is_4bit(layer)
    return _with_scales(is_4bit=is_4bit, is_nested=is_4bit and state_of_4bit(layer).nested)
