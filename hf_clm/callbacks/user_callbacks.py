"""What users' callbacks need from us: evaluations that early stopping can count, and their state back on resume."""

from collections.abc import Sequence

from transformers import EarlyStoppingCallback, IntervalStrategy, TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState

from hf_clm.config.recipe import Recipe
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.data.sampling.workload import Workload
from hf_clm.errors import UserError


def allow_early_stopping(
    callbacks: Sequence[TrainerCallback],
    args: ClmTrainingArguments,
    recipe: Recipe,
    workload: Workload,
    *,
    evaluates: bool,
) -> None:
    """EarlyStoppingCallback insists on a metric and on one of Trainer's strategies, so our timing is stated as one."""
    if not workload.steps or not any(isinstance(callback, EarlyStoppingCallback) for callback in callbacks):
        return
    if not evaluates:
        raise UserError(
            "EarlyStoppingCallback needs evaluations, and this run has none. "
            "Give evaluation data and leave evaluation on, or remove the callback."
        )
    if args.eval_strategy == IntervalStrategy.NO:
        if not recipe.evaluates_each_epoch or workload.order is None:
            raise UserError("EarlyStoppingCallback cannot stop a run that evaluates only at its end. Set eval_steps.")
        args.eval_strategy, args.eval_steps = IntervalStrategy.STEPS, workload.order.steps_per_epoch
        args.eval_delay *= workload.order.steps_per_epoch
    if args.metric_for_best_model is None:
        args.metric_for_best_model, args.greater_is_better = "loss", False


def restore_states(callbacks: Sequence[TrainerCallback], state: TrainerState) -> None:
    """Give each stateful callback the attributes that the checkpoint holds for it.

    Trainer's own restoring is off by default, and swaps the user's object for one made from the stored arguments.
    Here the object stays, and so does an argument that the user has changed, such as a longer patience.
    """
    stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
    for name, stored in state.stateful_callbacks.items():
        namesakes = [callback for callback in stateful if type(callback).__name__ == name]
        for callback, saved in zip(namesakes, stored if isinstance(stored, list) else [stored], strict=False):
            if type(callback).from_state.__func__ is ExportableState.from_state.__func__:
                attributes = saved.get("attributes", {})
            else:  # its state has a form of its own
                attributes = vars(type(callback).from_state(saved))
            for attribute, value in attributes.items():
                setattr(callback, attribute, value)
