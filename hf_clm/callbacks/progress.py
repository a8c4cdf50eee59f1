"""The training progress bar."""

import math
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.eval_logging import number
from hf_clm.system import console
from hf_clm.system.disk import finite_or_null


class ProgressBarCallback(TrainerCallback):
    """A bar with the epoch and the loss. Each log is also a line, which stays when the bar is redrawn."""

    bar: Any = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.bar = console.progress(
            "Training", state.max_steps, disable=args.disable_tqdm, initial=state.global_step, unit="step"
        )

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if state.num_train_epochs > 1:
            self.bar.set_description(f"Epoch {math.ceil(state.epoch)}/{state.num_train_epochs}", refresh=False)
        self.bar.update()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = finite_or_null(kwargs["logs"])
        if "loss" not in logs or self.bar is None:
            return
        speed = logs.get("tokens_per_second")
        text = "no data" if speed == 0 and logs["loss"] is None else f"loss {number(logs['loss'])}"
        if speed:
            text += f", {console.count(speed)} tokens/s"
        self.bar.set_postfix_str(text, refresh=False)
        if (rate := logs.get("learning_rate")) is not None:
            text += f", learning rate {rate:.3g}"
        console.say(f"step {state.global_step:,}/{state.max_steps:,}: {text}")

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.close()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
