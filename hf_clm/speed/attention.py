"""Causal attention with no mask tensor: over whole rows, or over documents laid end to end in one row."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# transformers builds no mask for an implementation that has none registered.
NAME = "hf_clm_causal"
BLOCK = 128


class Segments:
    """The documents of a flattened pass."""

    def __init__(self, lengths: list[int], device: torch.device, flex: bool) -> None:
        self.lengths = lengths
        self.block_mask = block_mask(lengths, device) if flex else None


def causal_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    segments: Segments | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if segments is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if segments.block_mask is None:
        return _one_by_one(module, query, key, value, segments, options), None
    from torch.nn.attention.flex_attention import flex_attention

    attend = flex_attention if torch.compiler.is_compiling() else _compiled_flex()
    query, key = query.to(value.dtype), key.to(value.dtype)  # rotary embeddings leave them in float32
    grouped = query.shape[1] != key.shape[1]
    output = attend(query, key, value, block_mask=segments.block_mask, scale=options.get("scaling"), enable_gqa=grouped)
    return output.transpose(1, 2).contiguous(), None


def _one_by_one(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: dict
) -> Tensor:
    if torch.compiler.is_compiling():  # the lengths change with every pass
        return torch.compiler.disable(_one_by_one)(module, query, key, value, segments, options)
    pieces = zip(*(tensor.split(segments.lengths, 2) for tensor in (query, key, value)), strict=True)
    return torch.cat([sdpa_attention_forward(module, q, k, v, None, **options)[0] for q, k, v in pieces], 1)


@cache
def _compiled_flex() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention)


def block_mask(lengths: list[int], device: torch.device) -> Any:
    """Which blocks attend to which follows from the lengths, so no mask of tokens × tokens is ever formed."""
    from torch.nn.attention.flex_attention import BlockMask

    total = sum(lengths)
    starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
    starts = np.append(starts, np.arange(total, total + -total % BLOCK))
    blocks = np.arange(len(starts) // BLOCK)
    queries, keys = blocks[:, None], blocks[None, :]
    reached = (keys <= queries) & (keys >= starts[::BLOCK, None] // BLOCK)
    full = (keys < queries) & (keys * BLOCK >= starts[BLOCK - 1 :: BLOCK, None])

    def listed(chosen: np.ndarray) -> list[Tensor]:
        arrays = chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable")
        return [to_device(torch.from_numpy(array.astype(np.int32))[None, None], device) for array in arrays]

    first = to_device(torch.from_numpy(starts.astype(np.int32)), device)

    def allowed(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first[query])

    (counts, indices), (full_counts, full_indices) = listed(reached & ~full), listed(full)
    return BlockMask.from_kv_blocks(counts, indices, full_counts, full_indices, BLOCK, allowed, (total, total))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the GPU."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


AttentionInterface.register(NAME, causal_attention)
