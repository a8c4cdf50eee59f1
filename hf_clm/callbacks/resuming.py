"""Restoring from a checkpoint what Trainer does not, or restores wrongly."""

from collections.abc import Sequence
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm import schedule
from hf_clm.callbacks.events import Event
from hf_clm.callbacks.user_callbacks import restore_states
from hf_clm.checkpoints import best
from hf_clm.checkpoints.catalog import Checkpoint
from hf_clm.checkpoints.history import History
from hf_clm.checkpoints.snapshot import restore_device_random_state
from hf_clm.checkpoints.state import run_state
from hf_clm.data.sampling.stream import Stream
from hf_clm.optim.own_settings import OwnSettings
from hf_clm.optim.wrappers import inner_scheduler
from hf_clm.system.device import device_at


class ResumingCallback(TrainerCallback):
    """It must come first, so that every other callback begins on the restored run.

    With `keeps_stored_rate`, the optimizer is the user's own, and `learning_rate` says nothing about it.
    """

    def __init__(
        self,
        checkpoint: Path | None,
        callbacks: Sequence[TrainerCallback],
        dataset: object,
        *,
        history: History,
        keeps_stored_rate: bool,
    ) -> None:
        self.checkpoint = checkpoint
        self.callbacks = callbacks
        self.dataset = dataset
        self.history = history
        self.keeps_stored_rate = keeps_stored_rate
        self._has_stepped = False
        self._own_settings: OwnSettings | None = None

    def before_state_loads(self, optimizer: object, scheduler: object) -> None:
        """Under DeepSpeed this is called twice, and the second time with the objects that will train."""
        if self.checkpoint is None or not Checkpoint.at(self.checkpoint).is_branch_point:
            return
        if self._own_settings is not None:
            self._own_settings.release()
        self._own_settings = OwnSettings(optimizer, scheduler)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self.checkpoint is None:
            return
        # The checkpoint has brought an earlier start's intervals for logging, evaluating and saving.
        state.compute_steps(args, state.max_steps)
        self.history.restore(state, self.checkpoint)
        if state.global_step == 0:
            return
        restore_states(self.callbacks, state)
        best.relocate(state, self.checkpoint)
        if self._own_settings is not None:
            self._own_settings.put_back(state.global_step)
        else:
            schedule.restart(
                inner_scheduler(Event(kwargs).scheduler),
                learning_rate=None if self.keeps_stored_rate else args.learning_rate,
                stored_rate=Checkpoint.at(self.checkpoint).identity.get("learning_rate"),
            )
        position = run_state(state).get("stream")
        if position and isinstance(self.dataset, Stream):
            self.dataset.restore(position)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """Trainer has just restored the random state of the host and of a CUDA device, but of no other device."""
        if self.checkpoint is not None and not self._has_stepped:
            restore_device_random_state(device_at(args.device), self.checkpoint)
        self._has_stepped = True
