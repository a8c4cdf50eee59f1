"""LoRA through peft."""

from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import set_seed

from .. import disk
from ..config.arguments import ModelArguments
from ..errors import UserError, first_line, missing_package, raise_all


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


def merged_weights(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The base model's weights with the adapters added in. From gathered `weights`, so it suits every backend."""
    from peft.tuners.lora import LoraLayer

    merged = {name: value for name, value in weights.items() if ".lora_" not in name}
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            base = merged.pop(f"{name}.base_layer.weight")
            for adapter in layer.active_adapters:
                down, up = (weights[f"{name}.lora_{side}.{adapter}.weight"].float() for side in "AB")
                change = up @ down * layer.scaling[adapter]
                base = (base.float() + (change.t() if layer.fan_in_fan_out else change)).to(base.dtype)
            merged[f"{name}.weight"] = base
    return {
        name.removeprefix("base_model.model.").replace(".base_layer.", "."): value for name, value in merged.items()
    }


def base_of(name: str | None) -> dict[str, Any] | None:
    """If `name` is a folder with an adapter alone, the options that load its base model."""
    folder = Path(name or "").expanduser()
    if not name or not (folder / "adapter_config.json").is_file() or (folder / "config.json").exists():
        return None
    raise_all(missing_package("peft", f"the adapter {name}"))
    adapter = disk.read_json(folder / "adapter_config.json")
    return {"model_name_or_path": adapter["base_model_name_or_path"], "model_revision": adapter.get("revision")}


def with_adapter_merged(model: Any, folder: str) -> Any:
    from peft import PeftModel

    return PeftModel.from_pretrained(model, Path(folder).expanduser()).merge_and_unload().requires_grad_()
