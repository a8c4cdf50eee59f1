"""Restoring from a checkpoint what Trainer does not, or restores wrongly."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm import schedule
from hf_clm.callbacks.events import Event
from hf_clm.callbacks.user_callbacks import restore_states
from hf_clm.checkpoints import best
from hf_clm.checkpoints.catalog import Checkpoint
from hf_clm.checkpoints.snapshot import restore_device_random_state
from hf_clm.checkpoints.state import run_state
from hf_clm.data.sampling.stream import Stream
from hf_clm.system.device import device_at


class ResumingCallback(TrainerCallback):
    """It must come first, so that every other callback begins on the restored run.

    With `keeps_stored_rate`, the optimizer is the user's own, and `learning_rate` says nothing about it.
    """

    def __init__(
        self, checkpoint: Path | None, callbacks: Sequence[TrainerCallback], dataset: object, *, keeps_stored_rate: bool
    ) -> None:
        self.checkpoint = checkpoint
        self.callbacks = callbacks
        self.dataset = dataset
        self.keeps_stored_rate = keeps_stored_rate
        self.has_stepped = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Unpack[Event]
    ) -> None:
        if self.checkpoint is None:
            return
        state.compute_steps(args, state.max_steps)  # the checkpoint has brought the intervals of an earlier start
        if not state.global_step:
            return
        restore_states(self.callbacks, state)
        best.relocate(state, self.checkpoint)
        stored_rate = Checkpoint.at(self.checkpoint).manifest.get("identity", {}).get("learning_rate")
        rate = None if self.keeps_stored_rate else args.learning_rate
        schedule.restart(event["lr_scheduler"], rate, stored_rate)
        position = run_state(state).get("stream")
        if position and isinstance(self.dataset, Stream):
            self.dataset.restore(position)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Unpack[Event]
    ) -> None:
        """Trainer has just restored the random state of the host, and of any CUDA device."""
        if self.checkpoint is not None and not self.has_stepped:
            restore_device_random_state(device_at(args.device), self.checkpoint)
        self.has_stepped = True
