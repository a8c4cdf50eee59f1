"""Writing a model's weights to a folder that from_pretrained opens."""

import copy
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_clm.model.adapter_files import changed_base_weights, is_part_of_an_adapter, write_adapters
from hf_clm.model.anatomy import language_model
from hf_clm.model.merging import merged_copy
from hf_clm.model.origin import ModelOrigin
from hf_clm.system import internals


def has_adapters(model: Any) -> bool:
    return language_model(model) is not model


def weights_saved_with_adapters(model: nn.Module, origin: ModelOrigin) -> set[str] | None:
    """The names of the weights that `write_model` needs when it does not merge. None stands for all of them."""
    if not has_adapters(model) or origin.embeddings_grown:
        return None
    adapter_weights = {name for name in model.state_dict() if is_part_of_an_adapter(model, name)}
    return adapter_weights | changed_base_weights(model, origin)


def write_model(
    folder: Path,
    model: Any,
    origin: ModelOrigin,
    weights: dict[str, Tensor],
    tokenizer: Any,
    *,
    merge: bool = False,
    **options: Any,
) -> None:
    """With adapters, this writes them alone, unless asked to `merge`."""
    if not has_adapters(model):
        write_whole_model(folder, model, origin, weights, **options)
    elif merge:
        merged = merged_copy(model, weights)
        write_whole_model(folder, merged, origin, merged.state_dict(), **options)
    else:
        write_adapters(folder, model, origin, weights)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def write_whole_model(
    folder: Path, model: PreTrainedModel, origin: ModelOrigin, weights: dict[str, Tensor], **options: object
) -> None:
    if model.can_generate():
        internals.accept_as_published(model.generation_config)
    with internals.saving_on_any_rank(model):
        model.save_pretrained(folder, state_dict=dict(weights), **options)
    # save_pretrained describes the live module, which a backend may have cast and Trainer has changed.
    config = copy.deepcopy(model.config)
    config.dtype = next(value.dtype for value in weights.values() if value.is_floating_point())
    config.architectures = [name.removeprefix("FSDP") for name in config.architectures]
    if getattr(config, "use_cache", None) is False:
        config.use_cache = origin.use_cache
    config.save_pretrained(folder)
