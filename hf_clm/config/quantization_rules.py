"""Checks of the settings that quantize the base model."""

from collections.abc import Iterator, Set

from hf_clm.config import deepspeed_file
from hf_clm.errors import UserError, missing_package
from hf_clm.system.types import JsonObject

_ADAPTER_KEYS = ("lora_r", "peft_config", "adapter_name_or_path")


def problems(given: JsonObject, covered: Set[str]) -> Iterator[str]:
    if not given.get("load_in_4bit") and "load_in_4bit" not in covered:
        # nf4 is the default, which files of other programs often spell out.
        if given.get("bnb_4bit_quant_type", "nf4") != "nf4":
            yield "bnb_4bit_quant_type needs load_in_4bit: true. Set it, or remove bnb_4bit_quant_type."
        if given.get("use_bnb_nested_quant"):
            yield "use_bnb_nested_quant needs load_in_4bit: true. Set it, or remove use_bnb_nested_quant."
    if given.get("load_in_4bit") and given.get("load_in_8bit"):
        yield "load_in_4bit and load_in_8bit are both given. Keep one of them."
        return
    for key in ("load_in_4bit", "load_in_8bit"):
        if given.get(key):
            yield from _problems_of(key, given, covered)


def _problems_of(key: str, given: JsonObject, covered: Set[str]) -> Iterator[str]:
    present = {*covered, *(name for name, value in given.items() if value)}
    trains = given.get("do_train", not given.get("do_eval"))
    yield from missing_package("bitsandbytes", key)
    if present.isdisjoint({"model_name_or_path", "adapter_name_or_path"}):
        yield f"{key} quantizes a trained model, and none is given. Set model_name_or_path, or remove {key}."
    elif trains and present.isdisjoint(_ADAPTER_KEYS):
        yield f"{key} freezes the weights, so only adapters can train. Set lora_r, or remove {key}."
    if given.get("from_flax"):
        yield f"{key} cannot read Flax weights. Save the model in PyTorch's format first, or remove {key}."
    if trains and _shards_weights(given):
        yield f"{key} cannot work with fsdp or ZeRO-3, which shard the weights. Use DDP or ZeRO-2, or remove {key}."


def _shards_weights(given: JsonObject) -> bool:
    if not given.get("deepspeed"):
        return bool(given.get("fsdp"))
    try:
        return deepspeed_file.zero_stage(deepspeed_file.load(given["deepspeed"])) == 3
    except UserError:  # another check reports what is wrong with the file
        return False
