"""On a CPU, a chunk's logits are cut into tiles of the vocabulary, each small enough for the cache."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_clm.speed import usage
from hf_clm.speed.head_loss import Gradients, Head
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning

_TILE_COLUMNS = 1008  # A tile takes 4 MB. With 1024, its rows would compete for the same cache lines.
_LARGEST_ODDS = 1e25  # That is a loss of 57. Past it float32 may overflow, so the usual softmax takes over.
_LOG2_E = math.log2(math.e)  # torch's exp2 takes half the time of its exp.


class HeadInTiles(SpeedUp):
    name = "tiling the head"
    why_idle = "the head loss did not run"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        head = tuning.objective.head
        if head is None or type(head) is not Head or not setup.device.is_cpu or not setup.workload.steps:
            return False
        return head.cap is None and head.dtype is None and setup.weights_dtype == torch.float32

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_head(TiledHead(**vars(tuning.objective.head)))

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "logits in cache-sized tiles"


class TiledHead(Head):
    """For float32, without a cap.

    A tile holds each id's odds against a token's target, exp(logit − the target's logit). Their sum over all ids is
    1 / the target's probability. Dividing by it is all that is left of the softmax, and that is done to the hidden
    states, which are far fewer numbers than the logits.
    """

    def loss_and_gradients(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, sums: Gradients
    ) -> Tensor:
        usage.mark(HeadInTiles.name)
        # The chunks are of equal size, since a short last one would read the whole weight for little work.
        chunk_count = math.ceil(len(hidden) / self.chunk_size(len(weight)))
        size = math.ceil(len(hidden) / chunk_count)
        widths = [len(piece) for piece in weight.split(_TILE_COLUMNS)]
        if sums.bias is not None or (sums.weight is not None and sums.ids is None):  # Their gradients need every tile.
            buffers = [weight.new_empty(size, width) for width in widths]
        else:
            one_tile = weight.new_empty(size * widths[0])
            buffers = [one_tile[: size * width].view(size, width) for width in widths]
        losses = weight.new_empty(len(hidden))
        for start in range(0, len(hidden), size):
            tokens = slice(start, start + size)
            chunk_sums = sums if sums.hidden is None else sums._replace(hidden=sums.hidden[tokens])
            losses[tokens] = self._chunk_losses(
                hidden[tokens], weight, bias, targets[tokens], sums=chunk_sums, buffers=buffers
            )
        return losses

    def _chunk_losses(
        self,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        *,
        sums: Gradients,
        buffers: list[Tensor],
    ) -> Tensor:
        has_target = (targets >= 0)[:, None]
        target_ids = targets.clamp(min=0)
        to_log2 = self.scale * _LOG2_E
        scaled_states = states * to_log2
        target_logit = (scaled_states * weight[target_ids]).sum(1, keepdim=True)
        if bias is not None:
            target_logit += bias[target_ids, None] * to_log2
        id_ranges = [slice(start, start + _TILE_COLUMNS) for start in range(0, len(weight), _TILE_COLUMNS)]
        tiles = [(ids, buffer[: len(states)]) for ids, buffer in zip(id_ranges, buffers, strict=True)]

        total_odds = torch.zeros_like(target_logit)
        odds_times_weight = torch.zeros_like(states)
        for ids, tile in tiles:
            torch.mm(scaled_states, weight[ids].t(), out=tile)
            if bias is not None:
                tile.add_(bias[ids], alpha=to_log2)
            total_odds += tile.sub_(target_logit).exp2_().sum(1, keepdim=True)
            odds_times_weight.addmm_(tile, weight[ids])
        if not total_odds.max() < _LARGEST_ODDS:  # Written so, it is true for NaN too.
            return super().loss_and_gradients(states, weight, bias, targets, sums)

        # The logits' gradient is odds / total_odds, less 1 at the target.
        if sums.hidden is not None:
            sums.hidden.copy_((odds_times_weight / total_odds - weight[target_ids]) * has_target)
        if sums.weight is not None and sums.ids is not None:
            logits = F.linear(states, weight[sums.ids], None if bias is None else bias[sums.ids]) * to_log2
            gradient = (logits - target_logit).exp2_() / total_odds - (targets[:, None] == sums.ids).to(states.dtype)
            sums.weight.addmm_(gradient.t(), states * has_target)
        elif sums.weight is not None:
            normalized_states = states * has_target / total_odds
            for ids, tile in tiles:
                sums.weight[ids].addmm_(tile.t(), normalized_states)
            sums.weight.index_add_(0, target_ids, states * has_target, alpha=-1)
        if sums.bias is not None:
            for ids, tile in tiles:
                sums.bias[ids].addmv_(tile.t(), (has_target / total_odds)[:, 0])
            sums.bias.index_add_(0, target_ids, has_target[:, 0].to(states.dtype), alpha=-1)
        return (total_odds.log() * has_target)[:, 0]
