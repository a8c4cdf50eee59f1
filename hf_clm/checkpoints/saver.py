"""Writing checkpoints in Trainer's layout: atomically, and in the background where one rank holds all the state."""

import dataclasses
import json
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import ExportableState, TrainerCallback
from transformers.training_args import ParallelMode

from hf_clm.checkpoints import atomic, catalog, hub, retention
from hf_clm.checkpoints.snapshot import Snapshot, random_state
from hf_clm.checkpoints.state import remembered, stopped_by
from hf_clm.model.export import weights_saved_with_adapters, write_model
from hf_clm.model.gathering import whole_weights
from hf_clm.system import ranks


class Saver:
    def __init__(self, identity: dict[str, Any]) -> None:
        self.identity = identity
        self._snapshot = Snapshot()
        self._thread = ThreadPoolExecutor(1, "hf-clm-checkpoint")
        self._writing: Future | None = None
        self._last: tuple[int, int, str] | None = None

    def failed(self) -> bool:
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def wait(self) -> None:
        """Finish any write, and raise its error on every rank. Every rank must call this."""
        ranks.together(self.wait_here)

    def wait_here(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def release(self) -> None:
        self._snapshot, self._last = Snapshot(), None

    def save(self, trainer: Any) -> None:
        """Every rank must call this."""
        args, state = trainer.args, trainer.state
        kind = catalog.AUTOMATIC if getattr(state, "save_is_ours", False) else catalog.REQUESTED
        awaited = any(_reads_checkpoints(callback) for callback in trainer.callback_handler.callbacks)
        background = not trainer.control.should_training_stop and not awaited
        if self._last and self._last[0] == state.global_step:
            kind = catalog.REQUESTED if catalog.REQUESTED in (kind, self._last[2]) else kind
        if self._last == (state.global_step, len(state.log_history), kind):
            return
        self._last = state.global_step, len(state.log_history), kind
        self.wait()
        name = f"checkpoint-{state.global_step}"
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(trainer.folder.path / name)
        ranks.together(lambda: trainer.folder.open_staging(name), here=args.should_save)

        on_one_rank = args.backend == "DDP"
        only = weights_saved_with_adapters(trainer.model, trainer.origin)
        contents = {
            "weights": whole_weights(trainer.model, keep=args.should_save, dtype=trainer.export_dtype, only=only)
        }
        if not args.save_only_model:
            contents |= self._resumable(trainer, on_one_rank)
            if not on_one_rank:
                ranks.together(lambda: self._write_shards(trainer, name))
        facts = {"step": state.global_step, "kind": kind, "resumable": not args.save_only_model}
        facts |= {"backend": args.backend, "processes": args.processes, "identity": self.identity}
        if trainer.control.should_training_stop and not stopped_by(state):
            facts["ends_a_run_of"] = state.max_steps
        if state.best_model_checkpoint:
            facts["best_step"] = int(Path(state.best_model_checkpoint).name.rpartition("-")[2])
        if args.should_save:
            trainer_state = _trainer_state(trainer)
            background = background and self._snapshot.fits(contents)
            contents = self._snapshot.of(contents, args.hardware) if background and on_one_rank else contents
            self._writing = self._thread.submit(self._write, trainer, name, contents, trainer_state, facts)
        if ranks.largest(int(not background))[0] or not on_one_rank:
            self.wait()

    @staticmethod
    def _resumable(trainer: Any, on_one_rank: bool) -> dict[str, Any]:
        args = trainer.args
        states = ranks.gather(random_state(args.hardware, args.parallel_mode == ParallelMode.DISTRIBUTED))
        files = {"rng_state.pth" if len(states) == 1 else f"rng_state_{n}.pth": state for n, state in enumerate(states)}
        if on_one_rank:
            files |= {"optimizer.pt": trainer.optimizer.state_dict(), "scheduler.pt": trainer.lr_scheduler.state_dict()}
        if (scaler := trainer.accelerator.scaler) is not None:
            files["scaler.pt"] = scaler.state_dict()
        return files

    @staticmethod
    def _write_shards(trainer: Any, name: str) -> None:
        with trainer.folder.writing(name) as folder:
            folder.mkdir(parents=True, exist_ok=True)
            trainer.save_backend_state(folder)
            atomic.sync_all(folder)

    @staticmethod
    def _write(trainer: Any, name: str, contents: dict[str, Any], state: dict[str, Any], facts: dict[str, Any]) -> None:
        run, args = trainer.folder, trainer.args
        # A step may be saved twice, with the same weights. The first checkpoint may be the only one, so it is replaced
        # only where that takes a single move: where nothing in it has to stay.
        newest = [checkpoint.path.name for checkpoint in catalog.current(run.path, run.read()) if checkpoint.manifest]
        if (facts["step"] == trainer.resumed_at or newest[:1] == [name]) and not run.is_all_ours(name):
            run.discard_staging(name)
            return
        with run.writing(name) as folder:
            # Under the module's own names, since Trainer loads these without converting them.
            write_model(
                folder,
                trainer.model,
                trainer.origin,
                contents.pop("weights"),
                trainer.processing_class,
                save_original_format=False,
            )
            for file_name, value in contents.items():
                torch.save(value, folder / file_name)
            (folder / "trainer_state.json").write_text(json.dumps(state, sort_keys=True) + "\n", encoding="utf-8")
            run.publish(name, {**facts, "sequence": catalog.next_sequence(run.path, run.read())})
            retention.prune(run, args.save_total_limit, rolls_back=args.spike_guard == "rollback")
        if args.push_to_hub and args.process_index == 0:
            with ranks.may_take_long():
                hub.push_checkpoint(run.path / name, trainer.hub_model_id, args)


def _reads_checkpoints(callback: TrainerCallback) -> bool:
    """Trainer calls on_save once the checkpoint is there. Our own callbacks only note the time."""
    on_save = getattr(callback.on_save, "__func__", callback.on_save)
    return on_save is not TrainerCallback.on_save and not getattr(on_save, "__module__", "").startswith("hf_clm.")


def _trainer_state(trainer: Any) -> dict[str, Any]:
    state = trainer.state
    saved: dict[str, list] = {}
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            saved.setdefault(type(callback).__name__, []).append(callback.state())
    # A restored control must not end the next start at once.
    saved["TrainerControl"] = [type(trainer.control)().state()]
    callbacks = {name: states[0] if len(states) == 1 else states for name, states in saved.items()}
    fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    own = json.loads(json.dumps(remembered(state)))
    return {**fields, "log_history": list(state.log_history), "stateful_callbacks": {**callbacks, "hf_clm": own}}
