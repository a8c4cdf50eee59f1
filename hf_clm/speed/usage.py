"""Which parts of the tuned path really ran, as reported from the place where each does its work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from hf_clm.system import internals

ran: set[str] = set()  # the names of parts; whoever reads it clears it first
compiled: list[str] = []  # for each graph compiled in this process, the name of the part that asked for it
_traced: set[str] = set()  # the parts met in the graph that is being traced


def mark(name: str) -> None:
    """Report that a part is running. Within compiled code, each run of the graph reports it."""
    _mark(name, torch.compiler.is_compiling())


@torch.compiler.assume_constant_result  # so it is called while tracing, and leaves nothing in the graph
def _mark(name: str, tracing: bool) -> bool:
    (_traced if tracing else ran).add(name)
    return True


@dataclass(frozen=True)
class Compiler:
    """torch.compile's settings, and the names of the parts that its graphs stand for."""

    part: str
    dynamic: bool
    backend: str = "inductor"
    mode: str | None = None
    graphs_part: str | None = None  # CUDA graphs are on if this is given

    def compile(self, function: Callable) -> Callable:
        optimized = torch.compile(function, backend=_reporting_backend(self), dynamic=self.dynamic)
        return internals.kernel_routing_restored()(optimized)


@cache  # Dynamo reuses a graph only for the same backend object
def _reporting_backend(settings: Compiler) -> Callable:
    inner = internals.compile_backend(settings.backend, settings.mode, settings.dynamic, bool(settings.graphs_part))

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> Callable:
        parts = {settings.part, *_traced}
        _traced.clear()
        skipped = internals.cuda_graphs_skipped()
        function = inner(graph, inputs)
        compiled.append(settings.part)
        if settings.graphs_part and internals.cuda_graphs_skipped() == skipped:
            parts.add(settings.graphs_part)

        def run(*arguments: Tensor) -> Sequence[Tensor]:
            ran.update(parts)
            return function(*arguments)

        return run

    return backend
