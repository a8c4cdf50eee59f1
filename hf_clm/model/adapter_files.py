"""Saving adapters alone, with all else that sets the trained model apart from the base that they name."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_clm.model.anatomy import language_model, plain_name, vocabulary_layers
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
    """The names of the weights that are trained beside the adapters, and of frozen ones that are not the base's."""
    earlier = origin.earlier_adapter
    changed_earlier = origin.carried_weights | (earlier.changed_weights if earlier else frozenset())
    untied_weights = set()
    if earlier and earlier.untied_head:
        untied_weights = set(language_model(model).get_output_embeddings().parameters())

    names = set()
    for wrapped_name, parameter in model.named_parameters(remove_duplicate=False):
        name = internals.stored_name(wrapped_name)
        if is_part_of_an_adapter(model, name):
            continue
        if parameter.requires_grad or parameter in untied_weights or plain_name(name) in changed_earlier:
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
    head_name = list(vocabulary_layers(model))[-1]
    config = disk.read_json(config_file)
    saved = config.get("modules_to_save") or []
    if not any(f".{head_name}".endswith(f".{name}") for name in saved):
        config["modules_to_save"] = [*saved, head_name]
    disk.write_json(config_file, config)
