"""The learning rate of each step: setting it, logging it, and recording it for the model card."""

from typing import Unpack

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm import schedule
from hf_clm.callbacks.events import Event, LogEvent
from hf_clm.checkpoints.optimizer_record import announce_jump, record_step
from hf_clm.checkpoints.state import run_state
from hf_clm.config.args_file import to_json_value
from hf_clm.optim.description import Forecast
from hf_clm.optim.wrappers import inner_optimizer, inner_scheduler


class LearningRateCallback(TrainerCallback):
    def __init__(self) -> None:
        self.rate: float | None = None  # of the latest step
        # Where the user passed the object, the settings do not describe it.
        self.optimizer_was_given = False
        self.scheduler_was_given = False

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Unpack[Event]
    ) -> None:
        self.optimizer_was_given = event["optimizer"] is not None
        self.scheduler_was_given = event["lr_scheduler"] is not None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Unpack[Event]
    ) -> None:
        if 0 < state.global_step < state.max_steps:
            optimizer, scheduler = inner_optimizer(event["optimizer"]), inner_scheduler(event["lr_scheduler"])
            if jump := announce_jump(Forecast(optimizer, scheduler, state.global_step), state):
                run_state(state).setdefault("rate_jumps", []).append(jump)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Unpack[Event]
    ) -> None:
        optimizer, scheduler = inner_optimizer(event["optimizer"]), inner_scheduler(event["lr_scheduler"])
        schedule.align(scheduler, state.global_step)
        schedule.reach_each_layer(optimizer)
        self.rate = float(optimizer.param_groups[0]["lr"])
        record_step(
            state,
            optimizer,
            scheduler,
            schedule_setting=None if self.scheduler_was_given else to_json_value(args.lr_scheduler_type),
            decayed="some parameters" if self.optimizer_was_given else "matrices",
        )

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Unpack[LogEvent]
    ) -> None:
        """Where DeepSpeed owns the schedule, Trainer would log the next step's rate."""
        if "loss" in event["logs"] and self.rate is not None:
            event["logs"]["learning_rate"] = state.log_history[-1]["learning_rate"] = self.rate
