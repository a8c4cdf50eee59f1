"""What the checks share that run a model on a few random tokens and compare its logits."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from hf_clm.model import anatomy
from hf_clm.system import internals

_LENGTH = 8  # tokens
_FORBIDDEN_BELOW = -1e4  # a logit


def random_ids(model: nn.Module, rows: int) -> Tensor:
    """The same short rows each time. The global random state stays as it is."""
    context_length = anatomy.context_length(anatomy.language_model(model).config)
    length = min(_LENGTH, context_length or _LENGTH)
    return torch.randint(anatomy.vocabulary_size(model), (rows, length), generator=torch.Generator().manual_seed(0))


def plain_attention(model: nn.Module) -> AbstractContextManager[None]:
    """Use eager attention in place of flex attention, which would compile, and flash attention, which needs 16 bits."""
    config = anatomy.language_model(model).config
    attention = internals.attention_of(config) or ""
    if "flex" in attention or "flash" in attention:
        return internals.attention_set_to(config, "eager")
    return nullcontext()


def comparable(logits: Tensor) -> Tensor:
    """Some models forbid tokens by the lowest number that there is, which would drown every difference."""
    return logits.masked_fill(logits < _FORBIDDEN_BELOW, 0)
