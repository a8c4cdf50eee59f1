"""The learning rate of each step: setting it, logging it, and recording it for the model card."""

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm import schedule
from hf_clm.callbacks.events import Event, add_to_log
from hf_clm.checkpoints.optimizer_record import announce_jump, record_step
from hf_clm.checkpoints.state import run_state, steps_of_trunk
from hf_clm.config.args_file import to_json_value
from hf_clm.optim import embedding_rate
from hf_clm.optim.description import Forecast
from hf_clm.optim.wrappers import inner_optimizer, inner_scheduler


class LearningRateCallback(TrainerCallback):
    def __init__(self) -> None:
        self.latest_rate: float | None = None
        # Where the user passed the object, the settings do not describe it.
        self.optimizer_was_given = False
        self.scheduler_was_given = False

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        event = Event(kwargs)
        self.optimizer_was_given = event.optimizer is not None
        self.scheduler_was_given = event.scheduler is not None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        event = Event(kwargs)
        embedding_rate.note_if_idle(inner_optimizer(event.optimizer), args)
        resumes_with_steps_left = 0 < state.global_step < state.max_steps
        if resumes_with_steps_left:
            forecast = Forecast(inner_optimizer(event.optimizer), inner_scheduler(event.scheduler), state.global_step)
            jump = announce_jump(forecast, state)
            if jump and state.global_step > steps_of_trunk(state):  # A branch's card shows both schedules.
                run_state(state).setdefault("rate_jumps", []).append(jump)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        event = Event(kwargs)
        optimizer = inner_optimizer(event.optimizer)
        scheduler = inner_scheduler(event.scheduler)
        schedule.align(scheduler, state.global_step)
        schedule.reach_each_layer(optimizer)
        self.latest_rate = float(optimizer.param_groups[0]["lr"])
        record_step(
            state,
            optimizer,
            scheduler,
            schedule_setting=None if self.scheduler_was_given else to_json_value(args.lr_scheduler_type),
            decayed="some parameters" if self.optimizer_was_given else "matrices",
        )

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        """Where DeepSpeed owns the schedule, Trainer would log the next step's rate."""
        logs = Event(kwargs).logs
        if "loss" in logs and self.latest_rate is not None:
            add_to_log(logs, state.log_history, {"learning_rate": self.latest_rate})
