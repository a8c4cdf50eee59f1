"""Replaying a compiled body as a CUDA graph, where a pass is so small that the GPU waits for the host."""

import dataclasses

from hf_clm.config.extensions import Extensions
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning, Unavailable
from hf_clm.speed.speed_ups import compilation, unpadded_layers

_SIZES_PER_DOUBLING = 4  # each shape is recorded once, and padding is cheap in such a pass


class CudaGraphs(SpeedUp):
    name = "replaying CUDA graphs"
    why_idle = "torch could not record the compiled code; TORCH_LOGS=cudagraphs shows why"

    def obstacle(self, extensions: Extensions) -> str | None:
        return (
            f"{extensions.training_loss} may run the model more than once in a pass"
            if extensions.training_loss
            else None
        )

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        body, mode = tuning.objective.compiled, setup.recipe.compilation.mode
        if body is None:
            return False
        if mode is not None:
            return mode in compilation.GRAPH_MODES
        return setup.args.fast and _obstacle(tuning, setup) is None and compilation.is_launch_bound(tuning, setup)

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        if obstacle := _obstacle(tuning, setup):
            raise Unavailable(obstacle)
        body, padding = tuning.objective.compiled, tuning.objective.layout.padding
        assert body is not None
        body = dataclasses.replace(body, compiler=dataclasses.replace(body.compiler, graphs_part=self.name))
        padding = dataclasses.replace(padding, sizes_per_doubling=_SIZES_PER_DOUBLING, longest=setup.workload.length)
        return tuning.with_objective(compiled=body).with_layout(padding=padding)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "CUDA graphs"


def _obstacle(tuning: Tuning, setup: Setup) -> str | None:
    objective = tuning.objective
    assert objective.compiled is not None
    if not setup.device.graphs or objective.compiled.compiler.backend != "inductor":
        return "it needs an NVIDIA GPU and the inductor backend"
    if not objective.compiled.whole:
        return "the body is compiled per block, and one graph cannot serve them all"
    if objective.auxiliary or objective.layout.by_document is unpadded_layers.arrange:
        return "the passes come in too many shapes"
    return None
