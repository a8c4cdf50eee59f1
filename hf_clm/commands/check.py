"""hf-clm check: a dry run that validates everything and prints the plan. Only --measure loads weights."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from hf_clm.backends.fsdp import Fsdp
from hf_clm.checkpoints import resume
from hf_clm.commands import measure
from hf_clm.commands.flags import Parser, positive_int
from hf_clm.config import launch
from hf_clm.config.args_file import to_json_value
from hf_clm.config.registry import SECRETS, all_options
from hf_clm.config.settings import Settings, from_command_line
from hf_clm.errors import UserError
from hf_clm.job import disk_needs, footprint, measurement, plan
from hf_clm.job.job import Job
from hf_clm.job.preparing import prepare_job
from hf_clm.model.anatomy import has_dropout, language_model, parameter_count
from hf_clm.model.causality import require_causal
from hf_clm.model.rehearsal import rehearse_export
from hf_clm.model.skeleton import with_few_layers
from hf_clm.speed import memory, micro_batches
from hf_clm.speed.objective import Objective
from hf_clm.speed.speed_up import Setup
from hf_clm.speed.tuning import expected_tuning
from hf_clm.system import console, ranks
from hf_clm.system.device import cpu

_QUICK_TO_MAKE = 150e6  # parameters


def command(argv: Sequence[str]) -> int:
    own, rest = _parse(argv)
    if not own.measure:
        with launch.planning_for(own.world_size or 1):
            job = prepare_job(from_command_line(rest))
        show_plan(job, own.device_memory)
        return 0

    with contextlib.redirect_stdout(sys.stderr) if own.json else contextlib.nullcontext():
        job = prepare_job(from_command_line(rest))
        if not job.args.fast:
            raise UserError("--measure turns the tuned path off and on by itself. Remove fast: false.")
        estimate = show_plan(job, None)
        if estimate is None:
            raise UserError("--measure times training steps, and this run only evaluates. Remove it, or set do_train.")
        found = measurement.measure(job, own.measure_steps)
        measure.show(found, estimate.total, has_dropout(job.model.skeleton))
    if own.json and ranks.is_main():
        print(measure.as_json(found, estimate.total))
    ranks.leave()
    return 0


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser("check", "[FILE] [--key value ...]", f"{__doc__} It takes every key of `hf-clm train` too.")
    parser.add_argument(
        "--world_size", "--world-size", type=positive_int, metavar="N", help="plan for this many processes"
    )
    parser.add_argument(
        "--device_memory", type=float, metavar="GIB", help="each device's memory; default: this machine's"
    )
    parser.add_argument(
        "--measure", action="store_true", help="load the weights, and time a few steps with the tuned path on and off"
    )
    parser.add_argument(
        "--measure_steps", type=positive_int, metavar="N", help="the steps of each; default: 30, or 6 on a CPU"
    )
    parser.add_argument(
        "--json", action="store_true", help="print the measurement as one JSON object, alone on standard output"
    )
    own, rest = parser.parse_known_args(argv)
    if not own.measure and (own.json or own.measure_steps):
        raise UserError(f"{'--json' if own.json else '--measure_steps'} belongs to --measure. Add that, or remove it.")
    if own.measure and (own.world_size or own.device_memory):
        raise UserError(
            "--measure runs on the devices that are here, so it takes no --world_size or --device_memory. For several "
            "processes: torchrun --nproc_per_node N -m hf_clm check FILE --measure"
        )
    return own, rest


def show_plan(job: Job, device_memory: float | None) -> memory.Memory | None:
    """Returns the memory estimate, unless the run only evaluates."""
    args, model = job.args, job.model.skeleton
    _check_causality(model)
    console.table("Settings that differ from the defaults", _settings(job.settings))
    processes_here = int(os.environ.get("LOCAL_WORLD_SIZE", job.recipe.processes))
    capacity = device_memory * 2**30 if device_memory else job.recipe.device.capacity(processes_here)
    recipe = dataclasses.replace(job.recipe, device=dataclasses.replace(job.recipe.device, memory=capacity))
    setup = Setup(model=model, args=args, recipe=recipe, backend=job.backend, workload=job.workload)
    tuning = expected_tuning(setup)
    objective, cut, speed_ups = tuning.objective, tuning.micro_batch_plan, tuning.labels
    if not args.do_train:
        console.table("Plan", plan.plan_rows(job, model, speed_ups))
        return None

    folder = footprint.run_folder(job)
    start = resume.choose(
        folder,
        job.identity,
        args.resume_from_checkpoint,
        args.overwrite_output_dir,
        job.backend,
        job.recipe.processes,
    )
    if not start.finished:
        footprint.refuse_collisions(job, folder, start, rehearse_export(model, job.model.tokenizer))
    for line in (*start.warnings, *start.notes, *["this run is already finished."] * start.finished):
        console.note(line)
    console.table("Plan", plan.plan_rows(job, model, speed_ups, start.step))
    if start.checkpoint:
        plan.announce_expected_jump(job, start.checkpoint.path)
    needs = disk_needs.estimate(job, model)
    rows = [
        (f"{kind}s" if n > 1 else kind, f"{n} × {console.size(size)}")
        for kind, (n, size) in needs.by_name().items()
        if n
    ]
    console.table("Disk, at most", [*rows, ("total", console.size(needs.total))])

    estimate = memory.estimate(objective, setup, cut)
    rows = [(part, console.size(size)) for part, size in dataclasses.asdict(estimate).items()]
    rows.append(("total", console.size(estimate.total) + (f" of {console.size(capacity)}" if capacity else "")))
    console.table(f"Memory per device ({job.recipe.device.kind}), estimated", rows)
    if capacity and estimate.total > capacity:
        remedies = list(_remedies(job, setup, objective, cut, capacity))
        console.say(
            "It will not fit. "
            + (
                "Each of these would make it fit:\n  " + "\n  ".join(remedies)
                if remedies
                else "Use more devices with --fsdp, or a smaller model."
            )
        )
    else:
        console.say("The run is ready to start.")
    return estimate


def _check_causality(skeleton: nn.Module) -> None:
    """On a few layers with random weights, where those are quick to make."""
    base, small = language_model(skeleton), None
    with contextlib.suppress(Exception):  # not every architecture can be built with fewer layers
        with torch.device("meta"):
            size = parameter_count(with_few_layers(base))
        if size < _QUICK_TO_MAKE:
            small = with_few_layers(base).float()
    if small is None:
        console.note("whether this model is causal is checked when the run starts.")
    else:
        require_causal(small, cpu())


def _settings(settings: Settings) -> Iterator[tuple[str, str]]:
    for name, value in settings.given.items():
        if value != all_options()[name].default:
            shown = "(hidden)" if name in SECRETS else json.dumps(to_json_value(value), ensure_ascii=False)
            yield name, f"{shown}  ({settings.origins[name]})"


def _remedies(
    job: Job, setup: Setup, objective: Objective, cut: micro_batches.MicroBatchPlan, capacity: float
) -> Iterator[str]:
    args = job.args
    share = job.recipe.global_batch // job.recipe.processes

    def activations(size: int, recompute: bool) -> float:
        return (1 + memory.SLACK) * memory.activation_memory(objective, setup, size, recompute)

    def smallest_change(state: Any) -> str | None:
        """The batch flags, perhaps none, with which `state` fits."""
        for recompute in dict.fromkeys((bool(args.activation_checkpointing), True)):
            if state.total + activations(1, recompute) > capacity:
                continue
            sizes = [
                size for size in reversed(micro_batches.divisors(share)) if size <= args.per_device_train_batch_size
            ]
            size = next(size for size in sizes if state.total + activations(size, recompute) <= capacity)
            batch = f" --per_device_train_batch_size {size} --gradient_accumulation_steps {share // size}"
            return batch * (
                size != cut.size or size != args.per_device_train_batch_size
            ) + " --activation_checkpointing" * (recompute and not args.activation_checkpointing)
        return None

    state = memory.state_memory(setup)
    options = {"": state}
    if job.backend.keeps_plain_state:
        for count in (
            2**power
            for power in range(1, 11)
            if 2**power >= job.recipe.processes and job.recipe.global_batch % 2**power == 0
        ):
            on_more = dataclasses.replace(setup.recipe, processes=count)
            sharded = memory.state_memory(dataclasses.replace(setup, backend=Fsdp(args), recipe=on_more))
            if sharded.total + activations(1, True) <= capacity:
                launcher = f"(on {count} processes) " * (count != job.recipe.processes)
                batch = (
                    f"--per_device_train_batch_size 1 --gradient_accumulation_steps {job.recipe.global_batch // count}"
                )
                yield f"{launcher}--fsdp --activation_checkpointing {batch}"
                break
    if job.model.options.model_name_or_path and parameter_count(objective.model, True) == parameter_count(
        objective.model
    ):
        options["--lora_r 16"] = dataclasses.replace(
            state, gradients=state.gradients / 50, optimizer=state.optimizer / 50
        )
    for flags, needed in options.items():
        if (change := smallest_change(needed)) is not None and flags + change:
            yield (flags + change).strip()
