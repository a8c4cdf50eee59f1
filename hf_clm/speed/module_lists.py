"""A model's modules and parameters, listed once for a whole run.

Trainer calls `model.train()` in each pass and `model.zero_grad()` in each step, and both walk the whole tree of
modules. LoRA gives a small model thousands, and the two walks then take longer than the step does on a GPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook as on_new_module
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter

from hf_clm.system.attributes import replaced


@contextmanager
def listed_once(model: nn.Module) -> Iterator[None]:
    """Within this, the two methods go by the lists. Those are made anew after the model has gained a part."""
    lists = _Lists(model)
    stand_ins = {"train": lists.train, "zero_grad": lists.zero_grad}
    if type(model).zero_grad is not nn.Module.zero_grad:
        del stand_ins["zero_grad"]
    with on_new_module(lists.on_new_part), on_new_parameter(lists.on_new_part), replaced(model, **stand_ins):
        yield


class _Lists:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules: set[nn.Module] = set()
        self.parameters: list[nn.Parameter] = []

    def on_new_part(self, parent: nn.Module, _name: str, _part: object) -> None:
        if parent in self.modules:
            self.modules = set()

    def train(self, mode: bool = True) -> nn.Module:
        if self.modules and all(module.training == mode for module in self.modules):
            return self.model
        self._list_if_needed()
        return type(self.model).train(self.model, mode)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            nn.Module.zero_grad(self.model, set_to_none=False)
            return
        self._list_if_needed()
        for parameter in self.parameters:
            parameter.grad = None

    def _list_if_needed(self) -> None:
        if not self.modules:
            self.modules = set(self.model.modules())
            self.parameters = list(self.model.parameters())
