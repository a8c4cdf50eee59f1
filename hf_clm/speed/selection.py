"""Which head loss and attention to use. Each is checked against the model, and all ranks choose alike."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn

from .. import console, internals, ranks
from ..config.training import ClmTrainingArguments
from ..data.workload import Workload
from ..errors import UserError, first_line
from ..model import anatomy
from . import cpu
from .head_loss import Head
from .layout import Layout
from .objective import Objective
from .probe import Probe


def holds(part: str | None, check: Callable[[], object]) -> bool:
    """Whether `check` passes on every rank. If not, one line says why `part` is off."""
    reason = None
    try:
        check()
    except Exception as error:  # a kernel can fail to build in any way
        reason = first_line(error)
    reason = next(filter(None, ranks.gather(reason)), None)
    if reason and part:
        console.note(f"{part} is off: {reason}.")
    return reason is None


def expected_objective(model: nn.Module, args: ClmTrainingArguments, work: Workload) -> Objective:
    """The tuned path that we try for, before any check."""
    config = anatomy.language_model(model).config
    on_gpu, auxiliary = args.device.type == "cuda", anatomy.has_auxiliary_loss(config)
    objective = Objective(model, auxiliary=auxiliary)
    if args.fast and args.fused_loss and not args.label_smoothing_factor and not args.use_liger_kernel:
        objective.head = Head(dtype=args.compute_dtype, kernel=on_gpu)
    # The auxiliary loss reads the mask, to leave padding out.
    if args.fast and internals.attention_of(config) == "sdpa" and not auxiliary:
        flex = on_gpu and not anatomy.has_attention_dropout(config)
        flatten = work.isolated or (work.ragged and (flex or not on_gpu))
        objective.layout = Layout(True, flatten, flex and flatten, anatomy.attention_window(config))
    return objective


def checked_objective(probe: Probe, args: ClmTrainingArguments, work: Workload) -> Objective:
    wanted, dtype = expected_objective(probe.model, args, work), args.compute_dtype
    plain = Objective(probe.model, auxiliary=wanted.auxiliary)
    if args.fast and args.fused_loss and wanted.head is None:
        console.note(
            f"the head loss is off: {'label smoothing' if args.label_smoothing_factor else 'Liger'} needs the logits."
        )

    def fit_head() -> None:
        assert wanted.head is not None
        scale, cap = probe.logit_shape()
        wanted.head = dataclasses.replace(wanted.head, scale=scale, cap=cap)

    if wanted.head and not holds("the head loss", fit_head):
        wanted.head = None
    if all(ranks.gather(args.fast and args.device.type == "cpu" and dtype is None and cpu.onednn_is_faster())):
        wanted.forwards = dict(cpu.onednn_forwards(probe.model))
        wanted.head = wanted.head and dataclasses.replace(wanted.head, onednn=True)

    def passes_with(part: str | None, **changes: object) -> bool:
        trial = dataclasses.replace(plain, **changes)  # type: ignore[arg-type]

        def check() -> None:
            probe.check(trial, dtype)
            if trial.layout.flatten:
                probe.check_no_leak(trial, dtype)

        return holds(part, check)

    # All at once first, since that nearly always holds. Otherwise each part in turn.
    if wanted == plain or passes_with(None, head=wanted.head, layout=wanted.layout, forwards=wanted.forwards):
        plain = wanted
    else:
        for name, choices in _fallbacks(wanted, work).items():
            if passed := next(([value] for part, value in choices if passes_with(part, **{name: value})), None):
                setattr(plain, name, passed[0])
    if work.isolated and not (plain.layout.flatten and work.length <= (plain.layout.window or work.length)):
        _check_own_isolation(probe, args)
    return plain


def _fallbacks(wanted: Objective, work: Workload) -> dict[str, list[tuple[str, Any]]]:
    """For each field of the objective, what to try, best first, under the name that a failure is reported by."""
    head, layout = wanted.head, wanted.layout
    choices: dict[str, list[tuple[str, Any]]] = {"head": [], "layout": [], "forwards": []}
    if head and (head.kernel or head.onednn):
        choices["head"].append(("the head's kernel", head))
    if head:
        choices["head"].append(("the head loss", dataclasses.replace(head, kernel=False, onednn=False)))
    if layout.flex:
        choices["layout"].append(("flex attention", layout))
    # On a GPU, attending one document at a time is slower than padding, and is only for isolation.
    if layout.flatten and (work.isolated or not layout.flex):
        choices["layout"].append(("flattening rows", dataclasses.replace(layout, flex=False)))
    if layout.maskless:
        choices["layout"].append(("attention without a mask", dataclasses.replace(layout, flatten=False, flex=False)))
    if wanted.forwards:
        choices["forwards"].append(("oneDNN", wanted.forwards))
    return choices


def _check_own_isolation(probe: Probe, args: ClmTrainingArguments) -> None:
    """transformers' own way, by masks that it derives from the positions."""
    own = Objective(probe.model)

    def check() -> None:
        probe.check_no_leak(own, args.compute_dtype)
        probe.check(own, args.compute_dtype, packed=True)

    if not holds(None, check):
        kind = anatomy.language_model(probe.model).config.model_type
        raise UserError(
            f"isolate_documents cannot work with {kind}, which carries state from one document to the next. "
            "Remove it, or set packing: false."
        )
    if args.device.type == "cuda" and internals.attention_of(anatomy.language_model(probe.model).config) in (
        "sdpa",
        "eager",
    ):
        console.note("documents are isolated by a dense mask here. attn_implementation: flex_attention avoids that.")
