"""Checks of a quantized base model that need its config, and so come after those of the settings alone."""

import math
from collections.abc import Iterator

import torch

from hf_clm.errors import missing_package, raise_all
from hf_clm.job.blueprint import Blueprint
from hf_clm.job.request import Request
from hf_clm.model import export_dtype, loading, quantization
from hf_clm.model.anatomy import parameter_count
from hf_clm.system import console
from hf_clm.system.device import device_at

_SHARE_OF_MEMORY_FOR_MERGING = 0.8


def check(request: Request, model: Blueprint) -> None:
    raise_all([*_problems_of_loading(request, model), *_problems_of_training(request, model)])
    if request.args.do_train and quantization.bits_of(model.options, model.config):
        _warn_if_the_merge_may_not_fit(request, model)


def _problems_of_loading(request: Request, model: Blueprint) -> Iterator[str]:
    options, config = model.options, model.config
    name = options.model_name_or_path or "the model"
    stored = quantization.stored_settings(config)
    if quantization.stored_bits(config):
        yield from missing_package("bitsandbytes", f"{name}, which is quantized,")
    if not options.quantizes:
        return
    key = "load_in_4bit" if options.load_in_4bit else "load_in_8bit"
    if stored and not stored.get(key):
        how = quantization.describe_settings(stored) or stored.get("quant_method")
        yield f"{name} is quantized already ({how}). Remove {key}, or name the unquantized model."
        return
    for option, value in quantization.as_options(stored).items():
        if request.settings.get(option) not in (None, value):
            yield f"{name} is quantized already ({quantization.describe_settings(stored)}). Remove {option}."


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
    came_with_adapters = model.given_model is not None and quantization.carries_adapters(model.given_model)
    if not model.options.trains_adapters and not came_with_adapters:
        yield "the model is quantized, so only adapters can train on it. Set lora_r, or name the unquantized model."
    yield from request.backend.problems_with_quantized_weights()


def _warn_if_the_merge_may_not_fit(request: Request, model: Blueprint) -> None:
    """The run itself may take a fraction of this, and would find out only after its last step."""
    dtype = export_dtype.asked_for(request.args) or loading.weight_dtype(model.options, model.config)
    size = dtype.itemsize * parameter_count(model.skeleton if model.given_model is None else model.given_model)
    memory = device_at(torch.device("cpu")).capacity() or math.inf
    if size > _SHARE_OF_MEMORY_FOR_MERGING * memory:
        fix = "Set export_dtype: bfloat16, which halves it."
        if dtype.itemsize == 2:
            fix = "The adapters in its checkpoints can be merged elsewhere."
        console.warn(
            f"the merged model takes {console.size(size)} of the host's {console.size(memory)}, "
            f"so the run's last export may run out of memory. {fix}"
        )
