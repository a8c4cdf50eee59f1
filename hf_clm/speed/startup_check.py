"""The start-up check: a tuned path must give the model's own loss and gradients. Each function raises if it does not.

Whatever can run in float32 is compared there, on the model's own weights, where right and wrong lie far apart.
The run's half precision is compared on fresh weights, tensor by tensor, and on the model's own as a whole.
"""

import dataclasses
from collections.abc import Callable

import torch

from hf_clm.model import anatomy
from hf_clm.speed import usage
from hf_clm.speed.comparison import (
    HIDDEN,
    Disagreement,
    Outcome,
    Tolerance,
    allowed_error,
    compare_each,
    compare_overall,
    relative_errors,
)
from hf_clm.speed.layout import Padding
from hf_clm.speed.objective import Objective
from hf_clm.speed.probe import Probe, Trial
from hf_clm.speed.speed_ups import flex_attention, one_by_one

_FLOAT32 = Tolerance(loss=1e-4, hidden=1e-3, gradient=1e-3)  # rounding gives up to 1e-4 in a trained model's gradients
_HALF = Tolerance(loss=0.005, hidden=0.01, gradient=0.05)
# Rounding can send a token to another expert, and a quantized layer computes in half precision whatever it is given.
_COARSE = Tolerance(loss=0.05, hidden=0.5, gradient=0.5)


def check_eager(probe: Probe, objective: Objective) -> None:
    batch = probe.packed() if probe.work.isolated and objective.layout.by_document else probe.rows()
    exact = _in_float32(objective)
    compare_each(probe.run(exact, batch, Trial()), probe.reference(Trial()), _float32_tolerance(probe))
    if exact.faster_layers and anatomy.has_dropout(probe.model):  # the draws are the same only in the same layout
        own_layers = dataclasses.replace(exact, faster_layers=())
        found, wanted = (probe.run(path, batch, Trial(), training=True) for path in (exact, own_layers))
        compare_each(found, wanted, _float32_tolerance(probe))
    if not probe.is_float32() or objective.layout != exact.layout:
        _check_as_run(probe, lambda trial: probe.run(objective, batch, trial), probe.reference)


def check_compiled(probe: Probe, objective: Objective) -> None:
    """In the run's own shape, types and mode, so that this is the graph that trains, and the only compilation."""
    body = objective.compiled
    assert body is not None
    padding, work = objective.layout.padding, probe.work
    if body.compiler.dynamic and not objective.auxiliary:  # kernels are tuned for the first shape seen
        padding = dataclasses.replace(padding, length=padding.row_length(round(work.typical_length)))
    objective = dataclasses.replace(objective, layout=dataclasses.replace(objective.layout, padding=padding))
    documents = 1 if padding.rows == 1 and not work.isolated else 2
    batch = probe.packed() if work.isolated else probe.rows(documents)
    eager = dataclasses.replace(objective, compiled=None)
    repeats = 3 if body.graphs else 1  # a CUDA graph is warmed up, recorded and then replayed

    def run_compiled(trial: Trial, training: bool = True) -> Outcome:
        usage.ran.clear()
        outcomes = [probe.run(objective, batch, trial, training) for _ in range(repeats)]
        if body.compiler.part not in usage.ran:
            raise Disagreement("torch.compile ran no graph")
        return outcomes[-1]

    def run_eager(trial: Trial) -> Outcome:
        return probe.run(eager, batch, trial, training=True)

    if not anatomy.has_dropout(probe.model) and not objective.auxiliary:
        _check_as_run(probe, run_compiled, probe.reference, documents)
        return
    try:
        _check_as_run(probe, run_compiled, run_eager, documents)
    except Disagreement:
        # A compiler may draw dropout in its own way. The forward pass then differs, and only one without can tell.
        trial = Trial(probe.precision, fresh=True, documents=documents)
        difference = relative_errors(run_compiled(trial), run_eager(trial)).get(HIDDEN, 1)
        if difference <= allowed_error(HIDDEN, _FLOAT32, probe.rounding(trial)):
            raise
        _check_as_run(probe, lambda trial: run_compiled(trial, training=False), probe.reference, documents)


def check_own_isolation(probe: Probe) -> None:
    own = Objective(probe.model, probe.device)
    _check_no_leak(probe, own)
    if not anatomy.has_auxiliary_loss(probe.config):
        _check_as_run(probe, lambda trial: probe.run(own, probe.packed(), trial), probe.reference)


def check_every_weight_is_used(probe: Probe) -> None:
    settings = probe.config.get_text_config().to_dict()
    # Experts in a list may sit a pass out. Those in one tensor always get a gradient.
    listed = any("experts.0." in name for name, _ in probe.model.named_parameters())
    if listed or any(value and "layerdrop" in key for key, value in settings.items()):
        raise Disagreement("which weights are used depends on the data or on chance")
    trained = {name for name, parameter in probe.model.named_parameters() if parameter.requires_grad}
    if not trained <= probe.reference(Trial()).tensors.keys():
        raise Disagreement("some weights get no gradient")


def _check_as_run(
    probe: Probe, found: Callable[[Trial], Outcome], wanted: Callable[[Trial], Outcome], documents: int = 2
) -> None:
    """In the run's own precision."""
    if probe.is_float32():
        trial = Trial(documents=documents)
        compare_each(found(trial), wanted(trial), _float32_tolerance(probe))
        return
    trial = Trial(probe.precision, documents=documents)
    outcome = found(trial)
    if probe.reference(trial).is_finite():  # if the model itself overflows, no part is to blame
        compare_overall(outcome, wanted(trial), probe.rounding(trial))
    trial = dataclasses.replace(trial, fresh=True)
    coarse = anatomy.has_experts(probe.model) or anatomy.is_quantized(probe.model)
    compare_each(found(trial), wanted(trial), _COARSE if coarse else _HALF, probe.rounding(trial))


def _check_no_leak(probe: Probe, objective: Objective) -> None:
    """Another first document must leave the second one's losses as they are."""
    split, other = len(probe.documents[0]), probe.packed()
    other["input_ids"][0, :split] = torch.from_numpy(probe.tokens(split, seed=2))
    first, second = (probe.token_losses(objective, batch)[split - 1 :] for batch in (probe.packed(), other))
    if not torch.allclose(first, second, rtol=0, atol=_float32_tolerance(probe).loss / 5):
        raise Disagreement("one document's tokens reach the next")


def _in_float32(objective: Objective) -> Objective:
    """The same path for float32, unpadded. Flex attention would need another compilation, so its plain twin runs."""
    layout = dataclasses.replace(objective.layout, padding=Padding())
    if layout.by_document is flex_attention.arrange:
        layout = dataclasses.replace(layout, by_document=one_by_one.arrange)
    head = objective.head and dataclasses.replace(objective.head, dtype=None)
    return dataclasses.replace(objective, head=head, layout=layout)


def _float32_tolerance(probe: Probe) -> Tolerance:
    return _COARSE if anatomy.is_quantized(probe.model) else _FLOAT32
