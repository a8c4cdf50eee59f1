"""Checks of the settings that choose what trains: adapters, new tokens and frozen parts."""

from collections import Counter
from collections.abc import Iterator, Set

from hf_clm.errors import missing_package
from hf_clm.system.types import JsonObject

# Each of these turns adapters on.
ADAPTER_KEYS = ("lora_r", "peft_config", "adapter_name_or_path")
# Each with its key in peft's LoraConfig.
LORA_KEYS = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "use_dora": "use_dora",
    "use_rslora": "use_rslora",
}


def problems(given: JsonObject, covered: Set[str]) -> Iterator[str]:
    yield from _adapters(given, covered)
    yield from _new_tokens(given)
    for key in ("adapter_name_or_path", "eos_token"):
        if given.get(key) == "":
            yield f"{key} is empty. Fill it in, or remove it."


def _adapters(given: JsonObject, covered: Set[str]) -> Iterator[str]:
    present = {*given, *covered}
    chosen = [key for key in ADAPTER_KEYS if key in given]
    if chosen and present.isdisjoint({"model_name_or_path", "adapter_name_or_path"}):
        yield f"{chosen[0]} adapts a trained model, and none is given. Set model_name_or_path, or remove {chosen[0]}."

    details = [key for key in LORA_KEYS if key in given and _asks_for_something(given[key])]
    if "peft_config" in given:
        for key in dict.fromkeys([*chosen, *details]):
            if key != "peft_config":
                yield f"peft_config describes the whole adapter, and {key} is given too. Keep one of them."
    elif present.isdisjoint(ADAPTER_KEYS):
        for key in details:
            yield f"{key} needs lora_r, which turns LoRA on. Set it, or remove {key}."

    if chosen:
        yield from missing_package("peft", chosen[0])
        if given.get("fp8"):
            yield f"fp8 and {chosen[0]} both replace the linear layers. Keep one of them."


def _asks_for_something(value: object) -> bool:
    return value is not False and value != []


def _new_tokens(given: JsonObject) -> Iterator[str]:
    for token, times in Counter(given.get("add_tokens") or []).items():
        if not token:
            yield "add_tokens has an empty entry. Remove it."
        elif times > 1:
            yield f"add_tokens lists {token!r} {times} times. Keep one."
