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
    """Within this, the two methods go by the lists. Those are made anew after any model has gained a part."""
    lists = _Lists(model)
    stand_ins = {"train": lists.train, "zero_grad": lists.zero_grad}
    if type(model).zero_grad is not nn.Module.zero_grad:
        del stand_ins["zero_grad"]
    with on_new_module(lists.forget), on_new_parameter(lists.forget), replaced(model, **stand_ins):
        yield


class _Lists:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.forget()

    def forget(self, *_registered: object) -> None:
        self.modules: list[nn.Module] = []
        self.parameters: list[nn.Parameter] = []

    def train(self, mode: bool = True) -> nn.Module:
        if self.modules and all(module.training == mode for module in self.modules):
            return self.model
        result = type(self.model).train(self.model, mode)
        self.modules = self.modules or list(self.model.modules())
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            nn.Module.zero_grad(self.model, set_to_none=False)
            return
        self.parameters = self.parameters or list(self.model.parameters())
        for parameter in self.parameters:
            parameter.grad = None
