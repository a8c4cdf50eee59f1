"""An experiment that shows whether a position sees later ones. A model that does learns to copy its targets.

Later tokens are changed, and most causal models give the same early logits to the last bit. Where they differ, it may
be rounding, as when an expert gets other tokens. The gradient by the later embeddings then decides: it is zero in a
causal model, at any precision.
"""

import json
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_clm.errors import UserError, first_line
from hf_clm.model import anatomy
from hf_clm.model.short_forward import comparable, plain_attention, random_ids
from hf_clm.model.undisturbed import undisturbed
from hf_clm.system import console
from hf_clm.system.device import Device

_ODD_SPLIT = 3  # the first changed position; an even one could miss a leak within pairs of positions
_SMALLEST_GRADIENT = 1e-6  # relative to that by the earlier embeddings; a convolution by FFT leaves less
_SMALLEST_CHANGE = 1e-3  # of float32 logits, that is a leak even if it has no gradient
# Settings, each with the value that makes a model causal. They serve only to name the fix in the error.
_CAUSAL_SETTINGS = {
    "use_bidirectional_attention": False,
    "is_causal": True,
    "causal": True,
    "attn_type": "uni",
    "is_decoder": True,
}


def require_causal(model: nn.Module, device: Device) -> None:
    """The model must be whole and on the device. It stays as it is, and so does the random state."""
    config = anatomy.language_model(model).config
    ids = random_ids(model, rows=2)
    try:
        with plain_attention(model), device.without_tf32():
            ids = device.send(ids)
            leaks = _leaks_in_evaluation(model, ids, device) or _leaks_in_training(model, ids, device)
    except Exception as error:  # a model may refuse such short rows, or lack a backward pass
        console.warn(f"could not check that the model is causal: {first_line(error)}.")
        return
    if leaks:
        raise UserError(
            f"this {config.model_type} model is not causal: a position sees later tokens, so its loss would mean "
            f"nothing. {_how_to_make_causal(config)}"
        )


@dataclass(frozen=True)
class _Experiment:
    """Rows of tokens, each split into early positions, which are watched, and later ones, which are changed."""

    ids: Tensor
    first_later_positions: list[int]  # one for each row
    attention_mask: Tensor | None = None

    def early(self) -> Tensor:
        """True at the early positions."""
        positions = torch.arange(self.ids.shape[1], device=self.ids.device)
        return positions < torch.tensor(self.first_later_positions, device=self.ids.device)[:, None]

    def with_other_later_tokens(self, model: nn.Module) -> Tensor:
        other_ids = (self.ids + 1) % anatomy.vocabulary_size(model)
        return torch.where(self.early(), self.ids, other_ids)


def _leaks_in_evaluation(model: nn.Module, ids: Tensor, device: Device) -> bool:
    """This uses a row without padding, for which a model may build no mask at all."""
    experiment = _Experiment(ids[:1], first_later_positions=[_ODD_SPLIT])
    with undisturbed(model, device):
        # For most models, one forward over both versions of the row settles it.
        both_versions = torch.cat([experiment.ids, experiment.with_other_later_tokens(model)])
        with torch.no_grad():
            early_logits = _logits(model, both_versions)[:, :_ODD_SPLIT]
        if torch.equal(early_logits[0], early_logits[1]):
            return False
        if _rounds_finely(model) and _change_of_early_logits(model, experiment, device) > _SMALLEST_CHANGE:
            return True
        return _gradient_leaks(model, experiment)


def _leaks_in_training(model: nn.Module, ids: Tensor, device: Device) -> bool:
    """This uses a padded row, and so the model's own mask. A change proves nothing here: experts may draw dropout."""
    length = ids.shape[1]
    attention_mask = torch.ones_like(ids)
    attention_mask[0, -1] = 0
    experiment = _Experiment(ids, first_later_positions=[length // 2, length - 1], attention_mask=attention_mask)
    with undisturbed(model, device, training=True):
        return _change_of_early_logits(model, experiment, device) > 0 and _gradient_leaks(model, experiment)


@torch.no_grad()
def _change_of_early_logits(model: nn.Module, experiment: _Experiment, device: Device) -> float:
    """How far the early logits move when the later tokens change, relative to their size."""

    def early_logits(ids: Tensor) -> Tensor:
        device.seed(0)  # so that both versions draw the same dropout
        return _logits(model, ids, experiment.attention_mask)[experiment.early()]

    before = early_logits(experiment.ids)
    after = early_logits(experiment.with_other_later_tokens(model))
    return float((before - after).norm() / before.norm())


def _gradient_leaks(model: nn.Module, experiment: _Experiment) -> bool:
    """Whether the early logits depend on the embedding of a later position."""
    early = experiment.early()
    zeros_added = []  # the gradient by these is that by the embeddings, also where those are frozen

    def add_zeros(module: nn.Module, inputs: object, embedded: Tensor) -> Tensor:
        if embedded.shape[:2] != experiment.ids.shape:
            return embedded
        zeros = torch.zeros_like(embedded, requires_grad=True)
        zeros_added.append(zeros)
        return embedded + zeros

    embeddings = anatomy.language_model(model).get_input_embeddings()
    with torch.enable_grad(), embeddings.register_forward_hook(add_zeros):
        logits = _logits(model, experiment.ids, experiment.attention_mask)[early]
        if not zeros_added:
            raise NotImplementedError("its embeddings do not come a row at a time")
        direction = torch.randn_like(logits) / logits.shape[-1] ** 0.5  # small enough for float16
        gradients = torch.autograd.grad(logits, zeros_added, grad_outputs=direction, materialize_grads=True)
    norm_by_position = torch.stack([gradient.float().flatten(2).norm(dim=2) for gradient in gradients]).sum(dim=0)
    return bool(norm_by_position[~early].max() > _SMALLEST_GRADIENT * norm_by_position[early].max())


def _logits(model: nn.Module, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    inputs = {"input_ids": ids}
    if attention_mask is not None:
        inputs["attention_mask"] = attention_mask
    logits = model(**inputs, use_cache=False)["logits"]
    without_learned_prompt = logits[:, -ids.shape[1] :]
    return comparable(without_learned_prompt.float())


def _rounds_finely(model: nn.Module) -> bool:
    in_full_precision = all(parameter.element_size() >= 4 for parameter in model.parameters())
    return in_full_precision and not anatomy.is_quantized(model) and not anatomy.float8_layers(model)


def _how_to_make_causal(config: PreTrainedConfig) -> str:
    for key, causal_value in _CAUSAL_SETTINGS.items():
        if getattr(config.get_text_config(), key, None) not in (None, causal_value):
            return f"Set config_overrides: {{{key}: {json.dumps(causal_value)}}}, or {key}={causal_value!r} in Python."
    return "Choose a decoder-only model, or give this one's attention a causal mask."
