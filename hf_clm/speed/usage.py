"""Which speed-ups really ran, as reported from the place where each does its work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from hf_clm.system import internals

ran: set[str] = set()  # The speed-ups' names. A reader clears it before the work that it wants to watch.
compiled: list[str] = []  # For each graph compiled in this process, the name of the speed-up that asked for it.
_traced: set[str] = set()  # The speed-ups met so far in the graph that is being traced.


def mark(name: str) -> None:
    """Report that a speed-up is running. Within compiled code, each run of the graph reports it."""
    _mark(name, torch.compiler.is_compiling())


@torch.compiler.assume_constant_result  # Dynamo then calls it while tracing, and it leaves nothing in the graph.
def _mark(name: str, tracing: bool) -> bool:
    if tracing:
        _traced.add(name)
    else:
        ran.add(name)
    return True


@dataclass(frozen=True)
class Compiler:
    """torch.compile's settings, and the names under which its graphs report that they ran."""

    name: str
    dynamic: bool
    backend: str = "inductor"
    mode: str | None = None
    cuda_graphs_name: str | None = None  # CUDA graphs are on if this is given.

    def compile(self, function: Callable) -> Callable:
        optimized = torch.compile(function, backend=_reporting_backend(self), dynamic=self.dynamic)
        return internals.kernel_routing_restored()(optimized)


@cache  # Dynamo reuses a graph only for the same backend object.
def _reporting_backend(compiler: Compiler) -> Callable:
    compile_graph = internals.compile_backend(
        compiler.backend, compiler.mode, dynamic=compiler.dynamic, cuda_graphs=bool(compiler.cuda_graphs_name)
    )

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> Callable:
        names = {compiler.name, *_traced}
        _traced.clear()
        skipped_before = internals.cuda_graphs_skipped()
        function = compile_graph(graph, inputs)
        compiled.append(compiler.name)
        if compiler.cuda_graphs_name and internals.cuda_graphs_skipped() == skipped_before:
            names.add(compiler.cuda_graphs_name)

        def run(*arguments: Tensor) -> Sequence[Tensor]:
            ran.update(names)
            return function(*arguments)

        return run

    return backend
