"""The training progress bar."""

import math

from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.eval_logging import number
from hf_clm.callbacks.events import Event
from hf_clm.system import console
from hf_clm.system.disk import finite_or_null


class ProgressBarCallback(TrainerCallback):
    """A bar with the epoch and the loss. Each log is also a line, which stays when the bar is redrawn."""

    bar: tqdm | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.bar = console.progress(
            "Training", state.max_steps, disable=bool(args.disable_tqdm), initial=state.global_step, unit="step"
        )

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self.bar is None:
            return
        if state.num_train_epochs > 1:
            self.bar.set_description(f"Epoch {math.ceil(state.epoch)}/{state.num_train_epochs}", refresh=False)
        self.bar.update()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        logs = finite_or_null(Event(kwargs).logs)
        if "loss" not in logs or self.bar is None:
            return
        text = _loss_and_speed(logs["loss"], logs.get("tokens_per_second"))
        self.bar.set_postfix_str(text, refresh=False)
        rate = logs.get("learning_rate")
        if rate is not None:
            text += f", learning rate {rate:.3g}"
        console.say(f"step {state.global_step:,}/{state.max_steps:,}: {text}")

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.close()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def _loss_and_speed(loss: float | None, tokens_per_second: float | None) -> str:
    if loss is None and tokens_per_second == 0:  # Every step since the last log was omitted.
        return "no data"
    if not tokens_per_second:
        return f"loss {number(loss)}"
    return f"loss {number(loss)}, {console.count(tokens_per_second)} tokens/s"
