"""Causal attention with no mask from transformers: over whole rows, or within each document of a batch."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_clm.speed import usage

# transformers builds no mask for an implementation that has none registered.
NAME = "hf_clm_causal"
NO_MASK = "attention without a mask"
# Whatever else a model hands to its attention function, such as `scaling` and `dropout`.
Options = dict[str, Any]


class Segments(ABC):
    """Where the documents of one batch lie, in the form that one way of attending needs."""

    @abstractmethod
    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """Each input has the shape (rows, heads, length, width), and the result (rows, length, heads, width)."""


def causal_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    segments: Segments | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is None:
        usage.mark(NO_MASK)
    if segments is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return segments.attend(module, query, key, value, options), None


AttentionInterface.register(NAME, causal_attention)
