"""When to checkpoint, beyond Trainer's own strategies."""

import time
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.checkpoints import best
from hf_clm.checkpoints.saver import Saver
from hf_clm.system import ranks


class CheckpointTimingCallback(TrainerCallback):
    """Asks for a checkpoint at each epoch's end, at the run's end and every `minutes`, and reports a failed write."""

    def __init__(self, saver: Saver, minutes: float, enabled: bool = True) -> None:
        self.saver, self.minutes, self.enabled = saver, minutes, enabled

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.last = time.monotonic()

    on_train_begin = on_save

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        due = self.enabled and 0 < self.minutes * 60 <= time.monotonic() - self.last
        any_due, failed = ranks.largest(int(due), int(self.saver.failed()))
        if failed:
            self.saver.wait()
        self._ask(state, control, bool(any_due))

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._ask(state, control, self.enabled)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """The best model can be loaded only from a checkpoint, and Trainer may not save at every evaluation."""
        score = kwargs["metrics"].get(best.metric_name(args))
        wanted = args.load_best_model_at_end and state.global_step > 0 and not control.should_save
        if wanted and score is not None and best.is_better(args, score, state.best_metric):
            self._ask(state, control, True)

    @staticmethod
    def _ask(state: TrainerState, control: TrainerControl, wanted: bool) -> None:
        state.save_is_ours = wanted and not control.should_save
        control.should_save |= wanted
