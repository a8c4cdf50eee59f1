"""Tokens seen, tokens per second and MFU, added to each training log."""

import time
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.checkpoints.state import finished_epoch, run_state, stopped_by, tokens_seen
from hf_clm.model.anatomy import flops_per_token
from hf_clm.system.device import device_at


class ThroughputCallback(TrainerCallback):
    """Time spent on evaluating and saving is left out. Put it ahead of the callbacks that should see its figures."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if "tokens" not in run_state(state) and args.include_num_input_tokens_seen == "no":
            args.include_num_input_tokens_seen = "non_padding"  # a stock Trainer counts only when asked
        self.tokens, self.step, self.seconds, self.since = (
            tokens_seen(state),
            state.global_step,
            0.0,
            time.perf_counter(),
        )

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if finished_epoch(state):  # an export may come between here and the log
            device_at(args.device).synchronize()
        self._count_time()
        if state.global_step >= state.max_steps and args.logging_strategy != "no":
            control.should_log = True  # so that the last steps, or all of a short run, are logged too

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if control.should_training_stop and not stopped_by(state) and args.logging_strategy != "no":
            control.should_log = True  # the last steps of a run that a callback has ended

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "loss" not in logs:
            return
        device = device_at(args.device)
        if not device.is_cpu and not finished_epoch(state):  # the device may only now have finished the steps
            self._count_time()
        tokens, steps = tokens_seen(state) - self.tokens, state.global_step - self.step
        figures = {"tokens": tokens_seen(state), "tokens_per_second": round(tokens / max(self.seconds, 1e-9), 1)}
        if peak := device.peak_flops:
            length = tokens // max(
                1, steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            )
            figures["mfu"] = (
                figures["tokens_per_second"] * flops_per_token(kwargs["model"], length) / peak / args.world_size
            )
        logs.update(figures)
        state.log_history[-1].update(figures)
        self.tokens, self.step, self.seconds, self.since = (
            tokens_seen(state),
            state.global_step,
            0.0,
            time.perf_counter(),
        )

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.since = time.perf_counter()

    on_evaluate = on_epoch_begin = on_save

    def _count_time(self) -> None:
        now = time.perf_counter()
        self.seconds, self.since = self.seconds + now - self.since, now
