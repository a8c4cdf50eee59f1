"""Reading the final export back before it is published: it must be the model that was trained."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_clm.errors import RunError, first_line
from hf_clm.model import anatomy
from hf_clm.model.causality import comparable, plain_attention
from hf_clm.model.export import has_adapters
from hf_clm.model.merging import merged_copy
from hf_clm.model.skeleton import is_built_from_its_config
from hf_clm.model.twin import twin_of
from hf_clm.model.undisturbed import undisturbed
from hf_clm.system import console, internals
from hf_clm.system.device import Device, device_at, is_out_of_memory

_LENGTH = 8  # tokens
# The error of a position's logits, relative to their size.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.2
_ROOM = 1.5  # times the weights' size must be free, to load them again


def first_not_finite(weights: Mapping[str, Tensor], model: nn.Module) -> str | None:
    """A weight's name. Buffers do not count, since a mask may hold infinities."""
    buffers = {internals.stored_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    for name, value in weights.items():
        if name in buffers or not value.is_floating_point() or value.element_size() < 2 or not value.numel():
            continue
        if not torch.stack(value.aminmax()).isfinite().all():  # which needs no memory of the weight's size
            return name
    return None


def require_finite(weights: Mapping[str, Tensor], model: nn.Module) -> None:
    if name := first_not_finite(weights, model):
        raise RunError(
            f"{name} holds values that are not finite, so the model was not exported. Training has diverged: "
            "lower learning_rate, check the optimizer's settings, such as adam_epsilon, and start over."
        )


def verify_export(folder: Path, model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Raises RunError unless `folder` holds `model`, whose gathered `weights` these are. No other rank takes part."""
    with torch.random.fork_rng([]):
        _compare_tensors(folder, merged_copy(model, weights) if has_adapters(model) else twin_of(model, weights))
    if difference := difference_when_loaded(model, weights, folder):
        raise RunError(f"the export is not the trained model: {difference}.")


def difference_when_loaded(
    model: nn.Module, weights: Mapping[str, Tensor], folder: Path | None, **loading: object
) -> str | None:
    """How what from_pretrained makes of these arguments differs from `model`. None also if it would not fit."""
    trained, device = twin_of(model, weights), device_at(next(model.parameters()).device)
    if not _can_load_again(trained, device):
        return None
    base = anatomy.language_model(trained)
    ids = _some_ids(base)
    loading |= {"attn_implementation": internals.attention_of(base.config), "use_kernels": False}
    with undisturbed(trained, device), torch.no_grad(), internals.zero_init_off():
        try:
            wanted = _logits(trained, ids, device)
        except Exception as error:  # a model may refuse so short a row, and that is no fault of its export
            console.warn(f"could not compare the export's logits with the model's: {first_line(error)}.")
            return None
        trained.to("meta")  # which frees the device of weights that were gathered on the host
        try:
            found = _logits(type(base).from_pretrained(folder, **loading), ids, device)
        except Exception as error:  # transformers and safetensors have many kinds
            if is_out_of_memory(error):
                return None
            return f"it does not load and run ({first_line(error)})"
    return _difference(wanted, found, _tolerance(model))


def difference_without_hooks(model: nn.Module) -> str | None:
    """How the live model differs from its layers and weights alone. It must be whole, and on one device."""
    places = {parameter.device for parameter in model.parameters()}
    device, ids = device_at(next(iter(places))), _some_ids(anatomy.language_model(model))
    if len(places) > 1:
        return None
    with undisturbed(model, device), torch.no_grad():
        try:
            live, bare = (_logits(version, ids, device) for version in (model, twin_of(model, {})))
        except Exception:  # a model may refuse so short a row, which the export's own check reports
            return None
    return _difference(live, bare, _tolerance(model))


def _some_ids(model: PreTrainedModel) -> Tensor:
    length = min(_LENGTH, anatomy.context_length(model.config) or _LENGTH)
    return torch.randint(anatomy.vocabulary_size(model), (1, length), generator=torch.Generator().manual_seed(0))


def _difference(wanted: Tensor, found: Tensor, tolerance: float) -> str | None:
    if not wanted.isfinite().all():  # as in float16, where a model may overflow on random tokens
        return None
    if found.shape != wanted.shape:
        return "the logits differ in shape"
    # The median, since rounding can send a token to another expert.
    error_size = float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-30)).median())
    return None if error_size <= tolerance else f"the logits differ by {error_size:.1%}"


def _compare_tensors(folder: Path, model: PreTrainedModel) -> None:
    """One at a time, so at any size."""
    state = model.state_dict()
    require_finite(state, model)  # a merge can overflow
    if internals.saves_its_own_adapter(model):
        wanted = {f"base_model.model.{name}": value for name, value in model.get_adapter_state_dict().items()}
    elif anatomy.is_quantized(model):  # whose quantizer has its own layout for the files
        return
    else:
        wanted = internals.as_in_the_files(model, state)
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is no mapping)
                if name not in wanted or not torch.equal(file.get_tensor(name), wanted.pop(name).cpu()):
                    raise RunError(f"the export is not the trained model: {name} differs in {path.name}.")
    if wanted:
        raise RunError(f"the export is not the trained model: it lacks {next(iter(wanted))}.")


def _can_load_again(model: nn.Module, device: Device) -> bool:
    base = anatomy.language_model(model)
    if internals.saves_its_own_adapter(base) or not is_built_from_its_config(base):
        return False
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return False
    size = sum(parameter.nbytes for parameter in model.parameters())
    return _ROOM * size < (device.capacity() or 0) - device.memory_in_use()


def _logits(model: nn.Module, ids: Tensor, device: Device) -> Tensor:
    with plain_attention(model), device.without_tf32():
        logits = model.to(device.place)(input_ids=device.send(ids), use_cache=False)["logits"][0].float().cpu()
    return comparable(logits)


def _tolerance(model: nn.Module) -> float:
    """By the live model, since a backend that casts it also rounds buffers that a loader computes afresh."""
    tensors = (*model.parameters(), *model.buffers())
    half = any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in tensors)
    coarse = half or anatomy.is_quantized(model) or anatomy.float8_layers(model)
    return _HALF_TOLERANCE if coarse else _FLOAT32_TOLERANCE
