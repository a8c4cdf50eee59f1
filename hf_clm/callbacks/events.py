"""The keywords that Trainer passes to a callback's methods."""

from typing import TypedDict

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedTokenizerBase


class Event(TypedDict):
    model: nn.Module
    processing_class: PreTrainedTokenizerBase | None
    # Outside of training these two are None, unless the user passed them.
    optimizer: Optimizer
    lr_scheduler: LRScheduler


class LogEvent(Event):
    logs: dict[str, float]


class EvaluationEvent(Event):
    metrics: dict[str, float]
