"""A model's modules and parameters, listed once for a whole run.

Trainer calls `model.train()` in each pass and `model.zero_grad()` in each step, and both walk the whole tree of
modules. LoRA gives even a small model thousands of them, and a GPU may have to wait for those walks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

from hf_clm.system.attributes import replaced


@contextmanager
def listed_once(model: nn.Module, current_optimizer: Callable[[], object]) -> Iterator[None]:
    """Within this, the two methods go by the lists, which are renewed whenever the model changes its mode."""
    lists = _Lists(model, current_optimizer)
    stand_ins = {"train": lists.train, "zero_grad": lists.zero_grad}
    if type(model).zero_grad is not nn.Module.zero_grad:
        del stand_ins["zero_grad"]
    with replaced(model, **stand_ins):
        yield


class _Lists:
    def __init__(self, model: nn.Module, current_optimizer: Callable[[], object]) -> None:
        self.model = model
        self.current_optimizer = current_optimizer
        self.modules: list[nn.Module] = []
        self.parameters: set[nn.Parameter] = set()

    def train(self, mode: bool = True) -> nn.Module:
        if self.modules and all(module.training == mode for module in self.modules):
            return self.model
        self.modules = list(self.model.modules())
        self.parameters = set(self.model.parameters())
        return type(self.model).train(self.model, mode)

    def zero_grad(self, set_to_none: bool = True) -> None:
        # A callback may have given the model and the optimizer new parameters.
        groups = getattr(self.current_optimizer(), "param_groups", [])
        if not self.modules or not all(self.parameters.issuperset(group["params"]) for group in groups):
            self.parameters = set(self.model.parameters())
        if not set_to_none:
            nn.Module.zero_grad(self.model, set_to_none=False)
            return
        for parameter in self.parameters:
            parameter.grad = None

    def __getstate__(self) -> dict[str, object]:
        """A copy of the model gets lists of its own, and does not take the trainer along."""
        return {"model": self.model, "current_optimizer": _no_optimizer, "modules": [], "parameters": set()}


def _no_optimizer() -> None:
    return None
