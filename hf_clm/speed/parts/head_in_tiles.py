"""On a CPU, a chunk's logits are cut into tiles of the vocabulary, each small enough for the cache."""

import math

import torch
from torch import Tensor

from .. import usage
from ..head_loss import Gradients, Head
from ..speed_up import Setup, SpeedUp, Tuning

_COLUMNS = 2048
_LOG2_E = math.log2(math.e)  # torch's exp2 takes half the time of its exp


class HeadInTiles(SpeedUp):
    name = "tiling the head"
    why_idle = "the head loss did not run"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        head = tuning.objective.head
        if head is None or type(head) is not Head or not setup.device.is_cpu or not setup.work.steps:
            return False
        return head.cap is None and head.dtype is None and next(setup.model.parameters()).dtype == torch.float32

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_objective(head=TiledHead(**vars(tuning.objective.head)))

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "logits in cache-sized tiles"


class TiledHead(Head):
    """For float32, without a cap."""

    def loss_and_gradients(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, sums: Gradients
    ) -> Tensor:
        usage.mark(HeadInTiles.name)
        # Chunks of equal size, since a short last one would read the whole weight for little work.
        count = math.ceil(len(hidden) / self.rows(len(weight)))
        size = math.ceil(len(hidden) / count)
        columns = [slice(start, start + _COLUMNS) for start in range(0, len(weight), _COLUMNS)]
        buffers = [weight.new_empty(size, len(weight[part])) for part in columns]
        loss = weight.new_zeros(())
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            states, counted = hidden[rows], targets[rows] >= 0
            tiles = [buffer[: len(states)] for buffer in buffers]
            losses, factors = self._forward(states, weight, bias, targets[rows], columns, tiles)
            loss += (losses * counted).sum()
            for part, tile, factor in zip(columns, tiles, factors * counted, strict=True):
                tile.mul_(factor[:, None])
                tile[_targets_within(part, targets[rows])] -= 1  # the tile is now the logits' gradient
                if sums.hidden is not None:
                    sums.hidden[rows].addmm_(tile, weight[part])
                if sums.weight is not None:
                    sums.weight[part].addmm_(tile.t(), states)
                if sums.bias is not None:
                    sums.bias[part] += tile.sum(0)
        return loss

    def _forward(
        self,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        columns: list[slice],
        tiles: list[Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Each row's loss, and for each tile and row the factor that turns what the tile holds into probabilities."""
        scaled = states * (self.scale * _LOG2_E)
        chosen = states.new_zeros(len(states))
        largest, totals = states.new_empty(2, len(tiles), len(states))
        for number, (part, tile) in enumerate(zip(columns, tiles, strict=True)):
            torch.mm(scaled, weight[part].t(), out=tile)
            if bias is not None:
                tile.add_(bias[part], alpha=self.scale * _LOG2_E)
            places = _targets_within(part, targets)
            chosen[places[0]] = tile[places]
            torch.amax(tile, 1, out=largest[number])
            torch.sum(tile.sub_(largest[number, :, None]).exp2_(), 1, out=totals[number])
        overall = largest.amax(0)
        shares = (largest - overall).exp2_()
        total = (shares * totals).sum(0)
        return (overall - chosen) / _LOG2_E + total.log(), shares / total


def _targets_within(part: slice, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The rows whose target is in a tile, and its column there."""
    rows = ((targets >= part.start) & (targets < part.stop)).nonzero()[:, 0]
    return rows, targets[rows] - part.start
