"""Checks of a quantized base model that need its config, and so come after those of the settings alone."""

from collections.abc import Iterator

from hf_clm.errors import missing_package, raise_all
from hf_clm.job.blueprint import Blueprint
from hf_clm.job.request import Request
from hf_clm.model import quantization
from hf_clm.model.anatomy import has_adapters


def check(request: Request, model: Blueprint) -> None:
    raise_all([*_problems_of_loading(request, model), *_problems_of_training(request, model)])


def _problems_of_loading(request: Request, model: Blueprint) -> Iterator[str]:
    options, config = model.options, model.config
    name = options.model_name_or_path or "the model"
    stored = quantization.stored_settings(config)
    if quantization.stored_bits(config):
        yield from missing_package("bitsandbytes", f"{name}, which is quantized,")
    if not options.quantizes:
        return
    key = "load_in_4bit" if options.load_in_4bit else "load_in_8bit"
    if model.given_model is not None:
        yield f"{key} acts while a model loads, and this one is an object. Pass its name, or remove {key}."
    elif stored and not stored.get(key):
        how = quantization.describe_settings(stored) or stored.get("quant_method")
        yield f"{name} is quantized already ({how}). Remove {key}, or name the unquantized model."
    elif stored:
        stored_names = {
            "bnb_4bit_quant_type": "bnb_4bit_quant_type",
            "use_bnb_nested_quant": "bnb_4bit_use_double_quant",
        }
        for ours, theirs in stored_names.items():
            if request.settings.get(ours) not in (None, stored.get(theirs)):
                yield f"{name} is quantized already ({quantization.describe_settings(stored)}). Remove {ours}."


def _problems_of_training(request: Request, model: Blueprint) -> Iterator[str]:
    if not quantization.bits_of(model.options, model.config):
        return
    if model.adapter:
        yield (
            f"model_name_or_path: the adapter {model.adapter} cannot be merged into quantized weights. "
            "Give it as adapter_name_or_path, or name a merged model."
        )
    if not request.args.do_train:
        return
    came_with_adapters = model.given_model is not None and has_adapters(model.given_model)
    if not model.options.trains_adapters and not came_with_adapters:
        yield "the model is quantized, so only adapters can train on it. Set lora_r, or name the unquantized model."
    if request.backend.sharding.weights:
        yield f"{request.backend.name} cannot shard quantized weights. Use DDP or ZeRO-2, or an unquantized model."
