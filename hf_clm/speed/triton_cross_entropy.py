"""One Triton kernel that turns a chunk's logits into its loss and, in place, their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_LARGEST_BLOCK = 8192  # columns


@triton.jit
def _scaled_and_capped(raw, scale, cap, CAPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    value = raw.to(tl.float32) * scale
    if CAPPED:
        value = cap * (2 * tl.sigmoid(2 * value / cap) - 1)
    return value


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
    logits, targets, losses, scale, cap,
    VOCABULARY: tl.constexpr, WIDTH: tl.constexpr, CAPPED: tl.constexpr, GRADIENT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # Each program takes one row. Its first sweep finds the softmax's normalizer, and its second writes the gradient.
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    target = tl.load(targets + row)
    target_logit = _scaled_and_capped(tl.load(logits + tl.maximum(target, 0)), scale, cap, CAPPED)
    largest = target_logit
    total = 0.0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        value = _scaled_and_capped(tl.load(logits + columns, mask=columns < WIDTH, other=0.0), scale, cap, CAPPED)
        value = tl.where(columns < VOCABULARY, value, float("-inf"))
        higher = tl.maximum(largest, tl.max(value, 0))
        total = total * tl.exp(largest - higher) + tl.sum(tl.exp(value - higher), 0)
        largest = higher
    normalizer = largest + tl.log(total)
    tl.store(losses + row, tl.where(target >= 0, normalizer - target_logit, 0.0))
    if GRADIENT:
        tl.debug_barrier()  # Every thread must read the target's logit before any overwrites it.
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            value = _scaled_and_capped(tl.load(logits + columns, mask=columns < WIDTH, other=0.0), scale, cap, CAPPED)
            gradient = tl.exp(value - normalizer) - tl.where(columns == target, 1.0, 0.0)
            if CAPPED:
                gradient *= 1 - (value / cap) * (value / cap)
            gradient = tl.where(columns < VOCABULARY, gradient, 0.0)
            tl.store(logits + columns, gradient.to(logits.dtype.element_ty), mask=columns < WIDTH)


def cross_entropy(
    logits: Tensor, targets: Tensor, *, vocabulary: int, scale: float, cap: float | None, gradient: bool
) -> Tensor:
    """`logits` is contiguous, and its columns past `vocabulary` are padding."""
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    width = logits.shape[1]
    block = min(_LARGEST_BLOCK, triton.next_power_of_2(width))
    _kernel[(len(logits),)](
        logits,
        targets.contiguous(),
        losses,
        float(scale),
        float(cap or 1),
        VOCABULARY=vocabulary,
        WIDTH=width,
        CAPPED=cap is not None,
        GRADIENT=gradient,
        BLOCK=block,
        num_warps=16 if block == _LARGEST_BLOCK else 4,
    )
    return losses
