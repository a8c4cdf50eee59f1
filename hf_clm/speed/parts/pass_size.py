"""Running a step in the largest passes that fit: micro-batches are merged on a GPU, and split where memory is short."""

import dataclasses
import os

from hf_clm.speed import memory, passes
from hf_clm.speed.objective import Objective
from hf_clm.speed.passes import Passes
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.system import console, internals, ranks


class PassSize(SpeedUp):
    name = "sizing the passes"
    why_idle = "the model did not turn activation checkpointing on"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        return True  # a run must fit whatever `fast` says

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        own = setup.stored_passes or _choose(tuning.objective, setup)
        return dataclasses.replace(tuning, passes=passes.most_cautious(ranks.gather(own)))

    def label(self, tuning: Tuning, setup: Setup) -> str:
        chosen, micro_batch, words = tuning.passes, setup.args.per_device_train_batch_size, []
        if chosen.size != micro_batch:
            verb = "merged" if chosen.size > micro_batch else "split"
            words.append(f"micro-batches of {micro_batch} {verb} into passes of {chosen.size}")
        if chosen.recompute and not setup.args.recomputes:
            words.append("activation checkpointing, to fit")
        if chosen.shard_gradients and chosen.size < setup.share:
            words.append("gradients sharded after each pass")
        return ", ".join(words)

    def ran(self, tuning: Tuning, reported: set[str]) -> bool:
        # The loader takes its size from the same decision, so only the checkpointing can be missing.
        modules = tuning.objective.model.modules()
        checkpoints = any(
            getattr(m, "gradient_checkpointing", False) or internals.is_checkpoint_wrapper(m) for m in modules
        )
        return checkpoints or not tuning.passes.recompute


def _choose(objective: Objective, setup: Setup) -> Passes:
    capacity = setup.device.capacity(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    chosen = _choose_size(objective, setup, capacity)
    if setup.args.backend != "FSDP2" or chosen.size == setup.share:
        return chosen
    if setup.args.reduces_each_pass:
        return dataclasses.replace(chosen, shard_gradients=True)
    # Holding whole gradients saves a reduction for each pass, but a larger pass saves more, so that was chosen first.
    needed = memory.estimate(objective, setup.args, setup.work.length, chosen).total
    return dataclasses.replace(chosen, shard_gradients=capacity is not None and needed > passes.HEADROOM * capacity)


def _choose_size(objective: Objective, setup: Setup, capacity: float | None) -> Passes:
    args, length = setup.args, setup.work.length
    micro_batch, recompute = args.per_device_train_batch_size, args.recomputes
    if args.fast and args.merge_micro_batches != "auto":
        asked, accumulation = int(args.merge_micro_batches), args.gradient_accumulation_steps
        merged = max(n for n in passes.divisors(accumulation) if n <= asked)
        if merged != asked:
            console.note(f"merging {merged} micro-batches, not {asked}, since a step has {accumulation}.")
        return Passes(micro_batch * merged, recompute)
    # An auxiliary loss is a statistic of the whole micro-batch, so another cut would change it.
    if not args.fast or objective.auxiliary or capacity is None:
        return Passes(micro_batch, recompute)
    room = max(0, capacity - memory.state_memory(objective.model, args).total) * passes.HEADROOM
    # NEFTune's noise follows the micro-batch's longest row.
    merge = setup.device.merges_passes and setup.share > micro_batch and not args.neftune_noise_alpha
    if not merge and memory.rough_activation_memory(objective, args, micro_batch, length, recompute) < room:
        return Passes(micro_batch, recompute)

    def needed(rows: int, recomputing: bool) -> float:
        return memory.activation_memory(objective, args, rows, length, recomputing)

    return passes.choose(micro_batch, setup.share, length, room, needed, merge, recompute)
