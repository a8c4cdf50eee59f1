"""What can be read off a model or its config."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeGuard, cast

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

if TYPE_CHECKING:
    from peft import PeftModel

# Architectures name the same setting differently. The first name that a config has gives the context's length.
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "attention_window_size", "window_size", "local_attention")
_ATTENTION_DROPOUT_KEYS = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
# peft puts these into the name of a weight whose layer it has wrapped.
_WRAPPERS = (".base_layer.", ".token_adapter.")


def has_adapters(model: nn.Module) -> "TypeGuard[PeftModel]":
    """Whether this is peft's wrapper around a model. It tells without importing peft, which is optional."""
    return hasattr(model, "get_base_model")


def language_model(model: nn.Module) -> PreTrainedModel:
    """The transformers model, under peft's wrapper if there is one."""
    return cast(PreTrainedModel, model.get_base_model() if has_adapters(model) else model)


def plain_name(name: str) -> str:
    """A weight's name without peft's wrappers around the model and around its layer."""
    name = name.removeprefix("base_model.model.")
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, ".")
    return name


def vocabulary_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The embeddings and then the head, by their names, each with any adapter that is on it."""
    base = language_model(model)
    names = {module: name for name, module in base.named_modules()}
    layers = (base.get_input_embeddings(), base.get_output_embeddings())
    return {names[layer]: layer for layer in layers if layer is not None}


def has_tied_head(model: nn.Module) -> bool:
    base = language_model(model)
    head_weight = getattr(base.get_output_embeddings(), "weight", None)
    return head_weight is not None and head_weight is getattr(base.get_input_embeddings(), "weight", None)


def blocks(model: nn.Module) -> list[nn.Module]:
    """The transformer's repeated layers: those that transformers marks as such, or else the longest list of modules."""
    marked: list[nn.Module] = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if marked:
        return marked
    module_lists = [list(module) for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(module_lists, key=len, default=[])


def parameter_count(model: nn.Module, trainable: bool = False) -> int:
    """With `trainable`, frozen parameters do not count."""
    counted = [parameter for parameter in model.parameters() if parameter.requires_grad or not trainable]
    return sum(size_of(parameter) for parameter in counted)


def size_of(parameter: nn.Parameter) -> int:
    """A 4-bit weight packs two values into a byte, and ZeRO-3 empties a parameter. Each keeps the size beside it."""
    quantized = getattr(parameter, "quant_state", None)
    if quantized is not None:
        return quantized.shape.numel()
    return getattr(parameter, "ds_numel", parameter.numel())


def vocabulary_size(model: nn.Module) -> int:
    return language_model(model).config.get_text_config().vocab_size


def context_length(config: PreTrainedConfig) -> int | None:
    lengths = _positive_settings(config, _CONTEXT_KEYS)
    return int(lengths[0]) if lengths else None


def attention_window(config: PreTrainedConfig) -> int | None:
    """The shortest span that any layer is limited to."""
    windows = _positive_settings(config, _WINDOW_KEYS)
    return int(min(windows)) if windows else None


def has_attention_dropout(config: PreTrainedConfig) -> bool:
    return bool(_positive_settings(config, _ATTENTION_DROPOUT_KEYS))


def has_dropout(model: nn.Module) -> bool:
    config = language_model(model).config
    keys = []
    for key in config.get_text_config().to_dict():
        is_for_another_head = key.startswith(("summary", "classifier"))
        if key.endswith(("dropout", "pdrop", "jitter_noise")) and not is_for_another_head:
            keys.append(key)
    if _positive_settings(config, keys):
        return True
    return any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules())


def _positive_settings(config: PreTrainedConfig, keys: Iterable[str]) -> list[float]:
    """The values of those of `keys` that the config sets to a number above zero."""
    text_config = config.get_text_config()
    values = [getattr(text_config, key, None) for key in keys]
    return [value for value in values if isinstance(value, int | float) and value > 0]


def has_auxiliary_loss(config: PreTrainedConfig) -> bool:
    return bool(getattr(config.get_text_config(), "output_router_logits", False))


def has_experts(model: nn.Module) -> bool:
    return any("expert" in name or "moe" in name for name, _ in model.named_parameters())


def is_quantized(model: nn.Module) -> bool:
    return bool(getattr(language_model(model), "is_quantized", False))


def float8_layers(model: nn.Module) -> list[nn.Module]:
    """They are found by their class's name, since torchao is optional."""
    return [layer for layer in model.modules() if type(layer).__name__ == "Float8Linear"]


def flops_per_token(model: nn.Module, length: int) -> float:
    """Forward and backward: 6 × parameters + 12 × layers × width × length. A frozen weight needs no gradient."""
    width = getattr(language_model(model).config.get_text_config(), "hidden_size", 0)
    outputs_and_input_gradients = 4 * parameter_count(model)
    weight_gradients = 2 * parameter_count(model, trainable=True)
    attention = 12 * len(blocks(model)) * width * length
    return outputs_and_input_gradients + weight_gradients + attention
