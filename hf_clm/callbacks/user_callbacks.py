"""What users' callbacks need from us: evaluations that early stopping can count, and their state back on resume."""

import inspect
import math
from collections.abc import Sequence

from transformers import EarlyStoppingCallback, IntervalStrategy, TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState

from hf_clm.checkpoints.state import states_by_class
from hf_clm.config.recipe import Recipe
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.data.sampling.workload import Workload
from hf_clm.errors import UserError
from hf_clm.system import console
from hf_clm.system.types import JsonObject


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
        args.eval_strategy = IntervalStrategy.STEPS
        args.eval_steps = workload.order.steps_per_epoch
        args.eval_delay *= workload.order.steps_per_epoch  # Trainer reads it in the strategy's unit.
    if args.metric_for_best_model is None:
        args.metric_for_best_model = "loss"
        args.greater_is_better = False


def check_patience(args: ClmTrainingArguments, recipe: Recipe, workload: Workload, *, evaluates: bool) -> None:
    """early_stopping_patience needs evaluations during the run."""
    if args.early_stopping_patience is None or not workload.steps:
        return
    if not evaluates:
        raise UserError(
            "early_stopping_patience needs evaluations, and this run has none. "
            "Give a validation_file or eval_tasks and leave evaluation on, or remove it."
        )
    if args.eval_strategy == IntervalStrategy.STEPS:
        steps = args.eval_steps or args.logging_steps
        interval = math.ceil(steps * workload.steps) if 0 < steps < 1 else steps
    elif workload.order and (recipe.evaluates_each_epoch or args.eval_strategy == IntervalStrategy.EPOCH):
        interval = workload.order.steps_per_epoch
    else:
        raise UserError("early_stopping_patience cannot stop a run that evaluates only at its end. Set eval_steps.")
    # The first evaluation only sets the score to beat.
    if (args.early_stopping_patience + 1) * interval >= workload.steps:
        console.note(
            f"early_stopping_patience {args.early_stopping_patience} cannot run out in {workload.steps:,} steps with "
            f"an evaluation every {interval:,.0f}. Lower it, or eval_steps."
        )


def restore_states(callbacks: Sequence[TrainerCallback], state: TrainerState) -> None:
    """Give each stateful callback the attributes that the checkpoint holds for it.

    Trainer's own restoring is off by default, and swaps the user's object for one made from the stored arguments.
    Here the object stays, and so does an argument that the user has changed, such as a longer patience.
    """
    stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
    for class_name, stored in states_by_class(state).items():
        namesakes = [callback for callback in stateful if type(callback).__name__ == class_name]
        # Trainer stores a list only where several callbacks are of one class.
        stored_states = stored if isinstance(stored, list) else [stored]
        for callback, stored_state in zip(namesakes, stored_states, strict=False):
            for name, value in _attributes_in(stored_state, type(callback)).items():
                setattr(callback, name, value)


def _attributes_in(stored_state: JsonObject, callback_class: type[ExportableState]) -> JsonObject:
    trainers_reader = inspect.getattr_static(ExportableState, "from_state")
    has_own_format = inspect.getattr_static(callback_class, "from_state") is not trainers_reader
    if has_own_format:
        return vars(callback_class.from_state(stored_state))
    return stored_state.get("attributes", {})
