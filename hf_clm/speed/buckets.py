"""DDP lays out its gradient buckets anew after the first backward, which changes the order of its sums."""

import torch
from torch.nn.parallel import DistributedDataParallel

from hf_clm.data.collator import ClmCollator
from hf_clm.data.sampling.loader import FILLER
from hf_clm.model.undisturbed import undisturbed
from hf_clm.speed.objective import Objective


def settle(wrapped: torch.nn.Module, objective: Objective) -> None:
    """Spend that backward on no data, so that the first step after a resume rounds as any other does."""
    # A sum of two is the same in any order.
    if isinstance(wrapped, DistributedDataParallel) and torch.distributed.get_world_size() > 2:
        batch = objective.arrange(ClmCollator()([FILLER]))
        with undisturbed(wrapped, objective.device, training=True), objective.active(batch.maskless):
            objective.loss(wrapped, batch).backward()
        wrapped.zero_grad(set_to_none=True)
