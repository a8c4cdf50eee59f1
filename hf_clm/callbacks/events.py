"""The keywords that Trainer passes to a callback's methods, with their types.

TrainerCallback declares only `**kwargs`, so an override that names a keyword does not type-check. Ours take
`**kwargs: object`, and read them as in `Event(kwargs).logs`.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedTokenizerBase


class Event:
    def __init__(self, kwargs: Mapping[str, Any]) -> None:
        self._kwargs = kwargs

    @property
    def model(self) -> nn.Module:
        return self._kwargs["model"]

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self._kwargs.get("processing_class")

    @property
    def optimizer(self) -> Optimizer:
        """Before training, this and the scheduler are None unless the user passed them to the trainer."""
        return self._kwargs["optimizer"]

    @property
    def scheduler(self) -> LRScheduler:
        return self._kwargs["lr_scheduler"]

    @property
    def logs(self) -> dict[str, float]:
        """Only `on_log` gets these. Later callbacks see what is added to them."""
        return self._kwargs["logs"]

    @property
    def metrics(self) -> dict[str, float]:
        """Only `on_evaluate` gets these."""
        return self._kwargs.get("metrics") or {}


def add_to_log(logs: dict[str, float], history: list[dict[str, float]], figures: Mapping[str, float]) -> None:
    """Trainer has copied the log into its history before a callback sees it, so the figures go into both."""
    logs.update(figures)
    history[-1].update(figures)
