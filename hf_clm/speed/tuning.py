"""Setting up the tuned path: the objective, the size of a pass, and compilation."""

import dataclasses
import os
from dataclasses import dataclass, field

import torch
from torch import nn

from .. import console, ranks
from ..config.training import ClmTrainingArguments
from ..data.collator import ClmCollator
from ..data.samples import sample
from ..data.workload import Workload
from ..errors import UserError
from ..model import anatomy
from ..model.skeleton import stand_in
from . import compiling, cpu, fp8, memory, passes
from .objective import Objective
from .probe import Probe, compare
from .selection import checked_objective, holds


@dataclass
class Tuning:
    objective: Objective
    passes: passes.Passes
    parts: list[str] = field(default_factory=list)  # those that are on, in words
    uses_every_weight: bool = False  # so DDP need not search each pass for unused ones


def tune(model: nn.Module, args: ClmTrainingArguments, work: Workload, stored: passes.Passes | None = None) -> Tuning:
    """Call this before a backend wraps the model. `stored` is how an earlier start of the run cut its steps."""
    if args.fast and args.device.type == "cpu":
        cpu.share_cores()
        cpu.keep_freed_memory()
    subjects: list[nn.Module] = []
    if not holds("the tuned path", lambda: subjects.append(stand_in(model, args.device, args.backend != "DDP"))):
        if work.isolated:
            raise UserError("isolate_documents cannot be checked on this model. Remove it, or set packing: false.")
        auxiliary = anatomy.has_auxiliary_loss(anatomy.language_model(model).config)
        plain = Objective(model, auxiliary=auxiliary, label_smoothing=args.label_smoothing_factor)
        return Tuning(plain, stored or passes.Passes(args.per_device_train_batch_size))
    subject = subjects[0]
    probe = Probe(subject, args.device)
    objective = checked_objective(probe, args, work)
    parts = describe(objective, work)
    objective = dataclasses.replace(objective, label_smoothing=args.label_smoothing_factor)
    ours = dataclasses.replace(
        objective, model=model, forwards=dict(cpu.onednn_forwards(model)) if objective.forwards else {}
    )
    if not work.steps:
        return Tuning(ours, passes.Passes(args.per_device_train_batch_size), parts)

    cut = stored or choose_passes(ours, args, work)
    cut = passes.Passes(min(ranks.gather(cut.size)), any(ranks.gather(cut.recompute)))
    parts += describe_passes(cut, args)
    if args.fp8:
        layers = fp8.convert(model, args.fp8 == "emulate")
        parts.append(f"fp8 in {layers} layers")
    if compilation := choose_compilation(model, args, work, cut):
        layout = dataclasses.replace(ours.layout, shape=(cut.size, 0 if work.ragged else work.length))
        compiled = dataclasses.replace(objective, layout=layout, graphs=compilation.graphs)

        def check() -> None:
            compiled.training_forwards = compilation.forwards(subject)
            _check_compiled(probe, compiled, args, work, cut)

        console.say("Compiling the model. The result is cached for later runs.")
        if holds("compilation", check):
            forwards = compiled.training_forwards if subject is model else compilation.forwards(model)
            ours = dataclasses.replace(ours, layout=layout, graphs=compilation.graphs, training_forwards=forwards)
            parts.append(str(compilation))
    return Tuning(
        ours,
        cut,
        parts,
        args.processes > 1 and holds(None, lambda: probe.check_every_weight_is_used(objective, args.compute_dtype)),
    )


def describe(objective: Objective, work: Workload) -> list[str]:
    parts = {
        "head loss in chunks": objective.head,
        "no attention mask": objective.layout.maskless,
        "no padding": objective.layout.flatten and work.ragged,
        "oneDNN matmuls": objective.forwards,
    }
    return [part for part, on in parts.items() if on]


def describe_passes(cut: passes.Passes, args: ClmTrainingArguments) -> list[str]:
    micro = args.per_device_train_batch_size
    parts = {
        f"micro-batches of {micro} {'merged' if cut.size > micro else 'split'} into passes of {cut.size}": cut.size
        != micro,
        "activation checkpointing, to fit": cut.recompute and not args.activation_checkpointing,
    }
    return [part for part, on in parts.items() if on]


def choose_passes(
    objective: Objective, args: ClmTrainingArguments, work: Workload, capacity: float | None = None
) -> passes.Passes:
    micro, recompute = args.per_device_train_batch_size, bool(args.activation_checkpointing)
    share = micro * args.gradient_accumulation_steps
    if args.fast and args.merge_micro_batches != "auto":
        merged = max(n for n in passes.divisors(args.gradient_accumulation_steps) if n <= int(args.merge_micro_batches))
        if merged != args.merge_micro_batches:
            console.note(
                f"merging {merged} micro-batches, not {args.merge_micro_batches}, since a step has {share // micro}."
            )
        return passes.Passes(micro * merged, recompute)
    capacity = capacity or memory.capacity(args.device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    # An auxiliary loss is a statistic of the whole micro-batch, so another cut would change it.
    if not args.fast or objective.auxiliary or capacity is None:
        return passes.Passes(micro, recompute)
    room = max(0, capacity - memory.state_memory(objective.model, args).total) * passes.HEADROOM
    merge = args.device.type == "cuda" and share > micro
    if not merge and memory.rough_activation_memory(objective, args, micro, work.length, recompute) < room:
        return passes.Passes(micro, recompute)

    def needed(rows: int, recomputing: bool) -> float:
        return memory.activation_memory(objective, args, rows, work.length, recomputing)

    return passes.choose(micro, share, work.length, room, needed, merge, recompute)


def choose_compilation(
    model: nn.Module, args: ClmTrainingArguments, work: Workload, cut: passes.Passes
) -> compiling.Compilation | None:
    peak, share = compiling.peak_flops(args.device), args.global_batch // args.processes
    per_sample = anatomy.flops_per_token(model, work.length) * work.length
    on_gpu = args.device.type == "cuda"
    # By the whole run's length, so that a resumed run computes as it did before.
    wanted = args.fast and on_gpu and (args.fp8 is True or compiling.repays(per_sample * share * work.steps, peak))
    if not (wanted if args.compile_wanted is None else args.compile_wanted):
        return None
    if args.backend == "ZeRO-3":
        console.note("compilation is off: ZeRO-3 gathers weights in hooks that it cannot trace.")
        return None
    whole = args.processes == 1 and args.backend == "DDP" and not cut.recompute
    graphs = on_gpu and whole and cut.size == share and not work.ragged and not work.isolated
    graphs = (
        graphs and compiling.launch_bound(per_sample * cut.size, peak) and args.compile_options["backend"] == "inductor"
    )
    mode = args.compile_options["mode"] or ("reduce-overhead" if graphs else None)
    return compiling.Compilation(whole, work.ragged, str(args.compile_options["backend"]), mode)


def _check_compiled(
    probe: Probe, compiled: Objective, args: ClmTrainingArguments, work: Workload, cut: passes.Passes
) -> None:
    """At the run's own shape and in training mode, so that this is the only compilation."""
    rows = 1 if cut.recompute or args.shards_weights else cut.size  # such a pass fits only once it is set up
    starts = torch.tensor([work.length // 2]).numpy() if work.isolated else None
    lengths = [max(2, work.length - (row + 1) * work.ragged) for row in range(rows)]
    batch = ClmCollator()([sample(probe.tokens(length, seed), None, starts) for seed, length in enumerate(lengths)])
    if rows != cut.size:
        compiled = dataclasses.replace(compiled, layout=dataclasses.replace(compiled.layout, shape=None))
    eager = dataclasses.replace(compiled, training_forwards={}, graphs=False)
    wanted = probe.run(eager, batch, args.compute_dtype, training=True)
    for _ in range(3 if compiled.graphs else 1):  # a graph is warmed up, recorded and then replayed
        found = probe.run(compiled, batch, args.compute_dtype, training=True)
    if anatomy.has_dropout(probe.model):  # compiled dropout draws differently, so only magnitudes compare
        compare(found, wanted, 0.5, directions=False)
    else:
        compare(found, wanted, 0.3 if args.fp8 else probe.tolerance(args.compute_dtype))
