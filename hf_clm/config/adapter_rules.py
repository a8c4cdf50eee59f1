"""Checks of the settings that choose what trains: adapters, new tokens and frozen parts."""

from collections.abc import Iterator, Set

from hf_clm.errors import missing_package
from hf_clm.system.types import JsonObject


def problems(given: JsonObject, covered: Set[str]) -> Iterator[str]:
    present = {*given, *covered}
    if "lora_r" in given and "model_name_or_path" not in present:
        yield "lora_r adapts a trained model, and none is given. Set model_name_or_path, or remove lora_r."
    for key in ("lora_alpha", "lora_dropout", "lora_target_modules"):
        if key in given and "lora_r" not in present:
            yield f"{key} needs lora_r, which turns LoRA on. Set it, or remove {key}."
    if given.get("lora_r"):
        yield from missing_package("peft", "lora_r")
    if given.get("fp8") and given.get("lora_r"):
        yield "fp8 and lora_r both replace the linear layers. Keep one of them."
