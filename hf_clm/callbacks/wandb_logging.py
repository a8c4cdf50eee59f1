"""Logging to wandb: which run a trainer logs to, what it sends, and when the run ends."""

import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.stop_signal import EXIT_STATUS
from hf_clm.callbacks.wandb_run import WandbRun
from hf_clm.checkpoints.state import final_scores, run_state, stopped_by
from hf_clm.config.args_file import to_json_value
from hf_clm.config.registry import SECRETS
from hf_clm.system.metric_names import STEP, public_names

if TYPE_CHECKING:
    import wandb

_shared: ContextVar[WandbRun | None] = ContextVar("the job's wandb run", default=None)


@contextmanager
def one_wandb_run() -> Iterator[None]:
    """The trainers within share a run, which ends with the block: a rollback is no crash, and a failed export is."""
    connection = WandbRun()
    token = _shared.set(connection)
    try:
        yield
    except BaseException as error:
        connection.finish(error)
        raise
    else:
        connection.finish()
    finally:
        _shared.reset(token)


class WandbLoggingCallback(TrainerCallback):
    """Logs under our metric names, to the run that is open or else to its own, which a resume continues."""

    def __init__(self, config: Mapping[str, Any] | None = None, run_id: str | None = None) -> None:
        self.config, self.run_id = config, run_id
        self.connection = WandbRun()
        self.samples: list[list[Any]] = []
        self._handled: BaseException | None = None

    @property
    def run(self) -> "wandb.Run | None":
        return self.connection.run

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self._continues_own_run(args, state):
            for key in ("wandb_id", "wandb_rows"):
                run_state(state).pop(key, None)
        self._open(args, state)

    def _open(self, args: TrainingArguments, state: TrainerState) -> None:
        self.connection = _shared.get() or self.connection
        if not state.is_world_process_zero or self.connection.broken:
            return
        memory = run_state(state)
        # A checkpoint of an earlier release has no count, but one log for each row.
        next_row = memory.get("wandb_rows", len(state.log_history) if "wandb_id" in memory else 0)
        run_id = os.environ.get("WANDB_RUN_ID") or memory.get("wandb_id") or self.run_id or uuid.uuid4().hex[:12]
        if self.run is None:
            self._handled = sys.exception()  # the caller may be training within an `except` block
            config = self.config or {
                key: value for key, value in to_json_value(args.to_dict()).items() if key not in SECRETS
            }
            self.connection.open(args, config, run_id, next_row)
        if self.run is not None:
            memory.update(wandb_id=self.run.id, wandb_owner=self.run_id)

    def _continues_own_run(self, args: TrainingArguments, state: TrainerState) -> bool:
        """A checkpoint also brings its wandb id to another run that merely begins from it."""
        owner = run_state(state).get("wandb_owner")
        if owner and self.run_id:
            return owner == self.run_id
        return Path(args.output_dir, f"checkpoint-{state.global_step}").is_dir()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if record := public_names(kwargs["logs"], state.global_step):
            if self.run is None:  # an evaluation outside of training
                self._open(args, state)
            self._log(state, {key: value for key, value in record.items() if value is not None})

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        new = [row for record in getattr(state, "samples", []) if (row := list(record.values())) not in self.samples]
        if new and self.run is not None:
            import wandb

            self.samples += new
            table = wandb.Table(columns=[STEP, "prompt", "text"], data=self.samples)
            self._log(state, {STEP: state.global_step, "samples": table})

    def _log(self, state: TrainerState, row: Mapping[str, object]) -> None:
        if self.run is not None:
            self.connection.log(row)
            run_state(state)["wandb_rows"] = self.connection.next_row

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.on_evaluate(args, state, control)
        if args.load_best_model_at_end:  # wandb's summary would end on the last step's scores
            scores = public_names(final_scores(args, state), state.global_step)
            self.connection.summarize({key: value for key, value in scores.items() if key.startswith("eval/")})
        self.connection.exit_code = EXIT_STATUS.get(stopped_by(state) or "", 0)
        self.close()

    def close(self) -> None:
        """A trainer calls this on its way out, also while an exception passes through it."""
        if self.connection is not _shared.get():
            error = sys.exception()
            self.connection.finish(None if error is self._handled else error)
