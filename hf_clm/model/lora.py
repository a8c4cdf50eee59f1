"""LoRA through peft: adding new adapters, and starting from a saved one."""

from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import torch
import xxhash
from torch import nn
from transformers import PreTrainedModel, set_seed

from hf_clm.config.arguments import ModelArguments
from hf_clm.errors import UserError, first_line, missing_package, raise_all
from hf_clm.model.adapter_files import ADAPTER_CONFIG
from hf_clm.model.anatomy import has_tied_head
from hf_clm.model.merging import merge_in_place
from hf_clm.model.origin import EarlierAdapter
from hf_clm.system import console, disk
from hf_clm.system.device import is_out_of_memory

if TYPE_CHECKING:
    from peft import PeftModel

_ALL_LINEAR = "all-linear"  # peft's name for every linear layer but the head


class BaseModelOptions(TypedDict):
    """The fields of ModelArguments that load an adapter's base model."""

    model_name_or_path: str
    model_revision: str | None


def add_adapters(model: PreTrainedModel, options: ModelArguments, seed: int, *, empty: bool = False) -> "PeftModel":
    """With `empty`, the adapters get no weights, as suits a model that has none."""
    from peft import LoraConfig, PeftModel, get_peft_model
    from peft.tuners.lora import LoraLayer

    assert options.lora_r is not None
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=options.lora_alpha or 2 * options.lora_r,  # type: ignore[arg-type]  # peft takes a float too
        lora_dropout=options.lora_dropout,
        target_modules=_checked_targets(model, options.lora_target_modules or [_ALL_LINEAR]),
        revision=options.model_revision,
    )
    set_seed(seed)
    try:
        adapted = get_peft_model(model, config, low_cpu_mem_usage=empty)
    except ValueError as error:
        raise UserError(f"lora_target_modules: {first_line(error)}. Name linear layers.") from error
    if isinstance(model.get_input_embeddings(), LoraLayer) or isinstance(model.get_output_embeddings(), LoraLayer):
        raise UserError("lora_target_modules names the embeddings or the head. Name layers of the blocks only.")
    assert isinstance(adapted, PeftModel)
    return adapted


def _checked_targets(model: nn.Module, entries: list[str]) -> list[str] | str:
    """lora_target_modules as peft takes it. peft ignores a misspelt name as long as another one matches."""
    targets = ",".join(entries).split(",")
    module_names = [name for name, _ in model.named_modules()]
    for target in targets:
        exists = any(name == target or name.endswith(f".{target}") for name in module_names)
        if not exists and target != _ALL_LINEAR:
            choices = ", ".join(_names_of_layers_with_a_matrix(model))
            raise UserError(f"lora_target_modules: the model has no layer {target!r}. It has {choices}.")
    return _ALL_LINEAR if _ALL_LINEAR in targets else targets


def _names_of_layers_with_a_matrix(model: nn.Module) -> list[str]:
    names = set()
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if isinstance(weight, torch.Tensor) and weight.ndim == 2:
            names.add(name.rpartition(".")[2])
    return sorted(names)


def base_model_options(name: str | None) -> BaseModelOptions | None:
    """If `name` is a folder with an adapter alone, the options that load its base model."""
    if not name:
        return None
    folder = Path(name).expanduser()
    if not (folder / ADAPTER_CONFIG).is_file() or (folder / "config.json").exists():
        return None
    raise_all(missing_package("peft", f"the adapter {name}"))
    config = disk.read_json(folder / ADAPTER_CONFIG)
    return BaseModelOptions(model_name_or_path=config["base_model_name_or_path"], model_revision=config.get("revision"))


def with_adapter_merged(model: PreTrainedModel, folder: str) -> tuple[PreTrainedModel, EarlierAdapter]:
    """Also returns how the result differs from its base, since an adapter that is trained on it must carry that."""
    from peft import PeftModel

    digests_before = _weight_digests(model)
    head_was_tied = has_tied_head(model)
    try:
        merged = merge_in_place(PeftModel.from_pretrained(model, Path(folder).expanduser()))
    except Exception as error:  # peft and safetensors raise errors of many classes
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"model_name_or_path: the adapter {folder} cannot be merged into its base: {first_line(error)}. "
            "Name a whole model."
        ) from error
    merged.requires_grad_()  # peft has frozen it
    changed = [name for name, digest in _weight_digests(merged).items() if digest != digests_before.get(name)]
    untied_head = head_was_tied and not has_tied_head(merged)
    return merged, EarlierAdapter(folder, changed_weights=frozenset(changed), untied_head=untied_head)


def _weight_digests(model: PreTrainedModel) -> dict[str, int]:
    return {
        name: xxhash.xxh3_64_intdigest(value.flatten().view(torch.uint8).numpy().data)
        for name, value in model.state_dict().items()
    }


def note_large_adapters(earlier: EarlierAdapter) -> None:
    changed = console.plural(len(earlier.changed_weights), "weight")
    console.note(
        f"each saved adapter also holds the {changed} that {earlier.folder} changed, so it is large. "
        "For small ones, start from a merged model."
    )
