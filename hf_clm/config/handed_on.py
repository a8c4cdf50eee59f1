"""Values that Trainer hands on unread, to libraries that would reject them only once the weights are loaded."""

import inspect
from collections.abc import Iterator

import torch
from accelerate.utils import GradientAccumulationPlugin
from huggingface_hub.utils import validate_repo_id
from torch.utils.checkpoint import checkpoint
from transformers.trainer_pt_utils import AcceleratorConfig

from hf_clm.config import launch
from hf_clm.config.files import mapping_of
from hf_clm.errors import first_line, suggestion
from hf_clm.system.device import has_accelerator
from hf_clm.system.types import JsonObject


def problems(given: JsonObject) -> Iterator[str]:
    yield from _text_for_mappings(given)
    yield from _optim_args(given)
    yield from _activation_checkpointing(given)
    yield from _compiler(given)
    yield from _hub_model_id(given)
    yield from _wandb_project(given)
    yield from _accelerator_config(given)


def _text_for_mappings(given: JsonObject) -> Iterator[str]:
    for key in ("lr_scheduler_kwargs", "activation_checkpointing_kwargs"):
        if isinstance(given.get(key), str) and given[key]:
            yield f'{key} must be a mapping, such as {{"key": 1}}, not {given[key]!r}.'


def _optim_args(given: JsonObject) -> Iterator[str]:
    text = given.get("optim_args")
    if text and any(entry.count("=") != 1 for entry in text.split(",")):
        yield f'optim_args must look like "momentum=0.9,nesterov=true", not {text!r}.'


def _activation_checkpointing(given: JsonObject) -> Iterator[str]:
    name = "activation_checkpointing_kwargs"
    if not given.get("activation_checkpointing") or not isinstance(given.get(name), dict):
        return
    options = dict(given[name])
    known = _checkpointing_keys()
    for key in options:
        if key not in known:
            hint = suggestion(key, known) or f" It takes {', '.join(known)}"
            yield f"{name}: unknown key {key!r}.{hint}"
            return

    # transformers reads these two itself, and hands the rest to torch.
    every_n_layers = options.pop("every_n_layers", 1)
    offload = options.pop("offload", False)
    if not isinstance(every_n_layers, int) or every_n_layers < 1:
        yield f"{name}: every_n_layers must be a whole number above 0, not {every_n_layers!r}."
    on_cpu = given.get("use_cpu", not has_accelerator())
    if offload and on_cpu and not launch.is_planning():
        yield f"{name}: offload moves activations from a GPU to the CPU, and this run is on the CPU. Remove it."
    try:
        checkpoint(torch.neg, torch.zeros(1, requires_grad=True), **(options or {"use_reentrant": False}))
    except (ValueError, TypeError) as error:
        yield f"{name}: {first_line(error)}. Correct or remove it."


def _checkpointing_keys() -> list[str]:
    parameters = inspect.signature(checkpoint).parameters.values()
    of_torch = [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
    return ["every_n_layers", "offload", "preserve_rng_state", *of_torch]


def _compiler(given: JsonObject) -> Iterator[str]:
    backend = given.get("torch_compile_backend")
    mode = given.get("torch_compile_mode")
    if backend:
        known = torch.compiler.list_backends(exclude_tags=())
        if backend not in known:
            hint = suggestion(backend, known) or " Try inductor."
            yield f"torch_compile_backend {backend!r} is not known to torch.{hint}"
    if mode and backend in (None, "inductor"):
        try:
            torch.compile(mode=mode)(torch.neg)  # this compiles nothing until it is called
        except RuntimeError as error:
            yield f"torch_compile_mode: {first_line(error)}."


def _hub_model_id(given: JsonObject) -> Iterator[str]:
    if given.get("push_to_hub") and "hub_model_id" in given:
        try:
            validate_repo_id(given["hub_model_id"])
        except ValueError as error:
            yield f"hub_model_id: {first_line(error)}."


def _wandb_project(given: JsonObject) -> Iterator[str]:
    if "project" in given and "wandb" in given.get("report_to", ["wandb"]):
        import wandb

        try:
            wandb.Settings(project=given["project"])
        except wandb.errors.UsageError as error:
            yield f"project: {first_line(error)}. Choose another name; a team goes in WANDB_ENTITY."


def _accelerator_config(given: JsonObject) -> Iterator[str]:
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
