"""How a ClmTrainer starts, saves and ends."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import Trainer

from hf_clm import schedule
from hf_clm.callbacks.epoch_export import current_card
from hf_clm.callbacks.standard import ready_callbacks
from hf_clm.checkpoints import best, catalog, hub, resume, stock
from hf_clm.checkpoints.collisions import foreign_scratch, numbered_ahead
from hf_clm.checkpoints.exports import export
from hf_clm.checkpoints.final_model import state_of_final_model
from hf_clm.checkpoints.run_folder import FINAL, RunFolder
from hf_clm.checkpoints.snapshot import restore_device_random_state
from hf_clm.checkpoints.state import remembered, stopped_by
from hf_clm.data.sampling.stream import Stream
from hf_clm.errors import UserError, first_line
from hf_clm.evaluation.loss_meter import LossMeter
from hf_clm.speed import buckets
from hf_clm.speed.parts import clipping
from hf_clm.system import ranks


class Lifecycle(Trainer):
    """A part of ClmTrainer, whose constructor sets the attributes that it reads."""

    resumed_from: Path | None = None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        path, checkpoint = Path(self.args.output_dir), resume_from_checkpoint
        named = Path(checkpoint).rglob("*") if isinstance(checkpoint, str | Path) else ()
        self.folder = self.facts.folder or RunFolder(path, reads=dict.fromkeys(named, "resume_from_checkpoint"))
        if checkpoint is True:
            checkpoint = resume.newest_checkpoint(self.folder)
        self.resumed_from = Path(checkpoint) if isinstance(checkpoint, str | Path) else None
        self.resumed_at = catalog.Checkpoint.at(self.resumed_from).step if self.resumed_from else 0
        if self.facts.folder is None:  # otherwise the job has done this, for all that it writes
            ranks.together(self._refuse_collisions, here=self.args.should_save)
        limit = self.args.save_total_limit
        try:
            with ranks.in_step(self.args.ddp_timeout):
                return super().train(str(checkpoint) if self.resumed_from else checkpoint, *arguments, **options)
        finally:
            self.args.save_total_limit = limit
            self.close()

    def _refuse_collisions(self) -> None:
        ahead = numbered_ahead(self.folder.path, self.args, self.work, self.resumed_at)
        self.folder.refuse_collisions(["metrics.jsonl", *ahead, *foreign_scratch(self.folder.written())])

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> LRScheduler:
        """Trainer's last public step before it loads a checkpoint's optimizer state."""
        if self.is_in_train and self.resumed_from and stock.is_stock(self.resumed_from) and self.args.backend == "DDP":
            decayed_there = Trainer.get_decay_parameter_names(self, self.model)
            stock.adapt_on_load(clipping.innermost(self.optimizer), self.model, decayed_there, self.resumed_from)
        return super().create_scheduler(num_training_steps, optimizer)

    def before_first_step(self) -> None:
        ready_callbacks(self.callback_handler.callbacks, self.args, self.state, self.work)
        self.state.compute_steps(self.args, self.work.steps)  # a checkpoint brings the intervals of its own start
        self.meter = LossMeter(remembered(self.state), self.args.hardware)
        buckets.settle(self.model_wrapped, self.tuning.objective)
        if self.resumed_from and self.state.global_step:
            best.relocate(self.state, self.resumed_from)
        if self.state.global_step:
            stored = catalog.Checkpoint.at(self.resumed_from).manifest.get("identity", {}) if self.resumed_from else {}
            schedule.restart(self.lr_scheduler, self.args.learning_rate, stored.get("learning_rate"))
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
        # At a limit of 1, Trainer would now delete every checkpoint-N but the best. `train` puts the limit back.
        self.args.save_total_limit = None
        if stopped_by(self.state):  # the run will go on, so Trainer must not load the best model yet
            self.state.best_model_checkpoint = None
        elif self.args.load_best_model_at_end:
            best.verify(self.state, self.args, self.folder)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        args, state = self.args, self.state
        # The job's own export must spare the job's inputs. A later call by the user is free to replace a model of ours.
        own_folder = self.facts.folder if _internal_call and output_dir is None else None
        described = state if self.is_in_train else state_of_final_model(args, state)
        export(
            own_folder or RunFolder(Path(output_dir or args.output_dir)),
            FINAL,
            self.model,
            self.processing_class,
            here=args.should_save,
            origin=self.origin,
            card=current_card(self.model, self.origin, args, described, self.facts.ledger, False),
            facts={"step": state.global_step},
            dtype=self.export_dtype,
        )
        if args.push_to_hub and not _internal_call:
            self.push_to_hub()

    def save_state(self) -> None:
        with self._written_by_the_owner():
            super().save_state()

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        with self._written_by_the_owner("all_results.json"):
            super().save_metrics(split, metrics, combined)

    def create_model_card(self, *arguments: Any, **options: Any) -> None:
        with self._written_by_the_owner("README.md"):
            super().create_model_card(*arguments, **options)

    @contextlib.contextmanager
    def _written_by_the_owner(self, *read_first: str) -> Iterator[None]:
        """Trainer writes to a temporary folder of the same name, and RunFolder takes the files from there."""
        own = self.args.output_dir
        with tempfile.TemporaryDirectory() as temporary:
            stand_in = Path(temporary, Path(own).absolute().name)
            stand_in.mkdir(exist_ok=True)
            before = {name: Path(own, name).read_bytes() for name in read_first if Path(own, name).is_file()}
            for name, content in before.items():
                (stand_in / name).write_bytes(content)
            self.args.output_dir = str(stand_in)
            try:
                yield
            finally:
                self.args.output_dir = own
            changed = [file for file in stand_in.iterdir() if file.read_bytes() != before.get(file.name)]
            folder = RunFolder(Path(own))
            folder.refuse_collisions(file.name for file in changed)
            for file in changed:
                folder.write_text(file.name, file.read_text("utf-8"))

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
            if hasattr(self, "neftune_hook_handle"):  # or a model that trains again after an error gets noise twice
                self.neftune_hook_handle.remove()
            self.model.config.use_cache = self.origin.use_cache
            for callback in self.callback_handler.callbacks:
                getattr(callback, "close", lambda: None)()
