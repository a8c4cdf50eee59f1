"""LoRA through peft."""

from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import PreTrainedModel, set_seed

from hf_clm.config.arguments import ModelArguments
from hf_clm.errors import UserError, first_line, missing_package, raise_all
from hf_clm.model.anatomy import has_tied_head
from hf_clm.model.merging import merge_in_place
from hf_clm.model.origin import EarlierAdapter
from hf_clm.system import console, disk
from hf_clm.system.device import is_out_of_memory


def add_adapters(model: Any, options: ModelArguments, seed: int, empty: bool = False) -> Any:
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer

    assert options.lora_r is not None
    targets: Any = [name for entry in options.lora_target_modules or ["all-linear"] for name in entry.split(",")]
    names = {name for name, _ in model.named_modules()}
    leaves = sorted(
        {
            name.rpartition(".")[2]
            for name, m in model.named_modules()
            if getattr(getattr(m, "weight", 0), "ndim", 0) == 2
        }
    )
    for target in targets:
        if target != "all-linear" and not any(name == target or name.endswith("." + target) for name in names):
            raise UserError(f"lora_target_modules: the model has no layer {target!r}. It has {', '.join(leaves)}.")
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=options.lora_alpha or 2 * options.lora_r,
        lora_dropout=options.lora_dropout,
        target_modules="all-linear" if "all-linear" in targets else targets,
        revision=options.model_revision,
    )
    set_seed(seed)
    try:
        adapted = get_peft_model(model, config, low_cpu_mem_usage=empty)
    except ValueError as error:
        raise UserError(f"lora_target_modules: {first_line(error)}. Name linear layers.") from error
    if any(isinstance(layer, LoraLayer) for layer in (model.get_input_embeddings(), model.get_output_embeddings())):
        raise UserError("lora_target_modules names the embeddings or the head. Name layers of the blocks only.")
    return adapted


def note_large_adapters(earlier: EarlierAdapter) -> None:
    changed = console.plural(len(earlier.changed_weights), "weight")
    console.note(
        f"each saved adapter also holds the {changed} that {earlier.folder} changed, so it is large. "
        "For small ones, start from a merged model."
    )


def base_of(name: str | None) -> dict[str, Any] | None:
    """If `name` is a folder with an adapter alone, the options that load its base model."""
    folder = Path(name or "").expanduser()
    if not name or not (folder / "adapter_config.json").is_file() or (folder / "config.json").exists():
        return None
    raise_all(missing_package("peft", f"the adapter {name}"))
    adapter = disk.read_json(folder / "adapter_config.json")
    return {"model_name_or_path": adapter["base_model_name_or_path"], "model_revision": adapter.get("revision")}


def with_adapter_merged(model: PreTrainedModel, folder: str) -> tuple[PreTrainedModel, EarlierAdapter]:
    """Also returns how the result differs from its base, since an adapter that is trained on it must carry that."""
    from peft import PeftModel

    before, tied = _digests(model), has_tied_head(model)
    try:
        model = merge_in_place(PeftModel.from_pretrained(model, Path(folder).expanduser()))
    except Exception as error:  # peft and safetensors have many kinds
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"model_name_or_path: the adapter {folder} cannot be merged into its base: {first_line(error)}. "
            "Name a whole model."
        ) from error
    changed = frozenset(name for name, digest in _digests(model).items() if digest != before.get(name))
    earlier = EarlierAdapter(folder, changed, untied_head=tied and not has_tied_head(model))
    return model.requires_grad_(), earlier


def _digests(model: PreTrainedModel) -> dict[str, int]:
    return {
        name: xxhash.xxh3_64_intdigest(value.flatten().view(torch.uint8).numpy().data)
        for name, value in model.state_dict().items()
    }
