"""The start-up check: a tuned path must give the model's own loss and gradients. Each function raises if it does not.

Whatever can run in float32 is compared there, on the model's own weights, where right and wrong lie far apart.
The run's half precision is compared on fresh weights, tensor by tensor, and on the model's own as a whole.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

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
from hf_clm.speed.quantized_weight import served_layers
from hf_clm.speed.speed_ups import flex_attention, one_by_one, shared_start

# Rounding alone gives errors of up to 1e-4 in a trained model's gradients.
_FLOAT32 = Tolerance(loss=1e-4, hidden=1e-3, gradient=1e-3)
_HALF = Tolerance(loss=0.005, hidden=0.01, gradient=0.05)
# Rounding can send a token to another expert, and a quantizer's layer may round whatever it is given.
_COARSE = Tolerance(loss=0.05, hidden=0.5, gradient=0.5)
_RUNS_UNTIL_REPLAY = 3  # A CUDA graph is warmed up, recorded and then replayed.


def check_eager(probe: Probe, objective: Objective) -> None:
    """For the speed-ups that need no compiled body."""
    isolates = probe.workload.isolated and objective.layout.by_document
    batch = probe.packed_batch() if isolates else probe.padded_batch()
    exact = _for_float32(objective)
    compare_each(probe.run(exact, batch, Trial()), probe.reference(Trial()), _float32_tolerance(probe))
    if exact.layout.by_document is shared_start.arrange:  # The documents above share nothing.
        unshared = dataclasses.replace(exact, layout=dataclasses.replace(exact.layout, by_document=one_by_one.arrange))
        found = probe.run(exact, probe.batch_with_one_start(), Trial())
        wanted = probe.run(unshared, probe.batch_with_one_start(), Trial())
        compare_each(found, wanted, _float32_tolerance(probe))
    if exact.faster_layers and anatomy.has_dropout(probe.model):
        # Dropout draws alike only in the same layout, so both sides keep ours and differ in their layers alone.
        with_own_layers = dataclasses.replace(exact, faster_layers=())
        found = probe.run(exact, batch, Trial(), training=True)
        wanted = probe.run(with_own_layers, batch, Trial(), training=True)
        compare_each(found, wanted, _float32_tolerance(probe))
    if not probe.is_float32() or objective.layout != exact.layout:
        _check_in_runs_precision(probe, found=partial(probe.run, objective, batch), wanted=probe.reference)


def check_compiled(probe: Probe, objective: Objective) -> None:
    """In the run's own shape, types and mode, so that this is the graph that trains, and the only compilation."""
    body = objective.compiled
    assert body is not None
    workload = probe.workload
    padding = objective.layout.padding
    if body.compiler.dynamic and not objective.auxiliary:  # Kernels are tuned for the first shape that they see.
        padding = dataclasses.replace(padding, length=padding.row_length(round(workload.typical_length)))
    objective = dataclasses.replace(objective, layout=dataclasses.replace(objective.layout, padding=padding))
    documents = 1 if padding.rows == 1 and not workload.isolated else 2
    batch = probe.packed_batch() if workload.isolated else probe.padded_batch(documents)

    def run_compiled(trial: Trial, training: bool = True) -> Outcome:
        usage.ran.clear()
        for _ in range(_RUNS_UNTIL_REPLAY if body.uses_cuda_graphs else 1):
            outcome = probe.run(objective, batch, trial, training=training)
        if body.compiler.name not in usage.ran:
            raise Disagreement("torch.compile ran no graph")
        return outcome

    if not anatomy.has_dropout(probe.model) and not objective.auxiliary:
        _check_in_runs_precision(probe, found=run_compiled, wanted=probe.reference, documents=documents)
        return
    run_eager = partial(probe.run, dataclasses.replace(objective, compiled=None), batch, training=True)
    try:
        _check_in_runs_precision(probe, found=run_compiled, wanted=run_eager, documents=documents)
    except Disagreement:
        # A compiler may draw dropout in its own way. If the hidden states differ, that may be the cause, and only a
        # comparison without dropout can tell.
        trial = Trial(probe.precision, fresh_weights=True, documents=documents)
        hidden_error = relative_errors(run_compiled(trial), run_eager(trial)).get(HIDDEN, 1)
        if hidden_error <= allowed_error(HIDDEN, _FLOAT32, probe.rounding(trial)):
            raise
        without_dropout = partial(run_compiled, training=False)
        _check_in_runs_precision(probe, found=without_dropout, wanted=probe.reference, documents=documents)


def check_own_isolation(probe: Probe) -> None:
    """That the model keeps the documents of one row apart without our attention."""
    own = Objective(probe.model, probe.device)
    _check_no_leak(probe, own)
    if not anatomy.has_auxiliary_loss(probe.config):
        _check_in_runs_precision(probe, found=partial(probe.run, own, probe.packed_batch()), wanted=probe.reference)


def check_every_weight_is_used(probe: Probe) -> None:
    settings = probe.config.get_text_config().to_dict()
    # An expert that is a module of its own may get no token. Experts that share one tensor always get a gradient.
    has_separate_experts = any("experts.0." in name for name, _ in probe.model.named_parameters())
    drops_layers = any(value and "layerdrop" in key for key, value in settings.items())
    if has_separate_experts or drops_layers:
        raise Disagreement("which weights are used depends on the data or on chance")
    trained = {name for name, parameter in probe.model.named_parameters() if parameter.requires_grad}
    if not trained <= probe.reference(Trial()).tensors.keys():
        raise Disagreement("some weights get no gradient")


def _check_in_runs_precision(
    probe: Probe, *, found: Callable[[Trial], Outcome], wanted: Callable[[Trial], Outcome], documents: int = 2
) -> None:
    if probe.is_float32():
        trial = Trial(documents=documents)
        compare_each(found(trial), wanted(trial), _float32_tolerance(probe))
        return

    on_own_weights = Trial(probe.precision, documents=documents)
    outcome = found(on_own_weights)
    if probe.reference(on_own_weights).is_finite():  # If the model itself overflows, no speed-up is to blame.
        compare_overall(outcome, wanted(on_own_weights), probe.rounding(on_own_weights))

    on_fresh_weights = dataclasses.replace(on_own_weights, fresh_weights=True)
    is_coarse = anatomy.has_experts(probe.model) or _has_foreign_quantizer(probe)
    tolerance = _COARSE if is_coarse else _HALF
    compare_each(found(on_fresh_weights), wanted(on_fresh_weights), tolerance, probe.rounding(on_fresh_weights))


def _check_no_leak(probe: Probe, objective: Objective) -> None:
    """Another first document must leave the second one's losses as they are."""
    first_length = len(probe.documents[0])
    first_targets = first_length - 1
    changed = probe.packed_batch()
    changed["input_ids"][0, :first_length] = torch.from_numpy(probe.random_ids(first_length, seed=2))
    before = probe.token_losses(objective, probe.packed_batch())[first_targets:]
    after = probe.token_losses(objective, changed)[first_targets:]
    if not torch.allclose(before, after, rtol=0, atol=_float32_tolerance(probe).loss / 5):
        raise Disagreement("one document's tokens reach the next")


def _for_float32(objective: Objective) -> Objective:
    """The same path, unpadded. Flex attention would need another compilation, so documents are attended one by one."""
    layout = dataclasses.replace(objective.layout, padding=Padding())
    if layout.by_document is flex_attention.arrange:
        layout = dataclasses.replace(layout, by_document=one_by_one.arrange)
    head = dataclasses.replace(objective.head, dtype=None) if objective.head else None
    return dataclasses.replace(objective, head=head, layout=layout)


def _float32_tolerance(probe: Probe) -> Tolerance:
    return _COARSE if _has_foreign_quantizer(probe) else _FLOAT32


def _has_foreign_quantizer(probe: Probe) -> bool:
    """The probe can make only bitsandbytes' layers compute exactly."""
    return anatomy.is_quantized(probe.model) and not served_layers(probe.model)
