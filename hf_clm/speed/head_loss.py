"""The language-model head and its cross-entropy, a chunk of tokens at a time, so that all the logits never exist.

The gradients are computed in the forward pass, while a chunk's logits are at hand. Backward only scales them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import cpu

_VOCABULARY_MULTIPLE = 128  # tensor cores want aligned shapes


@dataclass(frozen=True)
class Head:
    """How to compute: logits = cap · tanh(scale · (hidden @ weightᵀ + bias) / cap)."""

    scale: float = 1.0
    cap: float | None = None
    dtype: torch.dtype | None = None  # of the matmuls; None is the weight's
    kernel: bool = False  # use Triton
    onednn: bool = False
    chunk: int | None = None
    # On a CPU the logits' buffer is kept, since the system would have to map and clear it again for every pass.
    kept: dict[torch.dtype, Tensor] = field(default_factory=dict, init=False, compare=False, repr=False)

    def buffer(self, like: Tensor, rows: int, width: int) -> Tensor:
        if like.device.type != "cpu":
            return like.new_empty(rows, width)
        if like.dtype not in self.kept or len(self.kept[like.dtype]) < rows * width:
            self.kept.clear()
            self.kept[like.dtype] = like.new_empty(rows * width)
        return self.kept[like.dtype][: rows * width].view(rows, width)

    def rows(self, vocabulary: int) -> int:
        return self.chunk or (8192 if self.kernel else max(256, min(1024, 2**26 // vocabulary // 64 * 64)))


def head_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head) -> Tensor:
    """The summed negative log-likelihood. `hidden` is (tokens, width), and a negative target is left out."""
    return _HeadLoss.apply(hidden, weight, bias, targets, head)


@torch.no_grad()
def head_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head
) -> tuple[Tensor, Tensor]:
    """Each token's negative log-likelihood, and the likeliest id."""
    losses, best = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(targets)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows, _, logits in _Chunks(hidden, weight, bias, head):
            best[rows] = logits[:, : len(weight)].argmax(1)
            losses[rows] = cross_entropy(logits, targets[rows], len(weight), head, gradient=False)
    return losses, best


class _Chunks:
    """Yields (rows, their hidden states, their raw logits). The logits reuse a buffer with spare columns."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head) -> None:
        dtype = head.dtype or weight.dtype
        self.hidden, self.size = hidden.contiguous(), head.rows(len(weight))
        self.head, self.onednn = head, head.onednn and dtype == torch.float32
        padding = -len(weight) % _VOCABULARY_MULTIPLE if head.kernel else 0
        self.weight = (
            weight.to(dtype) if not padding else weight.new_empty(len(weight) + padding, weight.shape[1], dtype=dtype)
        )
        if padding:  # cast and pad in one pass over the weight
            self.weight[: len(weight)], self.weight[len(weight) :] = weight, 0
        self.bias = None if bias is None else F.pad(bias.to(dtype), (0, padding))

    def __iter__(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        width = len(self.weight)
        # Rows that lie a multiple of a large power of two apart compete for the same cache lines.
        spare = (16 - width) % 32 if self.hidden.device.type == "cpu" and not self.head.kernel else 0
        buffer = self.head.buffer(self.weight, 0 if self.onednn else min(self.size, len(self.hidden)), width + spare)
        for start in range(0, len(self.hidden), self.size):
            rows = slice(start, start + self.size)
            hidden = self.hidden[rows].to(self.weight.dtype)
            logits = buffer[: len(hidden)]
            if self.onednn:
                logits = cpu.onednn_linear(hidden, self.weight, self.bias)
            elif self.bias is None:
                torch.mm(hidden, self.weight.t(), out=logits[:, :width])
            else:
                torch.addmm(self.bias, hidden, self.weight.t(), out=logits[:, :width])
            yield rows, hidden, logits

    def input_gradient(self, hidden: Tensor, gradient: Tensor) -> Tensor:
        return cpu.onednn_input_gradient(hidden, self.weight, gradient) if self.onednn else gradient @ self.weight

    def add_weight_gradient(self, total: Tensor, hidden: Tensor, gradient: Tensor) -> None:
        if self.onednn:
            total += cpu.onednn_weight_gradient(hidden, self.weight, gradient)
        elif gradient.dtype == total.dtype:
            total.addmm_(gradient.t(), hidden)
        elif total.is_cuda:
            total += torch.mm(gradient.t(), hidden, out_dtype=total.dtype)
        else:
            total += gradient.t() @ hidden


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head) -> Tensor:
        wide = torch.promote_types(weight.dtype, torch.float32)
        with torch.autocast(hidden.device.type, enabled=False):
            chunks = _Chunks(hidden, weight, bias, head)
            loss = hidden.new_zeros((), dtype=wide)
            for_hidden, for_weight, for_bias = (
                hidden.new_zeros(shape, dtype=wide) if needed else None
                for shape, needed in zip(
                    (hidden.shape, chunks.weight.shape, chunks.weight.shape[:1]), ctx.needs_input_grad, strict=False
                )
            )
            for rows, states, logits in chunks:
                loss += cross_entropy(logits, targets[rows], len(weight), head, gradient=True).sum()
                # The logits are now their own gradient. Rows without a target are dropped on the narrow side.
                logits = logits[:, : len(chunks.weight)]
                counted = (targets[rows] >= 0).to(logits.dtype)[:, None]
                if for_hidden is not None:
                    for_hidden[rows] = chunks.input_gradient(states, logits) * counted
                if for_weight is not None:
                    chunks.add_weight_gradient(for_weight, states * counted, logits)
                if for_bias is not None:
                    for_bias += (counted.t() @ logits)[0]
        vocabulary = slice(len(weight))
        ctx.gradients = for_hidden, *(None if g is None else g[vocabulary] for g in (for_weight, for_bias))
        ctx.types, ctx.scale = (hidden.dtype, weight.dtype, weight.dtype), head.scale
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # scaled in place, so backward runs once
        factor = upstream * ctx.scale
        return (
            *(None if g is None else g.mul_(factor).to(t) for g, t in zip(gradients, ctx.types, strict=True)),
            None,
            None,
        )


def cross_entropy(logits: Tensor, targets: Tensor, vocabulary: int, head: Head, gradient: bool) -> Tensor:
    """Each row's loss. With `gradient`, `logits` becomes the loss's gradient, but for the factor `head.scale`."""
    if head.kernel:
        from . import head_kernel

        return head_kernel.cross_entropy(logits, targets, vocabulary, head.scale, head.cap, gradient)
    values = logits.to(torch.promote_types(logits.dtype, torch.float32))
    slope = None
    if head.cap is not None:
        values.mul_(head.scale / head.cap).tanh_()
        slope = values.square().neg_().add_(1) if gradient else None
        values.mul_(head.cap)
    elif head.scale != 1:
        values.mul_(head.scale)
    values[:, vocabulary:] = -torch.inf
    # Softmax in place forgets the logits. The loss is recovered from one whose probability cannot underflow.
    index = targets.clamp(min=0)[:, None]
    target, largest = values.gather(1, index)[:, 0], values.amax(1)
    torch.softmax(values, 1, out=values)
    losses = (largest - target - values.amax(1).log()) * (targets >= 0)
    if gradient:
        values.scatter_add_(1, index, values.new_full((len(values), 1), -1))
        if slope is not None:
            values.mul_(slope)
        if values is not logits:
            logits.copy_(values)
    return losses
