"""When to evaluate, beyond Trainer's own strategies."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.checkpoints.state import evaluated_now, finished_epoch


class EvalTimingCallback(TrainerCallback):
    """Evaluates at the end and, with `each_epoch`, after each whole epoch. A resume makes up a missed one."""

    def __init__(self, each_epoch: bool) -> None:
        self.each_epoch = each_epoch

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.global_step:
            by_steps = args.eval_strategy == "steps" and state.global_step % state.eval_steps == 0
            by_epoch = args.eval_strategy == "epoch" and bool(finished_epoch(state))
            args.eval_on_start = (by_steps or by_epoch or self._due(args, state)) and not evaluated_now(state)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        # Under the epoch strategy Trainer evaluates next in any case.
        control.should_evaluate |= args.eval_strategy != "epoch" and self._due(args, state)

    def _due(self, args: TrainingArguments, state: TrainerState) -> bool:
        if state.global_step >= state.max_steps:
            return True
        # For EarlyStoppingCallback our timing may since have been stated as one of Trainer's strategies.
        if not self.each_epoch or args.eval_strategy != "no":
            return False
        epoch = finished_epoch(state)
        return epoch is not None and epoch >= args.eval_delay
