"""On a CPU, a chunk's logits are cut into tiles of the vocabulary, each small enough for the cache."""

import math

import torch
from torch import Tensor

from hf_clm.speed import usage
from hf_clm.speed.head_loss import Gradients, Head
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning

_COLUMNS = 1008  # 4 MB a tile; rows a power of two apart would compete for the same cache lines
_LARGEST_ODDS = 1e25  # a loss of 57. Past it float32 may overflow, and the usual softmax takes over
_LOG2_E = math.log2(math.e)  # torch's exp2 takes half the time of its exp


class HeadInTiles(SpeedUp):
    name = "tiling the head"
    why_idle = "the head loss did not run"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        head = tuning.objective.head
        if head is None or type(head) is not Head or not setup.device.is_cpu or not setup.workload.steps:
            return False
        return head.cap is None and head.dtype is None and next(setup.model.parameters()).dtype == torch.float32

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_objective(head=TiledHead(**vars(tuning.objective.head)))

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "logits in cache-sized tiles"


class TiledHead(Head):
    """For float32, without a cap.

    A tile holds each id's odds against the row's target, exp(logit − the target's logit). Their sum over a row is
    1 / the target's probability. All that is left of the softmax is then done on the narrow side of the matmuls.
    """

    def loss_and_gradients(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, sums: Gradients
    ) -> Tensor:
        usage.mark(HeadInTiles.name)
        # Chunks of equal size, since a short last one would read the whole weight for little work.
        count = math.ceil(len(hidden) / self.rows(len(weight)))
        size = math.ceil(len(hidden) / count)
        tiles = [weight.new_empty(size, len(part)) for part in weight.split(_COLUMNS)]
        loss = weight.new_zeros(())
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            own = Gradients(None if sums.hidden is None else sums.hidden[rows], sums.weight, sums.bias)
            loss += self._chunk(hidden[rows], weight, bias, targets[rows], own, tiles)
        return loss

    def _chunk(
        self, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, sums: Gradients, tiles: list[Tensor]
    ) -> Tensor:
        counted, ids = (targets >= 0)[:, None], targets.clamp(min=0)
        to_log2 = self.scale * _LOG2_E
        scaled = states * to_log2
        target_logit = (scaled * weight[ids]).sum(1, keepdim=True)
        if bias is not None:
            target_logit += bias[ids, None] * to_log2
        parts = [slice(start, start + _COLUMNS) for start in range(0, len(weight), _COLUMNS)]
        tiles = [tile[: len(states)] for tile in tiles]

        total, mixed_weight = torch.zeros_like(target_logit), torch.zeros_like(states)
        for part, tile in zip(parts, tiles, strict=True):
            torch.mm(scaled, weight[part].t(), out=tile)
            if bias is not None:
                tile.add_(bias[part], alpha=to_log2)
            total += tile.sub_(target_logit).exp2_().sum(1, keepdim=True)
            mixed_weight.addmm_(tile, weight[part])
        if not total.max() < _LARGEST_ODDS:
            return super().loss_and_gradients(states, weight, bias, targets, sums)

        # The logits' gradient is odds / total, less 1 at the target.
        if sums.hidden is not None:
            sums.hidden.copy_((mixed_weight / total - weight[ids]) * counted)
        if sums.weight is not None:
            shared_out = states * counted / total
            for part, tile in zip(parts, tiles, strict=True):
                sums.weight[part].addmm_(tile.t(), shared_out)
            sums.weight.index_add_(0, ids, states * counted, alpha=-1)
        if sums.bias is not None:
            for part, tile in zip(parts, tiles, strict=True):
                sums.bias[part].addmv_(tile.t(), (counted / total)[:, 0])
            sums.bias.index_add_(0, ids, counted[:, 0].to(states.dtype), alpha=-1)
        return (total.log() * counted).sum()
