"""`train_loss`, the mean that Trainer logs when it ends, and that train_results.json and the trackers get."""

import math
from collections.abc import Collection

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class ClosingLossCallback(TrainerCallback):
    """Trainer counts a step without data as a loss of 0, and gives 0 for a start that had no step left to take."""

    def __init__(self, passed_over: Collection[int]) -> None:
        self.passed_over, self.first_step = passed_over, 1

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.first_step = state.global_step + 1

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **kwargs: object,
    ) -> None:
        if "train_loss" in logs:
            steps = range(self.first_step, state.global_step + 1)
            with_data = len(steps) - sum(step in steps for step in self.passed_over)
            mean = logs["train_loss"] * (len(steps) / with_data) if with_data else math.nan
            logs["train_loss"] = state.log_history[-1]["train_loss"] = mean
