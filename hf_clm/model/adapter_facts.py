"""What the plan and the model card say about adapters, read from the model that carries them."""

from typing import TYPE_CHECKING

from torch import nn

from hf_clm.model.adapter_files import is_part_of_an_adapter
from hf_clm.model.anatomy import language_model, parameter_count

if TYPE_CHECKING:
    from peft import PeftConfig


def _configs(model: nn.Module) -> dict[str, "PeftConfig"]:
    return getattr(model, "peft_config", {}) if language_model(model) is not model else {}


def _method(config: "PeftConfig") -> str:
    if config.peft_type == "LORA":
        return "DoRA" if config.use_dora else "LoRA"
    return config.peft_type.value


def adapter_methods(model: nn.Module) -> list[str]:
    """Such as LoRA. Empty for a model without adapters."""
    return list(dict.fromkeys(_method(config) for config in _configs(model).values()))


def base_parameter_count(model: nn.Module) -> int:
    if not _configs(model):
        return parameter_count(model)
    own = nn.ParameterList(p for name, p in model.named_parameters() if not is_part_of_an_adapter(model, name))
    return parameter_count(own)


def describe_adapters(model: nn.Module) -> str:
    configs, texts = _configs(model), []
    for name in model.active_adapters:  # type: ignore[union-attr]
        config = configs[name]
        text = _method(config)
        if config.peft_type == "LORA":
            text += f" of rank {config.r}, alpha {config.lora_alpha:g}, dropout {config.lora_dropout:g}"
        texts.append(text)
    targets = [*getattr(model, "targeted_module_names", []), *getattr(model, "targeted_parameter_names", [])]
    layers = ", ".join(sorted({target.removesuffix(".weight").rpartition(".")[2] for target in targets}))
    return " and ".join(texts) + (f", on {layers}" if layers else "")
