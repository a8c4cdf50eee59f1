"""The optimizer and the scheduler under accelerate's and DeepSpeed's wrappers."""

from typing import cast

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


def inner_optimizer(optimizer: object) -> Optimizer:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return cast(Optimizer, optimizer)


def inner_scheduler(scheduler: object) -> LRScheduler:
    return cast(LRScheduler, getattr(scheduler, "scheduler", scheduler))
