"""Setting up the tuned path for a run."""

import dataclasses
from functools import partial

from torch import nn

from hf_clm.config.training import ClmTrainingArguments
from hf_clm.data.sampling.workload import Workload
from hf_clm.errors import UserError
from hf_clm.model import anatomy
from hf_clm.model.causality import require_causal
from hf_clm.model.skeleton import stand_in
from hf_clm.speed import parts, startup_check
from hf_clm.speed.objective import Objective
from hf_clm.speed.passes import Passes
from hf_clm.speed.precision import precision_of
from hf_clm.speed.probe import Probe
from hf_clm.speed.selection import attempt, select
from hf_clm.speed.speed_up import Setup, Tuning
from hf_clm.system import console, internals, ranks
from hf_clm.system.device import Device


def tune(model: nn.Module, args: ClmTrainingArguments, work: Workload, stored: Passes | None = None) -> Tuning:
    """Call this before a backend wraps the model. `stored` is how an earlier start of the run cut its steps."""
    device = args.hardware
    setup = Setup(model, args, work, device, stored_passes=stored)
    tuning = select(parts.PROCESS, _untuned(setup), setup)
    subject, reason = attempt(lambda: stand_in(model, device, sharded=args.backend != "DDP"))
    if subject is None:
        if work.isolated:
            raise UserError("isolate_documents cannot be checked on this model. Remove it, or set packing: false.")
        console.note(f"the tuned path is off: {reason}.")
        console.warn("for the same reason, the model could not be checked to be causal.")
        return dataclasses.replace(tuning, passes=stored or tuning.passes)

    ranks.together(lambda: require_causal(subject, device))
    probe = Probe(subject, device, precision_of(args, device), work)
    setup = dataclasses.replace(setup, probe=probe)
    tuning = select(parts.EAGER, tuning, setup, partial(startup_check.check_eager, probe))
    if work.isolated:
        _require_isolation(tuning, setup, probe)
    if not work.steps:
        return tuning
    tuning = select(parts.STEP, tuning, setup)
    tuning = select(parts.COMPILED, tuning, setup, partial(startup_check.check_compiled, probe))
    if args.processes > 1:
        _, reason = attempt(lambda: startup_check.check_every_weight_is_used(probe))
        tuning = dataclasses.replace(tuning, uses_every_weight=reason is None)
    return tuning


def expected_tuning(model: nn.Module, args: ClmTrainingArguments, work: Workload, device: Device) -> Tuning:
    """What `tune` gives if every part passes its check. The model needs no weights."""
    setup = Setup(model, args, work, device)
    return select([*parts.EAGER, *parts.STEP, *parts.COMPILED] if work.steps else parts.EAGER, _untuned(setup), setup)


def _untuned(setup: Setup) -> Tuning:
    auxiliary, args = anatomy.has_auxiliary_loss(setup.config), setup.args
    objective = Objective(setup.model, setup.device, auxiliary=auxiliary, label_smoothing=args.label_smoothing_factor)
    return Tuning(objective, Passes(args.per_device_train_batch_size))


def _require_isolation(tuning: Tuning, setup: Setup, probe: Probe) -> None:
    """Where our attention does not keep documents apart, transformers must, by masks that it derives from positions."""
    layout = tuning.objective.layout
    if layout.by_document and (layout.window is None or setup.work.length <= layout.window):
        return
    _, reason = attempt(lambda: startup_check.check_own_isolation(probe))
    if reason:
        raise UserError(
            f"isolate_documents cannot work with {setup.config.model_type}, which carries state from one document to "
            "the next. Remove it, or set packing: false."
        )
    if setup.device.flex_attention and internals.attention_of(setup.config) in ("sdpa", "eager"):
        console.note("documents are isolated by a dense mask here. attn_implementation: flex_attention avoids that.")
