"""Reading the final export back before it is published: it must be the model that was trained."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import internals
from ..device import Device, device_at
from ..errors import RunError, first_line
from . import anatomy
from .causality import plain_attention
from .export import has_adapters
from .merging import merged_copy
from .skeleton import is_built_from_its_config
from .twin import twin_of
from .undisturbed import undisturbed

_LENGTH = 8  # tokens
# The error of a position's logits, relative to their size.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.2
_ROOM = 1.5  # times the weights' size must be free, to load them again
_KEPT = "It was not published, and the checkpoints are as they were."


def require_finite(weights: Mapping[str, Tensor], model: nn.Module) -> None:
    """Buffers do not count, since a mask may hold infinities."""
    buffers = {internals.stored_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    for name, value in weights.items():
        if name in buffers or not value.is_floating_point() or value.element_size() < 2 or not value.numel():
            continue
        if not torch.stack(value.aminmax()).isfinite().all():  # which needs no memory of the weight's size
            raise RunError(
                f"{name} holds values that are not finite, so the model was not exported. Training has diverged: "
                "lower learning_rate, check the optimizer's settings, such as adam_epsilon, and start over."
            )


def verify_export(folder: Path, model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Raises RunError unless `folder` holds `model`, whose gathered `weights` these are. No other rank takes part."""
    trained, device = twin_of(model, weights), device_at(next(model.parameters()).device)
    with undisturbed(trained, device), torch.no_grad(), internals.zero_init_off():
        _compare_tensors(folder, merged_copy(model, weights) if has_adapters(model) else trained)
        if _can_load_again(trained, device):
            _compare_logits(folder, trained, device, _tolerance(model))


def _compare_tensors(folder: Path, model: PreTrainedModel) -> None:
    """One at a time, so at any size."""
    state = model.state_dict()
    require_finite(state, model)  # a merge can overflow
    if anatomy.is_quantized(model):  # whose quantizer has its own layout for the files
        return
    if internals.saves_its_own_adapter(model):
        wanted = {f"base_model.model.{name}": value for name, value in model.get_adapter_state_dict().items()}
    else:
        wanted = internals.as_in_the_files(model, state)
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is no mapping)
                if name not in wanted or not torch.equal(file.get_tensor(name), wanted.pop(name).cpu()):
                    raise RunError(f"the export is not the trained model: {name} differs in {path.name}. {_KEPT}")
    if wanted:
        raise RunError(f"the export is not the trained model: it lacks {next(iter(wanted))}. {_KEPT}")


def _can_load_again(model: nn.Module, device: Device) -> bool:
    base = anatomy.language_model(model)
    if internals.saves_its_own_adapter(base) or not is_built_from_its_config(base):
        return False
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return False
    size = sum(parameter.nbytes for parameter in model.parameters())
    return _ROOM * size < (device.capacity() or 0) - device.memory_in_use()


def _compare_logits(folder: Path, trained: nn.Module, device: Device, tolerance: float) -> None:
    base = anatomy.language_model(trained)
    length = min(_LENGTH, anatomy.context_length(base.config) or _LENGTH)
    ids = torch.randint(anatomy.vocabulary_size(base), (1, length), generator=torch.Generator().manual_seed(0))
    kind, attention = type(base), internals.attention_of(base.config)
    wanted = _logits(trained, ids, device)
    trained.to("meta")  # which frees the device of weights that were gathered on the host
    try:
        found = _logits(kind.from_pretrained(folder, attn_implementation=attention, use_kernels=False), ids, device)
    except Exception as error:  # transformers and safetensors have many kinds
        raise RunError(f"the export does not load and run: {first_line(error)}. {_KEPT}") from error
    if found.shape != wanted.shape:
        raise RunError(f"the export is not the trained model: its logits have another shape. {_KEPT}")
    # The median, since rounding can send a token to another expert.
    difference = float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-30)).median())
    if not difference <= tolerance:
        raise RunError(
            f"the export is not the trained model: their logits differ by {difference:.1%}. {_KEPT} "
            "Was the model changed in a way that its config does not state?"
        )


def _logits(model: nn.Module, ids: Tensor, device: Device) -> Tensor:
    with plain_attention(model), device.without_tf32():
        logits = model.to(device.place)(input_ids=device.send(ids), use_cache=False)["logits"][0].float().cpu()
    # Some models forbid tokens by the lowest number that there is.
    return logits.masked_fill(logits < -1e4, 0)


def _tolerance(model: nn.Module) -> float:
    """By the live model, since a backend that casts it also rounds buffers that a loader computes afresh."""
    tensors = (*model.parameters(), *model.buffers())
    half = any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in tensors)
    coarse = half or anatomy.is_quantized(model) or anatomy.float8_layers(model)
    return _HALF_TOLERANCE if coarse else _FLOAT32_TOLERANCE
