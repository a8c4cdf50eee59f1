"""How a ClmTrainer starts, saves and ends."""

from pathlib import Path
from typing import Any

from transformers import Trainer

from . import schedule
from .callbacks.epoch_export import current_card
from .checkpoints import catalog, hub
from .checkpoints.exports import export
from .checkpoints.snapshot import restore_device_random_state
from .checkpoints.state import final_scores, remembered, stopped_by
from .data.stream import Stream
from .errors import UserError, first_line
from .loss_meter import LossMeter
from .model.anatomy import language_model
from .speed import buckets


class Lifecycle(Trainer):
    """A part of ClmTrainer, whose constructor sets the attributes that it reads."""

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True and (whole := catalog.newest_whole(Path(self.args.output_dir))):
            checkpoint = whole.path
        named = isinstance(checkpoint, str | Path)
        self.resumed_at = catalog.Checkpoint.at(Path(checkpoint)).step if named else 0
        try:
            return super().train(str(checkpoint) if named else checkpoint, *arguments, **options)
        finally:
            self.close()

    def before_first_step(self) -> None:
        self.state.compute_steps(self.args, self.work.steps)  # a checkpoint brings the intervals of its own start
        self.meter = LossMeter(remembered(self.state), self.args.hardware)
        buckets.settle(self.model_wrapped, self.tuning.objective)
        if self.state.global_step:
            schedule.restart(self.lr_scheduler, self.args.learning_rate)
        if isinstance(self.train_dataset, Stream) and (position := remembered(self.state).get("stream")):
            self.train_dataset.restore(position)

    def after_random_state_loaded(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            restore_device_random_state(self.args.hardware, Path(checkpoint))

    def save_checkpoint(self) -> None:
        self.meter.settle()
        self.store_flos()
        if isinstance(self.train_dataset, Stream):
            samples_done = self.state.global_step * self.args.global_batch
            remembered(self.state)["stream"] = self.train_dataset.position(samples_done)
        self.saver.save(self)

    def after_last_step(self) -> None:
        self.saver.wait()
        if stopped_by(self.state):  # or Trainer would load the best model, and may delete the checkpoint to resume from
            self.state.best_model_checkpoint = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        args, state = self.args, self.state
        export(
            Path(output_dir or args.output_dir),
            self.model,
            self.processing_class,
            here=args.should_save,
            card=current_card(self.model, args, state, self.facts.ledger, False, final_scores(args, state)),
            facts={"step": state.global_step},
            dtype=self.export_dtype,
            final=True,
        )
        if args.push_to_hub and not _internal_call:
            self.push_to_hub()

    def init_hf_repo(self, *arguments: Any, **options: Any) -> None:
        try:
            super().init_hf_repo(*arguments, **options)
        except Exception as error:  # the hub's client has many kinds
            raise UserError(
                f"push_to_hub: cannot create the repository: {first_line(error)}. "
                "Check hub_model_id and the connection, and run `hf auth login`."
            ) from error

    def push_to_hub(self, commit_message: str = "End of training", blocking: bool = True, **options: Any) -> Any:
        if self.hub_model_id is None:
            self.init_hf_repo(options.get("token"), options.get("private"))
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        options = {key: options[key] for key in ("token", "revision") if options.get(key)}
        folder = Path(self.args.output_dir)
        return hub.push(folder, self.hub_model_id, self.args, commit_message, run_as_future=not blocking, **options)

    def close(self) -> None:
        """Finish the checkpoint in flight, end the trackers' runs, and give the model back its cache setting."""
        try:
            self.saver.wait_here()
        finally:
            self.saver.release()
            self.model.config.use_cache = language_model(self.model).cached_before_training
            for callback in self.callback_handler.callbacks:
                getattr(callback, "close", lambda: None)()
