"""Saving adapters alone, with all else that sets the trained model apart from the base that they name."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_clm.model.anatomy import language_model
from hf_clm.model.origin import ModelOrigin
from hf_clm.system import disk, internals

if TYPE_CHECKING:
    from peft import PeftModel

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"


def is_part_of_an_adapter(model: "PeftModel", weight_name: str) -> bool:
    """peft puts the adapter's name into those of its weights. They need not be trained: some methods freeze a few."""
    return any(part in model.peft_config for part in weight_name.split("."))


def changed_base_weights(model: "PeftModel", origin: ModelOrigin) -> set[str]:
    """The names of the weights that are trained beside the adapters, and of those that an earlier adapter changed."""
    earlier = origin.earlier_adapter
    changed_earlier = earlier.changed_weights if earlier else frozenset()
    untied_weights = set()
    if earlier and earlier.untied_head:
        untied_weights = set(language_model(model).get_output_embeddings().parameters())

    names = set()
    for wrapped_name, parameter in model.named_parameters(remove_duplicate=False):
        name = internals.stored_name(wrapped_name)
        if is_part_of_an_adapter(model, name):
            continue
        name_without_peft = name.removeprefix("base_model.model.").replace(".base_layer", "")
        if parameter.requires_grad or parameter in untied_weights or name_without_peft in changed_earlier:
            names.add(name)
    return names


def write_adapters(folder: Path, model: "PeftModel", origin: ModelOrigin, weights: Mapping[str, Tensor]) -> None:
    model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=origin.embeddings_grown)
    changed = changed_base_weights(model, origin)
    if not changed:
        return
    adapter_name = model.active_adapters[0]
    adapter_folder = folder if adapter_name == "default" else folder / adapter_name
    _add_base_weights(adapter_folder / ADAPTER_WEIGHTS, changed, weights)
    if origin.earlier_adapter and origin.earlier_adapter.untied_head:
        _keep_head_untied(adapter_folder / ADAPTER_CONFIG, model)


def _add_base_weights(file: Path, names: set[str], weights: Mapping[str, Tensor]) -> None:
    """peft saves few of the base model's weights, but loads any that it finds in the file."""
    # The loaded tensors are mapped from the file that is about to be replaced, so we copy them.
    contents = {name: value.clone() for name, value in load_file(file).items()}
    for name in names - contents.keys():
        contents[name] = weights[name].to("cpu", copy=True).contiguous()
    save_file(contents, file, metadata={"format": "pt"})


def _keep_head_untied(config_file: Path, model: "PeftModel") -> None:
    """The base model ties its head to the embeddings. With modules_to_save, peft gives it a weight of its own again."""
    base = language_model(model)
    module_names = {module: name for name, module in base.named_modules()}
    config = disk.read_json(config_file)
    config["modules_to_save"] = [module_names[base.get_output_embeddings()]]
    disk.write_json(config_file, config)
