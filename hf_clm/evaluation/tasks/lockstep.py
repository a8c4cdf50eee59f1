"""Letting ranks run different numbers of forward passes, although each pass gathers weights from all of them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn

from hf_clm.backends.backend import Backend
from hf_clm.model.anatomy import has_adapters, language_model
from hf_clm.system import ranks
from hf_clm.system.attributes import replaced


@contextmanager
def in_lockstep(model: nn.Module, backend: Backend, *, idle_forward: Callable[[], object]) -> Iterator[None]:
    """Within this, call the language model as often as this rank needs. It then idles until all ranks are done."""

    def announce_forward(*_module_and_inputs: object) -> None:
        ranks.largest(1)

    # ZeRO-3 has hooks on every module, and they must run in one order on all ranks. FSDP needs its root called.
    outermost = language_model(model) if backend.gathers_weights_in_hooks else model
    with _through_adapters_wrapper(outermost):
        with outermost.register_forward_pre_hook(announce_forward, prepend=True):
            yield
        while ranks.largest(0) == [1]:
            idle_forward()


def _through_adapters_wrapper(model: nn.Module) -> AbstractContextManager[None]:
    """FSDP gathers some weights when peft's wrapper is called, and `generate` calls only the model inside it."""
    if not has_adapters(model):
        return nullcontext()
    inner = language_model(model)
    own_forward = inner.forward

    @functools.wraps(own_forward)  # `generate` reads its parameters.
    def forward(**inputs: object) -> object:
        with replaced(inner, forward=own_forward):
            return model(**inputs)

    return replaced(inner, forward=forward)
