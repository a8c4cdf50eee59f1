"""Running a step in the largest passes that fit: micro-batches are merged on a GPU, and split where memory is short."""

import dataclasses
import os

from hf_clm.speed import memory, micro_batches
from hf_clm.speed.micro_batches import MicroBatchPlan
from hf_clm.speed.objective import Objective
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.system import console, internals, ranks


class MicroBatchSize(SpeedUp):
    name = "sizing the passes"
    why_idle = "the model did not turn activation checkpointing on"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        return True  # a run must fit whatever `fast` says

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        stored = None if setup.extensions.micro_batch_reader else setup.stored_plan
        own = stored or _choose(tuning.objective, setup)
        return dataclasses.replace(tuning, micro_batch_plan=micro_batches.most_cautious(ranks.gather(own)))

    def label(self, tuning: Tuning, setup: Setup) -> str:
        chosen, micro_batch, words = tuning.micro_batch_plan, setup.recipe.micro_batch, []
        if chosen.size != micro_batch:
            verb = "merged" if chosen.size > micro_batch else "split"
            words.append(f"micro-batches of {micro_batch} {verb} into passes of {chosen.size}")
        if chosen.recompute and not setup.recomputes:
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
        return checkpoints or not tuning.micro_batch_plan.recompute


def _choose(objective: Objective, setup: Setup) -> MicroBatchPlan:
    capacity = setup.device.capacity(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    chosen = _choose_size(objective, setup, capacity)
    if not setup.backend.can_defer_reduction or chosen.size == setup.share:
        return chosen
    if setup.backend.reduces_each_pass:
        return dataclasses.replace(chosen, shard_gradients=True)
    # Holding whole gradients saves a reduction for each pass, but a larger pass saves more, so that was chosen first.
    needed = memory.estimate(objective, setup, chosen).total
    return dataclasses.replace(
        chosen, shard_gradients=capacity is not None and needed > micro_batches.HEADROOM * capacity
    )


def _choose_size(objective: Objective, setup: Setup, capacity: float | None) -> MicroBatchPlan:
    args, length = setup.args, setup.workload.length
    micro_batch, recompute = setup.recipe.micro_batch, setup.recomputes
    if reader := setup.extensions.micro_batch_reader:
        merges_by_itself = (
            setup.device.merges_micro_batches and setup.share > micro_batch and args.merge_micro_batches == "auto"
        )
        if args.fast and (merges_by_itself or args.merge_micro_batches not in ("auto", 1)):
            console.note(f"merging micro-batches is off: {reader} gets them as you set them.")
        return MicroBatchPlan(micro_batch, recompute)
    if args.fast and args.merge_micro_batches != "auto":
        asked, accumulation = int(args.merge_micro_batches), setup.recipe.accumulation
        merged = max(n for n in micro_batches.divisors(accumulation) if n <= asked)
        if merged != asked:
            console.note(f"merging {merged} micro-batches, not {asked}, since a step has {accumulation}.")
        return MicroBatchPlan(micro_batch * merged, recompute)
    # An auxiliary loss is a statistic of the whole micro-batch, so another cut would change it.
    if not args.fast or objective.auxiliary or capacity is None:
        return MicroBatchPlan(micro_batch, recompute)
    room = max(0, capacity - memory.state_memory(setup).total) * micro_batches.HEADROOM
    # NEFTune's noise follows the micro-batch's longest row.
    merge = setup.device.merges_micro_batches and setup.share > micro_batch and not args.neftune_noise_alpha
    if not merge and memory.rough_activation_memory(objective, setup, micro_batch, recompute) < room:
        return MicroBatchPlan(micro_batch, recompute)

    def needed(rows: int, recomputing: bool) -> float:
        return memory.activation_memory(objective, setup, rows, recomputing)

    return micro_batches.choose(micro_batch, setup.share, length, room, needed, merge, recompute)
