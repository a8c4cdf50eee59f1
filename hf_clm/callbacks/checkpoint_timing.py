"""When to checkpoint, beyond Trainer's own strategies."""

import time

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.events import Event
from hf_clm.checkpoints import best
from hf_clm.checkpoints.saver import Saver
from hf_clm.system import ranks


class CheckpointTimingCallback(TrainerCallback):
    """Asks for a checkpoint at each epoch's end, at the run's end and every `minutes`, and reports a failed write."""

    def __init__(self, saver: Saver, *, minutes: float, enabled: bool) -> None:
        self.saver = saver
        self.minutes = minutes
        self.enabled = enabled
        self.last_saved = time.monotonic()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.last_saved = time.monotonic()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self.last_saved = time.monotonic()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        has_timer = self.enabled and self.minutes > 0
        is_due = has_timer and time.monotonic() - self.last_saved >= 60 * self.minutes
        is_due_anywhere, has_failed_anywhere = ranks.largest(int(is_due), int(self.saver.failed()))
        if has_failed_anywhere:
            self.saver.wait()  # This raises the error on every rank.
        self._ask(control, wanted=bool(is_due_anywhere))

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        # Trainer calls on_save whenever a save is asked for, so one that would add nothing is not asked for.
        has_news = control.should_log or control.should_evaluate or not self.saver.has_saved(state)
        self._ask(control, wanted=self.enabled and has_news)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """The best model can be loaded only from a checkpoint, and Trainer may not save at every evaluation."""
        if not args.load_best_model_at_end or state.global_step == 0 or control.should_save:
            return
        score = Event(kwargs).metrics.get(best.metric_name(args))
        if score is not None and best.is_better(args, score, state.best_metric):
            self._ask(control, wanted=True)

    def _ask(self, control: TrainerControl, *, wanted: bool) -> None:
        self.saver.trainer_has_asked = control.should_save
        self.saver.is_automatic = wanted and not control.should_save
        if wanted:
            control.should_save = True
