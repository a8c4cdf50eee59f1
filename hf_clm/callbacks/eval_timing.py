"""When to evaluate, beyond Trainer's own strategies."""

from transformers import IntervalStrategy, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.checkpoints.state import evaluated_now, finished_epoch, steps_of_trunk


class EvalTimingCallback(TrainerCallback):
    """Evaluates at the end and, with `each_epoch`, after each whole epoch. A resume makes up a missed one."""

    def __init__(self, each_epoch: bool) -> None:
        self.each_epoch = each_epoch

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if state.global_step > steps_of_trunk(state):
            was_due = _is_due_by_trainers_strategy(args, state) or self._is_due(args, state)
            args.eval_on_start = was_due and not evaluated_now(state)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        # Under the epoch strategy Trainer evaluates next in any case.
        if args.eval_strategy != IntervalStrategy.EPOCH and self._is_due(args, state):
            control.should_evaluate = True

    def _is_due(self, args: TrainingArguments, state: TrainerState) -> bool:
        if state.global_step >= state.max_steps:
            return True
        # `allow_early_stopping` may have restated our timing as one of Trainer's strategies, which then rules.
        if not self.each_epoch or args.eval_strategy != IntervalStrategy.NO:
            return False
        epoch = finished_epoch(state)
        return epoch is not None and epoch >= args.eval_delay


def _is_due_by_trainers_strategy(args: TrainingArguments, state: TrainerState) -> bool:
    if args.eval_strategy == IntervalStrategy.STEPS:
        return state.global_step % state.eval_steps == 0
    if args.eval_strategy == IntervalStrategy.EPOCH:
        return finished_epoch(state) is not None
    return False
