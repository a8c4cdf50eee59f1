"""Running a step in the largest micro-batches that fit: they are merged on a GPU, and split where memory is short."""

import dataclasses
import os

from torch import nn

from hf_clm.speed import memory, micro_batches
from hf_clm.speed.micro_batches import MicroBatchPlan
from hf_clm.speed.objective import Objective
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.system import console, internals, ranks


class MicroBatchSize(SpeedUp):
    name = "sizing the micro-batches"
    why_idle = "the model did not turn activation checkpointing on"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        return True  # Even without `fast`, the plan must say whether activations are recomputed and gradients sharded.

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        if setup.stored_plan and not setup.extensions.micro_batch_reader:
            plan_here = setup.stored_plan
        else:
            plan_here = _choose_plan(tuning.objective, setup)
        return dataclasses.replace(tuning, micro_batch_plan=micro_batches.most_cautious(ranks.gather(plan_here)))

    def label(self, tuning: Tuning, setup: Setup) -> str:
        plan = tuning.micro_batch_plan
        given_size = setup.recipe.micro_batch
        phrases = []
        if plan.size != given_size:
            verb = "merged" if plan.size > given_size else "split"
            phrases.append(f"micro-batches {verb} from {console.plural(given_size, 'sample')} to {plan.size}")
        if plan.recompute and not setup.recomputes:
            phrases.append("activation checkpointing, to fit")
        if plan.shard_gradients and plan.size < setup.share:
            phrases.append("gradients sharded after each micro-batch")
        return ", ".join(phrases)

    def ran(self, tuning: Tuning, reported: set[str]) -> bool:
        # The loader takes its size from the same decision, so only the checkpointing can be missing.
        if not tuning.micro_batch_plan.recompute:
            return True
        return any(_is_checkpointed(module) for module in tuning.objective.model.modules())


def _is_checkpointed(module: nn.Module) -> bool:
    return getattr(module, "gradient_checkpointing", False) or internals.is_checkpoint_wrapper(module)


def _choose_plan(objective: Objective, setup: Setup) -> MicroBatchPlan:
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    capacity = setup.device.capacity(ranks_here)
    plan = _choose_size(objective, setup, capacity)
    if not setup.backend.can_defer_reduction or plan.size == setup.share:
        return plan
    if setup.backend.reduces_each_pass:
        return dataclasses.replace(plan, shard_gradients=True)
    # Whole gradients save a reduction for each micro-batch. A larger size saves more, so that was chosen first.
    if capacity is not None and memory.estimate(objective, setup, plan).total > micro_batches.HEADROOM * capacity:
        return dataclasses.replace(plan, shard_gradients=True)
    return plan


def _choose_size(objective: Objective, setup: Setup, capacity: float | None) -> MicroBatchPlan:
    args = setup.args
    given = MicroBatchPlan(setup.recipe.micro_batch, recompute=setup.recomputes)
    if not args.fast:
        return given
    is_automatic = args.merge_micro_batches == "auto"
    merging_gains = setup.device.merges_micro_batches and setup.share > given.size

    if reader := setup.extensions.micro_batch_reader:
        would_merge = merging_gains if is_automatic else args.merge_micro_batches != 1
        if would_merge:
            console.note(f"merging micro-batches is off: {reader} gets them as you set them.")
        return given
    if not is_automatic:
        count = _count_to_merge(int(args.merge_micro_batches), setup.recipe.accumulation)
        return dataclasses.replace(given, size=given.size * count)
    # An auxiliary loss is a statistic of the whole micro-batch, so another size would change it.
    if objective.auxiliary or capacity is None:
        return given

    room = max(0, capacity - memory.state_memory(setup).total) * micro_batches.HEADROOM
    may_merge = merging_gains and not args.neftune_noise_alpha  # NEFTune's noise follows a micro-batch's longest row.
    # Tracing takes time, so a formula settles the clear cases.
    if not may_merge and memory.rough_activation_memory(objective, setup, given.size, recompute=given.recompute) < room:
        return given

    def bytes_needed(plan: MicroBatchPlan) -> float:
        return memory.activation_memory(objective, setup, plan.size, recompute=plan.recompute)

    return micro_batches.largest_that_fits(
        given, bytes_needed, room=room, share=setup.share, length=setup.workload.length, may_merge=may_merge
    )


def _count_to_merge(asked: int, accumulation: int) -> int:
    """As many as were asked for, or the next lower number that divides a step's."""
    count = max(divisor for divisor in micro_batches.divisors(accumulation) if divisor <= asked)
    if count != asked:
        console.note(f"merging {count} micro-batches, not {asked}, since a step has {accumulation}.")
    return count
