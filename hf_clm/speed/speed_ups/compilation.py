"""Compiling the model's body, where the run is long enough to repay it."""

import dataclasses

from hf_clm.model import anatomy
from hf_clm.speed.compiled_body import CompiledBody
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning, Unavailable
from hf_clm.speed.usage import Compiler
from hf_clm.system import console

# From runs of 12- and 16-block models on an H200. They only have to tell a short run from a long one.
_EAGER_SHARE_OF_PEAK, _COMPILED_SHARE_OF_PEAK = 0.35, 0.5
_LAUNCH_SECONDS = 0.0035  # the host's time for one block's forward and backward, uncompiled
_COMPILE_SECONDS, _COMPILE_SECONDS_PER_BLOCK = 30, 2.5
_UNKNOWN_PEAK = 100e12
_FLOAT32_SLOWDOWN = 8
# Parameters. Compiled whole, a body takes longer to compile, and its gradients are reduced only after backward.
_WHOLE_ALONE, _WHOLE_TOGETHER = 2e9, 500e6
GRAPH_MODES = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}  # each without its graphs


class Compilation(SpeedUp):
    name = "compilation"
    why_idle = "torch.compile ran no graph, as after too many recompilations; TORCH_LOGS=dynamo shows why"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        args = setup.args
        if setup.recipe.compilation.wanted is not None:
            return setup.recipe.compilation.wanted
        return args.fast and setup.device.triton and (args.fp8 is True or _repays(tuning, setup))

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        work, objective = setup.workload, tuning.objective
        if setup.backend.gathers_weights_in_hooks:
            raise Unavailable(f"{setup.backend.name} gathers weights in hooks that it cannot trace")
        if setup.probe:
            console.note("compiling the model. The result is cached for later runs.")
            if tuning.micro_batch_plan.recompute and not setup.backend.recomputes_activations:
                _turn_on_checkpointing(setup)
        backend, mode = setup.recipe.compilation.backend, setup.recipe.compilation.mode
        # A user's loss gets each batch unpadded, so that any difference in length makes a new shape.
        is_unpadded = setup.extensions.loss is not None and work.typical_length < work.length
        compiler = Compiler(
            self.name, work.ragged or objective.auxiliary or is_unpadded, backend, GRAPH_MODES.get(str(mode), mode)
        )
        body = CompiledBody(compiler, _is_whole(tuning, setup), accumulates=tuning.micro_batch_plan.size < setup.share)
        tuning = tuning.with_objective(compiled=body)
        if objective.auxiliary:  # padding would enter its statistics
            return tuning.with_layout(always_masked=True)
        length = 0 if work.ragged else work.length
        return tuning.with_layout(
            padding=dataclasses.replace(objective.layout.padding, rows=tuning.micro_batch_plan.size, length=length)
        )

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "compiled whole" if _is_whole(tuning, setup) else "compiled per block"


def compute_seconds(tuning: Tuning, setup: Setup) -> float:
    """One pass at the device's peak speed."""
    length = round(setup.workload.typical_length)
    peak = setup.device.peak_flops or _UNKNOWN_PEAK
    if setup.recipe.compute_dtype is None and next(setup.model.parameters()).element_size() > 2:
        peak /= _FLOAT32_SLOWDOWN
    return anatomy.flops_per_token(setup.model, length) * length * tuning.micro_batch_plan.size / peak


def launch_seconds(setup: Setup) -> float:
    """The host's time for one uncompiled pass. Adapters about double the number of kernels."""
    has_adapters = anatomy.language_model(setup.model) is not setup.model
    return len(anatomy.blocks(setup.model)) * _LAUNCH_SECONDS * (2 if has_adapters else 1)


def is_launch_bound(tuning: Tuning, setup: Setup) -> bool:
    return compute_seconds(tuning, setup) / _COMPILED_SHARE_OF_PEAK < launch_seconds(setup)


def _repays(tuning: Tuning, setup: Setup) -> bool:
    """By the whole run's length, so that a resumed run computes as it did before."""
    compute, launch, whole = compute_seconds(tuning, setup), launch_seconds(setup), _is_whole(tuning, setup)
    eager = max(compute / _EAGER_SHARE_OF_PEAK, launch)
    compiled = max(compute / _COMPILED_SHARE_OF_PEAK, 0 if whole else launch / 2)
    cost = _COMPILE_SECONDS + _COMPILE_SECONDS_PER_BLOCK * (len(anatomy.blocks(setup.model)) if whole else 1)
    return (eager - compiled) * setup.workload.steps * setup.share / tuning.micro_batch_plan.size > cost


def _is_whole(tuning: Tuning, setup: Setup) -> bool:
    args = setup.args
    # Checkpointing and NEFTune hook the embeddings after the body is compiled, and compiled code would not notice.
    if not setup.backend.keeps_plain_state or tuning.micro_batch_plan.recompute or args.neftune_noise_alpha:
        return False
    return anatomy.parameter_count(setup.model) < (_WHOLE_ALONE if setup.recipe.processes == 1 else _WHOLE_TOGETHER)


def _turn_on_checkpointing(setup: Setup) -> None:
    """As Trainer will, so that the graph that is checked is the one that trains."""
    assert setup.probe is not None
    options = dict(setup.args.activation_checkpointing_kwargs or {})
    every_n_layers, offload = options.pop("every_n_layers", 1), options.pop("offload", False)
    anatomy.language_model(setup.probe.model).activation_checkpointing_enable(options or None, every_n_layers, offload)
