"""What to do when training raises: roll back past a spike, or cut the passes after running out of memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

from hf_clm.callbacks.spike_guard import Spike
from hf_clm.checkpoints import retention
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.data.sampling.workload import Workload
from hf_clm.errors import RunError, UserError
from hf_clm.job.job import Job
from hf_clm.speed import passes
from hf_clm.system import console, ranks

_NEARBY_STEPS = 20


def _batch_settings(args: ClmTrainingArguments) -> list[Any]:
    keys = (
        "per_device_train_batch_size",
        "gradient_accumulation_steps",
        "merge_micro_batches",
        "fast",
        "activation_checkpointing",
    )
    return [*(getattr(args, key) for key in keys), args.hardware.kind]


def stored_passes(folder: RunFolder, args: ClmTrainingArguments) -> passes.Passes | None:
    """The same cut gives the same dropout draws. It holds until the user changes the batch settings."""
    record = folder.read("passes.json")
    own = None
    if record.get("settings") == _batch_settings(args):
        own = passes.Passes(record["size"], record["recompute"], record.get("shard_gradients", False))
    known = [cut for cut in ranks.gather(own) if cut]  # nodes may not share the folder
    return passes.most_cautious(known) if known else None


def store_passes(folder: RunFolder, args: ClmTrainingArguments, cut: passes.Passes) -> None:
    folder.update("passes.json", settings=_batch_settings(args), **dataclasses.asdict(cut))


def after_out_of_memory(folder: RunFolder, args: ClmTrainingArguments, cut: passes.Passes, may_split: bool) -> None:
    """Record a smaller pass. Raises where this process cannot go on with it. `args` are as the user gave them."""
    micro = args.per_device_train_batch_size
    may_split = may_split and args.fast and args.merge_micro_batches == "auto"
    share = micro * args.gradient_accumulation_steps
    if args.backend == "FSDP2" and cut.size < share and not cut.shard_gradients:
        smaller: passes.Passes | None = cut  # whole gradients go first
    else:
        smaller = passes.smaller(cut, share, may_split, micro)
    if smaller is None:
        raise RunError(
            f"out of memory with passes of {console.plural(cut.size, 'sample')}. These help: "
            "a lower --per_device_train_batch_size with "
            "a higher --gradient_accumulation_steps, --activation_checkpointing, a lower --block_size or "
            "--per_device_eval_batch_size, --lora_r, or sharding with --fsdp or --deepspeed. "
            "`hf-clm check` estimates each."
        )
    smaller = dataclasses.replace(smaller, shard_gradients=args.backend == "FSDP2")
    store_passes(folder, args, smaller)
    change = f"passes of {smaller.size}" + " with activation checkpointing" * smaller.recompute
    if smaller.shard_gradients:
        change += ", sharded gradients"
    if args.processes > 1 or args.backend != "DDP":  # the other ranks are inside a collective, and cannot be told
        raise RunError(
            f"out of memory with passes of {cut.size}. Run the same command again: "
            f"it continues with {change} and the same global batch."
        )
    console.warn(
        f"out of memory with passes of {cut.size}. Going on from the last checkpoint with {change} and the same global "
        "batch."
    )


def roll_back(folder: RunFolder, spike: Spike, limit: int, work: Workload, began_at: int) -> str:
    """Set the folder to go on without the offending data, and say how. `began_at` is a named checkpoint's step."""
    record = folder.read()
    passed, count = record.get("passed_over", []), record.get("rollbacks", 0) + 1
    if count > limit:
        raise RunError(
            f"{spike}, after {console.plural(limit, 'rollback')}. The step held {work.samples_of(spike.step)}. "
            "Lower learning_rate, check that data, or raise max_rollbacks."
        )
    # A third spike in a row suggests that the harm was done in the steps before them.
    first = max(1, spike.step - _NEARBY_STEPS) if {spike.step - 1, spike.step - 2} <= set(passed) else spike.step
    target = retention.rollback_target(folder, first)
    back_to = max(began_at, target.step if target else 0)
    first = max(first, back_to + 1)  # what that checkpoint has learned cannot be taken back
    retention.roll_back(folder, back_to, passed_over=sorted({*passed, *range(first, spike.step + 1)}), rollbacks=count)
    steps = f"step {first}" if first == spike.step else f"steps {first} to {spike.step}"
    return f"{spike}. Rolling back to step {back_to:,} and passing over the data of {steps} ({count} of {limit})."


def keep_initial_weights(job: Job) -> Callable[[], None]:
    """A model from Python cannot be loaded again, so where a run may have to start over, its weights are kept."""
    model, args = job.objects.model, job.args
    if model is None:
        return lambda: None
    if args.spike_guard == "rollback" and (args.backend != "DDP" or job.options.lora_r):
        raise UserError(
            "spike_guard rollback loads the model again here, which an object does not allow. Pass its folder."
        )
    weights = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}

    def restore() -> None:
        if job.options.lora_r:
            raise RunError("the model already carries this run's adapters. Load it afresh and call train again.")
        model.load_state_dict(weights)
        model.zero_grad(set_to_none=True)

    return restore
