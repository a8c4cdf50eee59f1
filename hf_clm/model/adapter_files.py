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

ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"


def is_part_of_an_adapter(model: "PeftModel", name: str) -> bool:
    """Trained or not: some methods keep frozen projections or indices."""
    return not model.peft_config.keys().isdisjoint(name.split("."))


def changed_base_weights(model: "PeftModel", origin: ModelOrigin) -> set[str]:
    """Those that are trained beside the adapters, and those that an earlier adapter changed."""
    earlier = origin.earlier_adapter
    head = language_model(model).get_output_embeddings()
    own_head = set(head.parameters()) if earlier and earlier.untied_head else set()
    names = set()
    for wrapped_name, parameter in model.named_parameters(remove_duplicate=False):
        name = internals.stored_name(wrapped_name)
        in_base = name.removeprefix("base_model.model.").replace(".base_layer", "")
        if parameter.requires_grad or parameter in own_head or (earlier and in_base in earlier.changed_weights):
            names.add(name)
    return {name for name in names if not is_part_of_an_adapter(model, name)}


def write_adapters(folder: Path, model: "PeftModel", origin: ModelOrigin, weights: Mapping[str, Tensor]) -> None:
    base = language_model(model)
    model.save_pretrained(folder, state_dict=weights, save_embedding_layers=origin.embeddings_grown)
    changed = changed_base_weights(model, origin)
    if not changed:
        return
    # peft saves few of the base model's weights, but loads any that it finds in the file.
    (active, *_) = model.active_adapters
    own = folder if active == "default" else folder / active
    saved = load_file(own / ADAPTER_WEIGHTS)
    saved = {name: value.clone() for name, value in saved.items()}  # they are mapped from the file that is replaced
    saved |= {name: weights[name].to("cpu", copy=True).contiguous() for name in changed - saved.keys()}
    earlier = origin.earlier_adapter
    if earlier and earlier.untied_head:  # on loading, the head needs a weight of its own again
        head = next(name for name, module in base.named_modules() if module is base.get_output_embeddings())
        disk.write_json(own / ADAPTER_CONFIG, {**disk.read_json(own / ADAPTER_CONFIG), "modules_to_save": [head]})
    save_file(saved, own / ADAPTER_WEIGHTS, metadata={"format": "pt"})
