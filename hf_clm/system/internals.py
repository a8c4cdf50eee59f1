"""Every use of something private in torch, transformers, accelerate, DeepSpeed or lm_eval, but for Trainer's methods.

Those stand together in trainer.py. tests/system/test_internals.py fails when one of them moves.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from hf_clm.system.attributes import replaced

if TYPE_CHECKING:
    from accelerate import Accelerator
    from datasets import IterableDataset
    from lm_eval.tasks._index import Entry
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, TrainingArguments
    from transformers.trainer_pt_utils import AcceleratorConfig

DispatchMode = TorchDispatchMode
# What torch, accelerate, transformers and we leave on a module by hooking into it or replacing a method.
_WRAPPING = (
    "forward",
    "train",
    "zero_grad",
    "_compiled_call_impl",
    "_original_forward",
    "_old_forward",
    "_hf_hook",
    "_output_capturing_hooks_installed",
    "_use_kernels",
    "_kernels_mode",
)
_LONGEST_CAUSE = 200  # characters


# torch's compiler


def fake_tensors() -> AbstractContextManager[object]:
    """Within this, new tensors have shapes and no storage."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def compile_backend(name: str, mode: str | None, dynamic: bool, cuda_graphs: bool) -> Callable:
    """The backend that torch.compile would make of these settings, so that ours can wrap it."""
    if name != "inductor":
        return torch._TorchCompileWrapper(name, mode, None, dynamic)
    # With torch's own random kernels, compiled dropout draws as uncompiled dropout does, and the two can be compared.
    options = {"fallback_random": True, "triton.cudagraphs": cuda_graphs}
    return torch._TorchCompileInductorWrapper(mode, options, dynamic)


@contextmanager
def tracing_settings() -> Iterator[None]:
    """Dynamo's settings while our compiled code runs. The user's own compiled code keeps its settings."""
    import torch.fx.experimental._config as shapes

    dynamo = torch._dynamo.config.patch(
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,  # without this, a checkpointed block is not compiled
        optimize_ddp=False,  # it would cut the body into a graph for each of DDP's buckets
        specialize_float=True,  # a model's floats are constants, also where its shapes vary
        recompile_limit=32,  # all the models of one architecture in a process share it
    )
    # By default, two sizes that happen to be equal in the first pass must stay so, or the code is compiled again.
    with dynamo, shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield


@contextmanager
def kernel_routing_restored() -> Iterator[None]:
    """transformers' attention layers set a global of the `kernels` package, and set it back.

    Around flex attention, compiled code loses the second step, and would be compiled again for the changed global.
    """
    routing = getattr(sys.modules.get("kernels._internals.layer.layer"), "_ACTIVE_KERNEL_FUNCS", None)
    before = dict(vars(routing)) if routing else {}
    try:
        yield
    finally:
        if routing:
            vars(routing).update(before)


def cuda_graphs_skipped() -> int:
    """How often inductor has declined to record a graph."""
    return torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def last_recompile_cause() -> str:
    failures = max(torch._dynamo.utils.guard_failures.values(), key=len, default=[])
    if not failures:
        return "unknown"
    first_line = str(failures[-1]).strip().splitlines()[0]
    without_comment = first_line.partition("  #")[0]
    return without_comment[:_LONGEST_CAUSE]


# What backends wrap around modules


def is_checkpoint_wrapper(module: nn.Module) -> bool:
    """FSDP's own activation checkpointing puts these around the blocks."""
    return hasattr(module, "_checkpoint_wrapped_module")


def stored_name(name: str) -> str:
    """A parameter's name as state_dict gives it, which leaves those wrappers out."""
    return name.replace("_checkpoint_wrapped_module.", "")


def bare_copy(model: nn.Module) -> nn.Module:
    """New modules and configs around the same tensors, without any backend's hooks, wrappers and classes.

    copy.deepcopy would take the backend along, and FSDP refuses it.
    """
    from torch.distributed.fsdp import FSDPModule
    from transformers import GenerationConfig, PreTrainedConfig

    copies: dict[int, Any] = {}  # by the original's id, so that what is shared stays shared

    def copied(value: Any) -> Any:
        if isinstance(value, PreTrainedConfig | GenerationConfig):
            return copy.deepcopy(value, copies)
        if type(value) in (list, set):
            return type(value)(copied(item) for item in value)
        if type(value) is dict:
            return {key: copied(item) for key, item in value.items()}
        if not isinstance(value, nn.Module):
            return value
        if is_checkpoint_wrapper(value) and "_checkpoint_wrapped_module" in value._modules:
            return copied(value._checkpoint_wrapped_module)
        if id(value) not in copies:
            copy_module(value)
        return copies[id(value)]

    def copy_module(original: nn.Module) -> None:
        own_class = next(base for base in type(original).__mro__ if not issubclass(base, FSDPModule))
        module = cast(nn.Module, object.__new__(own_class))
        copies[id(original)] = module
        nn.Module.__init__(module)  # this gives it empty tables of hooks, which are not copied over
        left_out = {*vars(module), *_WRAPPING}
        vars(module).update({key: copied(item) for key, item in vars(original).items() if key not in left_out})
        module._parameters.update(original._parameters.items())
        module._buffers.update(original._buffers)
        module._non_persistent_buffers_set.update(original._non_persistent_buffers_set)
        module._modules.update({name: copied(child) for name, child in original._modules.items()})

    result = copied(model)
    copies.clear()  # the two functions above form a cycle, which would keep the copy's weights until it is collected
    return result


# Devices and process groups


def use_one_gpu(args: "TrainingArguments") -> int:
    """Without a launcher Trainer would spread over all GPUs with DataParallel. Returns how many stay idle."""
    idle = max(0, args._n_gpu - 1)
    args._n_gpu -= idle
    return idle


def set_up_device_again(args: "TrainingArguments") -> None:
    """The arguments found their device and process group when they were made, and the environment has changed since."""
    del vars(args)["_setup_devices"]
    args.device  # noqa: B018


def collectives_begun() -> int:
    """How many collectives this rank has entered, on the groups that hold every rank."""
    count = 0
    for group in list(torch.distributed.distributed_c10d._world.pg_map):
        if group.size() == torch.distributed.get_world_size():
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def own_store_connection() -> torch.distributed.Store:
    """A second connection to the store where the ranks met. A call that blocks on the first does not hold it up."""
    return torch.distributed.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]


def allow_fsdp_on_cpu() -> None:
    """accelerate runs DDP without a word unless it believes that it has GPUs."""
    from accelerate import DistributedType, PartialState

    PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU


# Data sets, models and their configs


def has_format(dataset: "IterableDataset") -> bool:
    """Whether `with_format` was called on a `datasets.IterableDataset`."""
    return dataset._formatting is not None and dataset._formatting.format_type is not None


def attention_of(config: "PreTrainedConfig") -> str:
    return config.get_text_config()._attn_implementation


@contextmanager
def attention_set_to(config: "PreTrainedConfig", name: str) -> Iterator[None]:
    text_config = config.get_text_config()
    before = text_config._attn_implementation
    text_config._attn_implementation = name
    try:
        yield
    finally:
        text_config._attn_implementation = before


def own_loss_function(model: nn.Module) -> Callable[..., object] | None:
    """What `model.loss_function` was set to. None where the model finds its loss by its type."""
    return vars(model).get("_loss_function")


@contextmanager
def loss_function_set_to(model: "PreTrainedModel", function: Callable[..., object]) -> Iterator[None]:
    own = own_loss_function(model)
    model.loss_function = function
    try:
        yield
    finally:
        del model._loss_function
        if own is not None:
            model.loss_function = own


@contextmanager
def saving_on_any_rank(model: nn.Module) -> Iterator[None]:
    """Off rank 0, save_pretrained writes nothing and says nothing, which would undo save_on_each_node."""
    with replaced(model, should_save_on_this_rank=lambda is_main_process: is_main_process):
        yield


def accept_as_published(config: "GenerationConfig") -> None:
    """transformers saves a generation config with quirks only if it is unchanged, and Trainer changes its tokens."""
    config._original_object_hash = hash(config)


def keep_custom_entries(config: "GenerationConfig") -> None:
    """Loading drops the unknown keys of a generation config that was once derived from the model's config."""
    config._from_model_config = None


def kept_in_float32(model: "PreTrainedModel", dtype: torch.dtype) -> list[str]:
    """Patterns for the names of the weights that from_pretrained leaves in float32 when it is asked for `dtype`."""
    return list(model._get_dtype_plan(dtype))


def as_in_the_files(model: "PreTrainedModel", weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights` under the names and in the shapes that save_pretrained gives them."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    ignored = model._keys_to_ignore_on_save or ()
    kept = {name: value for name, value in weights.items() if name not in ignored}
    return revert_weight_conversion(model, remove_tied_weights_from_state_dict(kept, model))


def saves_its_own_adapter(model: "PreTrainedModel") -> bool:
    """After transformers' add_adapter or load_adapter, save_pretrained writes that adapter alone."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


# DeepSpeed


def skip_deepspeed_inference_build() -> None:
    """On CPU DeepSpeed compiles a shared-memory reduction for a minute, which training never calls."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@contextmanager
def zero_init_off() -> Iterator[None]:
    """Under ZeRO-3 transformers partitions every model as it is built."""
    from transformers.integrations import deepspeed

    before = getattr(deepspeed, "_hf_deepspeed_config_weak_ref", None)
    deepspeed._hf_deepspeed_config_weak_ref = None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = before


def is_partitioned(model: nn.Module) -> bool:
    """Whether the model was loaded in shards, so that this rank lacks its weights."""
    from transformers.integrations.fsdp import is_fsdp_enabled

    return is_fsdp_enabled() or any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def whole_shape(tensor: Tensor) -> torch.Size:
    """ZeRO-3 empties a parameter and keeps its shape beside it."""
    return getattr(tensor, "ds_shape", tensor.shape)


def gathered(parameter: Tensor) -> AbstractContextManager[object]:
    """Within this, a weight that ZeRO-3 has partitioned is whole, and the first rank may change it."""
    if not hasattr(parameter, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([parameter], modifier_rank=0)


def deepspeed_weight(parameter: nn.Parameter) -> Tensor | None:
    """The whole weight at its best precision, where DeepSpeed keeps it elsewhere. Every rank must call this."""
    is_cast = hasattr(parameter, "_hp_mapping") and parameter.dtype != torch.float32
    optimizer_has_it_in_float32 = is_cast or hasattr(parameter, "_z3_optimizer")
    if optimizer_has_it_in_float32 and parameter.requires_grad:
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(parameter).detach()
    if hasattr(parameter, "ds_id"):
        with gathered(parameter):
            return parameter.detach().clone()
    return None


def make_deepspeed_check_overflow(engine: nn.Module) -> None:
    """In float32 its check is off, and a NaN in the gradient would reach the weights."""
    if hasattr(engine.optimizer, "check_grad_overflow"):
        engine.optimizer.check_grad_overflow = True  # type: ignore[union-attr, assignment]


# accelerate


def accelerator_config(args: "TrainingArguments") -> "AcceleratorConfig":
    """The field is declared as a mapping or a path, and holds an object once the arguments are made."""
    return cast("AcceleratorConfig", args.accelerator_config)


@contextmanager
def left_unprepared(model: nn.Module, accelerator: "Accelerator") -> Iterator[None]:
    """accelerate marks a model that it has prepared for evaluation, and would then train it without DDP."""
    was_prepared = hasattr(model, "_is_accelerate_prepared")
    try:
        yield
    finally:
        if not was_prepared and hasattr(model, "_is_accelerate_prepared"):
            accelerator.unwrap_model(model, keep_fp32_wrapper=False)
            vars(model).pop("_is_accelerate_prepared", None)
            accelerator._models.remove(model)


def without_accelerates_autocast(model: nn.Module) -> AbstractContextManager[None]:
    """Under mixed precision, accelerate replaces the forward of a model that it prepares."""
    own_forward = vars(model).get("_original_forward")
    return nullcontext() if own_forward is None else replaced(model, forward=own_forward)


# lm_eval


def task_file_entry(file: Path) -> "Entry | None":
    """The file as a TaskManager's index holds it, unless it defines no task or group. None of its code is run.

    A TaskManager reads only whole trees of folders, and skips a faulty file without a word.
    """
    from lm_eval.tasks._index import TaskIndex
    from lm_eval.tasks._yaml_loader import load_yaml

    config = load_yaml(file, resolve_func=False)
    name = config.get("group") or config.get("task")
    if not isinstance(name, str):
        return None
    index: dict[str, Entry] = {}
    TaskIndex.process_cfg(config, file, index)
    return index[name]


@contextmanager
def without_lm_evals_progress_bars() -> Iterator[None]:
    """It has no switch for most of them."""
    from lm_eval.api import model, task
    from lm_eval.models import huggingface
    from tqdm import tqdm

    def silent_bar(*arguments: Any, **options: Any) -> tqdm:
        return tqdm(*arguments, **{**options, "disable": True})

    with ExitStack() as stack:
        for module in (model, task, huggingface):
            stack.enter_context(replaced(module, tqdm=silent_bar))
        yield
