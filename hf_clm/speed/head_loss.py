"""The language-model head and its cross-entropy, a chunk of tokens at a time, so that all the logits never exist.

The gradients are computed in the forward pass, while a chunk's logits are at hand. Backward only scales them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_clm.system.device import Device


class Gradients(NamedTuple):
    """Sums to add to, but for the factor `Head.scale`. None where one is not needed, as for a frozen head's weight."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


@dataclass(frozen=True)
class Head:
    """logits = cap · tanh(scale · (hidden @ weightᵀ + bias) / cap). Subclasses do some of the steps faster."""

    device: Device
    scale: float = 1.0
    cap: float | None = None
    dtype: torch.dtype | None = None  # of the matmuls; None is the weight's
    chunk: int | None = None  # tokens; None is the default

    def rows(self, vocabulary: int) -> int:
        return self.chunk or max(256, min(1024, 2**26 // vocabulary // 64 * 64))

    def width(self, vocabulary: int) -> int:
        """The vocabulary's size as the matmuls see it."""
        return vocabulary

    def loss_and_gradients(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, sums: Gradients
    ) -> Tensor:
        vocabulary, losses = len(weight), []
        weight, bias = self.cast(weight, bias)
        for rows, states, logits in self.chunks(hidden, weight, bias):
            losses.append(self.cross_entropy(logits, targets[rows], vocabulary, gradient=True).sum())
            # The logits are now their own gradient. Rows without a target are dropped on the narrow side.
            gradient = logits[:, : len(weight)]
            counted = (targets[rows] >= 0).to(gradient.dtype)[:, None]
            if sums.hidden is not None:
                sums.hidden[rows] = (gradient @ weight) * counted
            if sums.weight is not None:
                self.add_weight_gradient(sums.weight, states * counted, gradient)
            if sums.bias is not None:
                sums.bias.add_((counted.t() @ gradient)[0])
        return torch.stack(losses).sum()

    def cast(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        dtype, padding = self.dtype or weight.dtype, self.width(len(weight)) - len(weight)
        bias = None if bias is None else F.pad(bias.to(dtype), (0, padding))
        if not padding:
            return weight.to(dtype), bias
        padded = weight.new_empty(len(weight) + padding, weight.shape[1], dtype=dtype)
        padded[: len(weight)], padded[len(weight) :] = weight, 0  # cast and pad in one reading of the weight
        return padded, bias

    def chunks(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """(rows, their hidden states, their raw logits). The logits reuse one buffer, which may have spare columns."""
        size, width = self.rows(len(weight)), len(weight)
        # In a CPU's cache, rows that lie a multiple of a large power of two apart compete for the same lines.
        spare = (16 - width) % 32 if self.device.is_cpu else 0
        buffer = weight.new_empty(min(size, len(hidden)), width + spare)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            states = hidden[rows].to(weight.dtype)
            yield rows, states, self.logits(states, weight, bias, buffer[: len(states)])

    def logits(self, states: Tensor, weight: Tensor, bias: Tensor | None, buffer: Tensor) -> Tensor:
        if bias is None:
            torch.mm(states, weight.t(), out=buffer[:, : len(weight)])
        else:
            torch.addmm(bias, states, weight.t(), out=buffer[:, : len(weight)])
        return buffer

    def add_weight_gradient(self, total: Tensor, states: Tensor, gradient: Tensor) -> None:
        if gradient.dtype == total.dtype:
            total.addmm_(gradient.t(), states)
        else:
            total += self.device.float32_product(gradient.t(), states)

    def cross_entropy(self, logits: Tensor, targets: Tensor, vocabulary: int, gradient: bool) -> Tensor:
        """Each row's loss. With `gradient`, `logits` becomes the loss's gradient, but for the factor `scale`."""
        values = logits.to(torch.promote_types(logits.dtype, torch.float32))
        slope = None
        if self.cap is not None:
            values.mul_(self.scale / self.cap).tanh_()
            slope = values.square().neg_().add_(1) if gradient else None
            values.mul_(self.cap)
        elif self.scale != 1:
            values.mul_(self.scale)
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


def head_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head) -> Tensor:
    """The summed negative log-likelihood. `hidden` is (tokens, width), and a negative target is left out."""
    return _HeadLoss.apply(hidden, weight, bias, targets, head)


@torch.no_grad()
def head_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head
) -> tuple[Tensor, Tensor]:
    """Each token's negative log-likelihood, and the likeliest id."""
    losses, best = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(targets)
    with head.device.autocast(None):
        for rows, _, logits in head.chunks(hidden.contiguous(), *head.cast(weight, bias)):
            best[rows] = logits[:, : len(weight)].argmax(1)
            losses[rows] = head.cross_entropy(logits, targets[rows], len(weight), gradient=False)
    return losses, best


class _Context(torch.autograd.function.FunctionCtx):
    """What _HeadLoss keeps for backward."""

    needs_input_grad: tuple[bool, ...]
    gradients: list[Tensor | None]
    types: tuple[torch.dtype, ...]
    scale: float


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head
    ) -> Tensor:
        wide, width = torch.promote_types(weight.dtype, torch.float32), head.width(len(weight))

        def zeros(argument: int, *shape: int) -> Tensor | None:
            return hidden.new_zeros(shape, dtype=wide) if ctx.needs_input_grad[argument] else None

        sums = Gradients(zeros(0, *hidden.shape), zeros(1, width, weight.shape[1]), zeros(2, width))
        with head.device.autocast(None):
            loss = head.loss_and_gradients(hidden.contiguous(), weight, bias, targets, sums)
        ctx.gradients = [sums.hidden, *(None if g is None else g[: len(weight)] for g in (sums.weight, sums.bias))]
        ctx.types, ctx.scale = (hidden.dtype, weight.dtype, weight.dtype), head.scale
        return loss

    @staticmethod
    def backward(ctx: _Context, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients, ctx.gradients = ctx.gradients, []  # scaled in place, so backward runs once
        factor = upstream * ctx.scale
        scaled = [None if g is None else g.mul_(factor).to(t) for g, t in zip(gradients, ctx.types, strict=True)]
        return *scaled, None, None
