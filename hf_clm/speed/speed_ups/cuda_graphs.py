"""Replaying a compiled body as a CUDA graph, where a pass is so small that the GPU waits for the host."""

import dataclasses

from hf_clm.config.extensions import Extensions
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning, Unavailable
from hf_clm.speed.speed_ups import compilation, unpadded_layers

_SIZES_PER_DOUBLING = 4  # Each shape is recorded once, and padding is cheap while the GPU waits anyway.


class CudaGraphs(SpeedUp):
    name = "replaying CUDA graphs"
    why_idle = "torch could not record the compiled code; TORCH_LOGS=cudagraphs shows why"

    def obstacle(self, extensions: Extensions) -> str | None:
        if extensions.training_loss:
            return f"{extensions.training_loss} may run the model more than once in a pass"
        return None

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        if tuning.objective.compiled is None:
            return False
        mode = setup.recipe.compilation.mode
        if mode is not None:
            return mode in compilation.MODES_WITH_CUDA_GRAPHS
        is_possible = _why_impossible(tuning, setup) is None
        return setup.args.fast and is_possible and compilation.is_launch_bound(tuning, setup)

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        if reason := _why_impossible(tuning, setup):
            raise Unavailable(reason)
        body = tuning.objective.compiled
        assert body is not None
        compiler = dataclasses.replace(body.compiler, cuda_graphs_name=self.name)
        padding = dataclasses.replace(
            tuning.layout.padding, sizes_per_doubling=_SIZES_PER_DOUBLING, longest=setup.workload.length
        )
        return tuning.with_compiled(dataclasses.replace(body, compiler=compiler)).with_padding(padding)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "CUDA graphs"


def _why_impossible(tuning: Tuning, setup: Setup) -> str | None:
    objective = tuning.objective
    assert objective.compiled is not None
    if not setup.device.graphs or objective.compiled.compiler.backend != "inductor":
        return "it needs an NVIDIA GPU and the inductor backend"
    if not objective.compiled.whole:
        return "the body is compiled per block, and one graph cannot serve them all"
    if objective.auxiliary or objective.layout.by_document is unpadded_layers.arrange:
        return "the micro-batches come in too many shapes"
    return None
