"""What the plan and the model card say about adapters, read from the model that carries them."""

from collections import Counter
from typing import TYPE_CHECKING, TypeGuard

from torch import nn

from hf_clm.model.adapter_files import is_part_of_an_adapter
from hf_clm.model.anatomy import has_adapters, parameter_count, size_of

if TYPE_CHECKING:
    from peft import LoraConfig, PeftConfig

_SAVED = "modules to save"


def adapter_methods(model: nn.Module) -> list[str]:
    """Names such as LoRA, each once. Empty for a model without adapters."""
    if not has_adapters(model):
        return []
    names = [_method_name(config) for config in model.peft_config.values()]
    return list(dict.fromkeys(names))


def base_parameter_count(model: nn.Module) -> int:
    """The model's size without its adapters."""
    if not has_adapters(model):
        return parameter_count(model)
    of_base = [parameter for name, parameter in model.named_parameters() if not is_part_of_an_adapter(model, name)]
    return parameter_count(nn.ParameterList(of_base))


def describe_adapters(model: nn.Module) -> str:
    """As in "LoRA of rank 8, alpha 16, dropout 0, on q_proj, v_proj". Empty for a model without adapters."""
    if not has_adapters(model):
        return ""
    text = " and ".join(_describe_adapter(model.peft_config[name]) for name in model.active_adapters)
    layer_names = {target.removesuffix(".weight").rpartition(".")[2] for target in adapted_layers(model)}
    if layer_names:
        text += f", on {', '.join(sorted(layer_names))}"
    return text


def adapted_layers(model: nn.Module) -> list[str]:
    """The full names of the layers, and of the stacked weights of experts, that have an adapter."""
    return [*getattr(model, "targeted_module_names", []), *getattr(model, "targeted_parameter_names", [])]


def trained_counts(model: nn.Module) -> dict[str, int]:
    """The trained parameters of a model with adapters, by what holds them, in words. None of the counts is 0."""
    counts: Counter[str] = Counter()
    saved_names = set()
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        module_name, is_saved, _ = name.partition(".modules_to_save.")
        if is_saved:
            saved_names.add(module_name.rpartition(".")[2])
            kind = _SAVED
        elif "trainable_tokens" in name:
            kind = "the rows of single tokens"
        elif has_adapters(model) and is_part_of_an_adapter(model, name):
            kind = "the adapters"
        else:
            kind = "the base model"
        counts[kind] += size_of(parameter)
    if saved_names:
        counts[f"whole {' and '.join(sorted(saved_names))}"] = counts.pop(_SAVED)
    return dict(counts.most_common())


def _describe_adapter(config: "PeftConfig") -> str:
    text = _method_name(config)
    if _is_lora(config):
        text += f" of rank {config.r}, alpha {config.lora_alpha:g}, dropout {config.lora_dropout:g}"
        if config.use_rslora:
            text += ", rank-stabilized"
    return text


def _method_name(config: "PeftConfig") -> str:
    from peft import PeftType

    if _is_lora(config):
        return "DoRA" if config.use_dora else "LoRA"
    return PeftType(config.peft_type).value


def _is_lora(config: "PeftConfig") -> "TypeGuard[LoraConfig]":
    """Some other methods have a subclass of LoraConfig, so the class does not tell."""
    return config.peft_type == "LORA"
