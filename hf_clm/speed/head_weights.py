"""A model's head as the head loss needs it, from under the wrappers that peft puts around it."""

from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor, nn

from hf_clm.model.anatomy import has_adapters, language_model
from hf_clm.speed.head_loss import TrainedRows
from hf_clm.system.device import Device

if TYPE_CHECKING:
    from peft.tuners.trainable_tokens import TrainableTokensLayer


class HeadWeights(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    trained_rows: TrainedRows | None = None


def head_module(model: nn.Module) -> nn.Module:
    """The module whose call computes the logits. A sharding backend gathers its weights for that call."""
    head = language_model(model).get_output_embeddings()
    if not has_adapters(model):
        return head
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    if isinstance(head, TrainableTokensWrapper):
        return head.token_adapter
    if isinstance(head, ModulesToSaveWrapper):
        trained = [head.modules_to_save[name] for name in head.active_adapters if name in head.modules_to_save]
        return trained[0] if trained and not head.disable_adapters else head.original_module
    return head


def is_linear(head: nn.Module) -> bool:
    """Whether `weights_of` can describe this module."""
    if not _has_trainable_tokens(head):
        return type(head) is nn.Linear
    base = head.get_submodule("base_layer")
    return type(base) is nn.Linear and not base.weight.requires_grad


def weights_of(head: nn.Module, device: Device) -> HeadWeights:
    if _has_trainable_tokens(head):
        return _with_trainable_tokens(head, device)  # type: ignore[arg-type]
    return HeadWeights(head.weight, head.bias)  # type: ignore[arg-type]


def _has_trainable_tokens(head: nn.Module) -> bool:
    return hasattr(head, "trainable_tokens_delta")


def _with_trainable_tokens(head: "TrainableTokensLayer", device: Device) -> HeadWeights:
    base = cast(nn.Linear, head.base_layer)
    adapters = [name for name in head.active_adapters if name in head.trainable_tokens_delta]
    if not adapters or head.disable_adapters or head.merged:
        return HeadWeights(base.weight, base.bias)
    ids = device.send(torch.tensor([token for name in adapters for token in head.token_indices[name]]))
    values = torch.cat([head.trainable_tokens_delta[name] for name in adapters])  # They replace the rows.
    return HeadWeights(base.weight, base.bias, TrainedRows(ids, values))
