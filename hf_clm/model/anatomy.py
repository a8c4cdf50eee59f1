"""What can be read off a model or its config."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def language_model(model: Any) -> Any:
    """The transformers model, under PEFT's wrapper if there is one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_tied_head(model: nn.Module) -> bool:
    base = language_model(model)
    head = getattr(base.get_output_embeddings(), "weight", None)
    return head is not None and head is getattr(base.get_input_embeddings(), "weight", None)


def blocks(model: nn.Module) -> list[nn.Module]:
    if marked := [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]:
        return marked
    return list(max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=len, default=[]))


def parameter_count(model: nn.Module, trainable: bool = False) -> int:
    # ZeRO-3 empties a parameter and keeps its size beside it.
    return sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters() if p.requires_grad or not trainable)


def vocabulary_size(model: nn.Module) -> int:
    return language_model(model).config.get_text_config().vocab_size


def _first(config: Any, *names: str) -> list[Any]:
    config = config.get_text_config()
    return [value for name in names if isinstance(value := getattr(config, name, None), int | float) and value > 0]


def context_length(config: Any) -> int | None:
    return next(iter(_first(config, "max_position_embeddings", "n_positions", "max_seq_len", "seq_length")), None)


def attention_window(config: Any) -> int | None:
    """The shortest span that any layer is limited to."""
    names = "sliding_window", "attention_chunk_size", "attention_window_size", "window_size", "local_attention"
    return min(_first(config, *names), default=None)


def has_attention_dropout(config: Any) -> bool:
    return bool(_first(config, "attention_dropout", "attn_pdrop", "attention_probs_dropout_prob"))


def has_dropout(model: nn.Module) -> bool:
    config = language_model(model).config
    names = [name for name in config.get_text_config().to_dict() if name.endswith(("dropout", "pdrop", "jitter_noise"))]
    stated = _first(config, *(name for name in names if not name.startswith(("summary", "classifier"))))
    return bool(stated) or any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules())


def has_auxiliary_loss(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "output_router_logits", False))


def has_experts(model: nn.Module) -> bool:
    return any("expert" in name or "moe" in name for name, _ in model.named_parameters())


def is_quantized(model: nn.Module) -> bool:
    return bool(getattr(language_model(model), "is_quantized", False))


def float8_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if type(layer).__name__ == "Float8Linear"]


def flops_per_token(model: nn.Module, length: int) -> float:
    """Forward and backward: 6 × parameters + 12 × layers × width × length. A frozen weight needs no gradient."""
    width = getattr(language_model(model).config.get_text_config(), "hidden_size", 0)
    return 4 * parameter_count(model) + 2 * parameter_count(model, True) + 12 * len(blocks(model)) * width * length
