"""Values that Trainer hands on unread, to libraries that would reject them only once the weights are loaded."""

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import GradientAccumulationPlugin
from huggingface_hub.utils import validate_repo_id
from torch.utils.checkpoint import checkpoint
from transformers.trainer_pt_utils import AcceleratorConfig

from hf_clm.config import launch
from hf_clm.config.files import read_mapping
from hf_clm.errors import UserError, first_line, suggestion
from hf_clm.system.device import has_accelerator

# What Trainer reads of fsdp_config under FSDP2.
_FSDP_KEYS = (
    *("version", "reshard_after_forward", "cpu_offload", "auto_wrap_policy", "transformer_layer_cls_to_wrap"),
    *("min_num_params", "state_dict_type", "cpu_ram_efficient_loading", "activation_checkpointing"),
    *("xla", "xla_fsdp_v2", "xla_fsdp_grad_ckpt"),
)
_STATE_DICT_TYPES = ("FULL_STATE_DICT", "SHARDED_STATE_DICT")


def mapping_of(given: Mapping[str, Any], key: str) -> dict[str, Any]:
    """An option that is a mapping, or the path of a file with one."""
    value = given.get(key)
    try:
        return read_mapping(Path(value).expanduser()) if isinstance(value, str) and value else value or {}
    except UserError as error:
        raise UserError(f"{key}: {error}") from error


def fsdp_config(given: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("fsdp_"): value for key, value in mapping_of(given, "fsdp_config").items()}


def problems(given: Mapping[str, Any]) -> Iterator[str]:
    for check in (_text_for_mappings, _optim_args, _checkpointing, _compiler, _names, _accelerator, _fsdp):
        yield from check(given)


def notices(given: Mapping[str, Any]) -> Iterator[str]:
    if given.get("fsdp") and (idle := [key for key in fsdp_config(given) if key not in _FSDP_KEYS]):
        yield f"fsdp_config: {', '.join(idle)} {'has' if len(idle) == 1 else 'have'} no effect on FSDP2."


def _text_for_mappings(given: Mapping[str, Any]) -> Iterator[str]:
    for key in ("lr_scheduler_kwargs", "activation_checkpointing_kwargs"):
        if isinstance(given.get(key), str) and given[key]:
            yield f'{key} must be a mapping, such as {{"key": 1}}, not {given[key]!r}.'


def _optim_args(given: Mapping[str, Any]) -> Iterator[str]:
    if (text := given.get("optim_args")) and any(entry.count("=") != 1 for entry in text.split(",")):
        yield f'optim_args must look like "momentum=0.9,nesterov=true", not {text!r}.'


def _checkpointing(given: Mapping[str, Any]) -> Iterator[str]:
    name = "activation_checkpointing_kwargs"
    if not given.get("activation_checkpointing") or not isinstance(given.get(name), dict):
        return
    parameters = inspect.signature(checkpoint).parameters.values()
    known = [
        "every_n_layers",
        "offload",
        "preserve_rng_state",
        *(p.name for p in parameters if p.kind == p.KEYWORD_ONLY),
    ]
    options = dict(given[name])
    if unknown := [key for key in options if key not in known]:
        yield f"{name}: unknown key {unknown[0]!r}.{suggestion(unknown[0], known) or ' It takes ' + ', '.join(known)}"
        return
    every_n_layers = options.pop("every_n_layers", 1)
    if not isinstance(every_n_layers, int) or every_n_layers < 1:
        yield f"{name}: every_n_layers must be a whole number above 0, not {every_n_layers!r}."
    on_cpu = given.get("use_cpu", not has_accelerator())
    if options.pop("offload", False) and on_cpu and not launch.is_planning():
        yield f"{name}: offload moves activations from a GPU to the CPU, and this run is on the CPU. Remove it."
    try:
        checkpoint(torch.neg, torch.zeros(1, requires_grad=True), **(options or {"use_reentrant": False}))
    except (ValueError, TypeError) as error:
        yield f"{name}: {first_line(error)}. Correct or remove it."


def _compiler(given: Mapping[str, Any]) -> Iterator[str]:
    backend, mode = given.get("torch_compile_backend"), given.get("torch_compile_mode")
    if backend and backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        hint = suggestion(backend, known) or " Try inductor."
        yield f"torch_compile_backend {backend!r} is not known to torch.{hint}"
    elif mode and backend in (None, "inductor"):
        try:
            torch.compile(mode=mode)(torch.neg)  # compiles nothing until it is called
        except RuntimeError as error:
            yield f"torch_compile_mode: {first_line(error)}."


def _names(given: Mapping[str, Any]) -> Iterator[str]:
    if given.get("push_to_hub") and "hub_model_id" in given:
        try:
            validate_repo_id(given["hub_model_id"])
        except ValueError as error:
            yield f"hub_model_id: {first_line(error)}."
    if "project" in given and "wandb" in given.get("report_to", ["wandb"]):
        import wandb

        try:
            wandb.Settings(project=given["project"])
        except wandb.errors.UsageError as error:
            yield f"project: {first_line(error)}. Choose another name; a team goes in WANDB_ENTITY."


def _accelerator(given: Mapping[str, Any]) -> Iterator[str]:
    config = mapping_of(given, "accelerator_config")
    accumulation = config.get("gradient_accumulation_kwargs") or {}
    try:
        AcceleratorConfig(**config)
        GradientAccumulationPlugin(**accumulation)
    except TypeError as error:
        yield f"accelerator_config: {first_line(error)}. Correct or remove it."
        return
    for key in ("split_batches", "dispatch_batches"):
        if config.get(key):
            yield f"{key} is not supported: each process reads its own samples. Remove it, and set global_batch_size."
    if "num_steps" in accumulation:
        yield "accelerator_config: num_steps is not supported. Set gradient_accumulation_steps."


def _fsdp(given: Mapping[str, Any]) -> Iterator[str]:
    config = fsdp_config(given)
    if not given.get("fsdp"):
        return
    if str(config.get("version", 2)) != "2" or config.get("xla"):
        yield "fsdp_config: only FSDP2 is supported. Set version to 2, without xla."
    kind = str(config.get("state_dict_type", _STATE_DICT_TYPES[0])).upper()
    if kind not in _STATE_DICT_TYPES:
        yield f"fsdp_config: state_dict_type must be {' or '.join(_STATE_DICT_TYPES)}, not {kind!r}."
    if kind == "SHARDED_STATE_DICT" and given.get("save_only_model"):
        yield "save_only_model needs whole weights. Remove it, or state_dict_type from fsdp_config."
    if str(config.get("activation_checkpointing")).lower() == "true" and given.get("activation_checkpointing"):
        yield "activation_checkpointing is on both as a setting and in fsdp_config. Keep one of them."
