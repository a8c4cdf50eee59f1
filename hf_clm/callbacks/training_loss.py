"""The training loss in the logs."""

import math
from collections.abc import Collection

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.events import Event, add_to_log
from hf_clm.checkpoints.state import run_state
from hf_clm.data.sampling.loader import StepLoader
from hf_clm.evaluation.step_loss import StepLoss


class TrainingLossCallback(TrainerCallback):
    """Logs the mean over the tokens since the last log, where Trainer would log the mean over the steps.

    A loss that the user computes is logged as Trainer logs it. In both cases an omitted step, which has no data and so
    a loss of 0, is left out of the mean. A mixture also logs the loss and the tokens of each source.
    """

    def __init__(self, step_loss: StepLoss, omitted_steps: Collection[int]) -> None:
        self.step_loss = step_loss
        self.omitted_steps = omitted_steps
        self.began_after = 0
        self.last_logged = 0
        self._is_in_step = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.began_after = state.global_step
        self.last_logged = state.global_step
        loader = kwargs.get("train_dataloader")
        self.step_loss.begin(state, loader if isinstance(loader, StepLoader) else None)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._is_in_step = True

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._is_in_step = False

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        logs = Event(kwargs).logs
        corrected = {}
        # A user's step may log a "loss" of its own, perhaps on one rank alone, which must not wait for the others.
        if "loss" in logs and not self._is_in_step and state.global_step > self.last_logged:
            self.step_loss.add_up(state)
            if self.step_loss.extensions.training_loss:
                corrected["loss"] = self._over_steps_with_data(logs["loss"], self.last_logged, state.global_step)
            elif self._had_data_without_target(state):  # Their mean is not defined, and NaN would look like divergence.
                del logs["loss"], state.log_history[-1]["loss"]
            else:
                corrected["loss"] = self.step_loss.take_mean(state)
            if self.step_loss.by_source:
                corrected |= self.step_loss.by_source.take_figures(run_state(state))
            self.last_logged = state.global_step
        if "train_loss" in logs:  # the mean over this whole start, which Trainer logs when it ends
            corrected["train_loss"] = self._over_steps_with_data(
                logs["train_loss"], self.began_after, state.global_step
            )
        add_to_log(logs, state.log_history, corrected)

    def _had_data_without_target(self, state: TrainerState) -> bool:
        steps = range(self.last_logged + 1, state.global_step + 1)
        return not run_state(state)["loss_count"] and any(step not in self.omitted_steps for step in steps)

    def _over_steps_with_data(self, mean: float, after: int, until: int) -> float:
        steps = until - after
        with_data = steps - sum(after < step <= until for step in self.omitted_steps)
        return mean * (steps / with_data) if with_data else math.nan
