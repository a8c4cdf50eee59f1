"""Ending a run whose score has stopped improving."""

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.events import Event
from hf_clm.checkpoints import best, early_stop
from hf_clm.checkpoints.state import evaluated_now, evaluations, run_state
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.system import console


class PatienceCallback(TrainerCallback):
    """Acts on early_stopping_patience and early_stopping_threshold."""

    def __init__(self, args: ClmTrainingArguments) -> None:
        self.args = args
        self._is_training = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """The checkpoint may be the one that the run ended with, and the patience may have been changed since."""
        self._is_training = True
        run_state(state).pop("stopped_early_at", None)
        self._stop_if_due(state, control)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if not self._is_training:
            return
        self._stop_if_due(state, control)
        metric = best.metric_name(args)
        # Trainer has found the metric among what an earlier `evaluate` returned.
        if state.best_metric is not None and not any(metric in log for log in evaluations(state)):
            console.note(
                f"early_stopping_patience cannot stop this run, since {metric} is never logged. "
                "Have your `evaluate` pass it to `self.log`."
            )

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        """A subclass's `evaluate` may log the metric after on_evaluate."""
        if self._is_training and best.metric_name(args) in Event(kwargs).logs:
            self._stop_if_due(state, control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """Trainer ends the epoch after a stop, and under the epoch strategy it would evaluate once more."""
        if "stopped_early_at" in run_state(state) and evaluated_now(state):
            control.should_evaluate = False

    def close(self) -> None:
        self._is_training = False

    def _stop_if_due(self, state: TrainerState, control: TrainerControl) -> None:
        if state.global_step < state.max_steps and early_stop.is_out_of_patience(self.args, state):
            run_state(state)["stopped_early_at"] = state.global_step
            control.should_training_stop = True
