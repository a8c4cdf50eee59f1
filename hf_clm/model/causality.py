"""An experiment that shows whether a position sees later ones. A model that does learns to copy its targets.

Later tokens are changed, and most causal models give the same early logits to the last bit. Where they differ, it may
be rounding, as when an expert gets other tokens. The gradient by the later embeddings then decides: it is zero in a
causal model, at any precision.
"""

import json
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_clm.errors import UserError, first_line
from hf_clm.model import anatomy
from hf_clm.model.undisturbed import undisturbed
from hf_clm.system import console, internals
from hf_clm.system.device import Device

_LENGTH = 8  # tokens
_ODD_CUT = 3  # the first changed position; an even one could miss a leak within blocks of positions
_SMALLEST_GRADIENT = 1e-6  # relative to that by the earlier embeddings; a convolution by FFT leaves less
_SMALLEST_CHANGE = 1e-3  # of float32 logits, that is a leak even if it has no gradient
# Only to name the fix: settings, and the value that makes a model causal.
_SWITCHES = {
    "use_bidirectional_attention": False,
    "is_causal": True,
    "causal": True,
    "attn_type": "uni",
    "is_decoder": True,
}


def require_causal(model: nn.Module, device: Device) -> None:
    """The model must be whole and on the device. It stays as it is, and so does the random state."""
    config = anatomy.language_model(model).config
    length = min(_LENGTH, anatomy.context_length(config) or _LENGTH)
    ids = torch.randint(anatomy.vocabulary_size(model), (2, length), generator=torch.Generator().manual_seed(0))
    try:
        with plain_attention(model), device.without_tf32():
            leaks = _leaks_in_evaluation(model, device.send(ids), device)
            leaks = leaks or _leaks_in_training(model, device.send(ids), device)
    except Exception as error:  # a model may refuse such short rows, or lack a backward pass
        console.warn(f"could not check that the model is causal: {first_line(error)}.")
        return
    if leaks:
        raise UserError(
            f"this {config.model_type} model is not causal: a position sees later tokens, so its loss would mean "
            f"nothing. {_fix(config)}"
        )


def plain_attention(model: nn.Module) -> AbstractContextManager[None]:
    """For a short pass on the side: flex attention would compile, and flash attention refuses float32."""
    config = anatomy.language_model(model).config
    name = internals.attention_of(config) or ""
    return internals.attention_set_to(config, "eager") if "flex" in name or "flash" in name else nullcontext()


def _leaks_in_evaluation(model: nn.Module, ids: Tensor, device: Device) -> bool:
    """Without padding, for which a model may build no mask at all."""
    row, cuts = ids[:1], [_ODD_CUT]
    with undisturbed(model, device):
        # For most models, one pass over both versions of the row settles it.
        with torch.no_grad():
            both = _logits(model, torch.cat([row, _changed(model, row, cuts)]))[:, :_ODD_CUT]
        if torch.equal(both[0], both[1]):
            return False
        if _rounds_finely(model) and _change(model, device, row, cuts) > _SMALLEST_CHANGE:
            return True
        return _gradient_leaks(model, row, cuts)


def _leaks_in_training(model: nn.Module, ids: Tensor, device: Device) -> bool:
    """With a padded row, and so with the model's own mask. Here a change proves nothing: experts may draw dropout."""
    cuts = [ids.shape[1] // 2, ids.shape[1] - 1]
    mask = torch.ones_like(ids)
    mask[0, -1] = 0
    with undisturbed(model, device, training=True):
        return _change(model, device, ids, cuts, mask) > 0 and _gradient_leaks(model, ids, cuts, mask)


def _early(ids: Tensor, cuts: list[int]) -> Tensor:
    """True at the positions before each row's cut."""
    return torch.arange(ids.shape[1], device=ids.device) < torch.tensor(cuts, device=ids.device)[:, None]


def _changed(model: nn.Module, ids: Tensor, cuts: list[int]) -> Tensor:
    return torch.where(_early(ids, cuts), ids, (ids + 1) % anatomy.vocabulary_size(model))


@torch.no_grad()
def _change(model: nn.Module, device: Device, ids: Tensor, cuts: list[int], mask: Tensor | None = None) -> float:
    """How far the early logits move when the later tokens change, relative to their size."""
    results = []
    for version in (ids, _changed(model, ids, cuts)):
        device.seed(0)
        results.append(_logits(model, version, mask)[_early(ids, cuts)])
    first, second = results
    return float((first - second).norm() / first.norm())


def _gradient_leaks(model: nn.Module, ids: Tensor, cuts: list[int], mask: Tensor | None = None) -> bool:
    """Whether the logits before each row's cut depend on an embedding from the cut on."""
    early = _early(ids, cuts)
    nudges = []

    def nudge(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
        if embedded.shape[:2] != ids.shape:
            return embedded
        nudges.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + nudges[-1]

    with torch.enable_grad(), anatomy.language_model(model).get_input_embeddings().register_forward_hook(nudge):
        logits = _logits(model, ids, mask)[early]
        if not nudges:
            raise NotImplementedError("its embeddings do not come a row at a time")
        direction = torch.randn_like(logits) / logits.shape[-1] ** 0.5  # small enough for float16
        gradients = torch.autograd.grad(logits, nudges, direction, materialize_grads=True)
    sizes = torch.stack([gradient.float().flatten(2).norm(dim=2) for gradient in gradients]).sum(0)
    return bool(sizes[~early].max() > _SMALLEST_GRADIENT * sizes[early].max())


def _logits(model: nn.Module, ids: Tensor, mask: Tensor | None = None) -> Tensor:
    inputs = {"input_ids": ids} if mask is None else {"input_ids": ids, "attention_mask": mask}
    logits = model(**inputs, use_cache=False)["logits"][:, -ids.shape[1] :].float()  # after any learned prompt
    return comparable(logits)


def comparable(logits: Tensor) -> Tensor:
    """Some models forbid tokens by the lowest number that there is, which would drown every difference."""
    return logits.masked_fill(logits < -1e4, 0)


def _rounds_finely(model: nn.Module) -> bool:
    wide = all(parameter.element_size() >= 4 for parameter in model.parameters())
    return wide and not anatomy.is_quantized(model) and not anatomy.float8_layers(model)


def _fix(config: PreTrainedConfig) -> str:
    for key, causal in _SWITCHES.items():
        if getattr(config.get_text_config(), key, None) not in (None, causal):
            return f"Set config_overrides: {{{key}: {json.dumps(causal)}}}, or {key}={causal!r} in Python."
    return "Choose a decoder-only model, or give this one's attention a causal mask."
