"""What the plan and the model card say about adapters, read from the model that carries them."""

from typing import TYPE_CHECKING, TypeGuard

from torch import nn

from hf_clm.model.adapter_files import is_part_of_an_adapter
from hf_clm.model.anatomy import has_adapters, parameter_count

if TYPE_CHECKING:
    from peft import LoraConfig, PeftConfig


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
    targets = [*getattr(model, "targeted_module_names", []), *getattr(model, "targeted_parameter_names", [])]
    layer_names = {target.removesuffix(".weight").rpartition(".")[2] for target in targets}
    if layer_names:
        text += f", on {', '.join(sorted(layer_names))}"
    return text


def _describe_adapter(config: "PeftConfig") -> str:
    text = _method_name(config)
    if _is_lora(config):
        text += f" of rank {config.r}, alpha {config.lora_alpha:g}, dropout {config.lora_dropout:g}"
    return text


def _method_name(config: "PeftConfig") -> str:
    from peft import PeftType

    if _is_lora(config):
        return "DoRA" if config.use_dora else "LoRA"
    return PeftType(config.peft_type).value


def _is_lora(config: "PeftConfig") -> "TypeGuard[LoraConfig]":
    """Some other methods have a subclass of LoraConfig, so the class does not tell."""
    return config.peft_type == "LORA"
