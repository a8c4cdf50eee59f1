"""Logging to wandb: which run a trainer logs to, what it sends, and when the run ends."""

import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.events import Event
from hf_clm.callbacks.stop_signal import EXIT_STATUS
from hf_clm.callbacks.wandb_run import WandbRun
from hf_clm.checkpoints.output_dir import output_dir_of
from hf_clm.checkpoints.state import Continuation, final_scores, run_state, start_state, stopped_by
from hf_clm.config.args_file import to_json_value
from hf_clm.config.registry import SECRETS
from hf_clm.system.metric_names import STEP, public_names
from hf_clm.system.types import Json

if TYPE_CHECKING:
    import wandb

_shared_connection: ContextVar[WandbRun | None] = ContextVar("the job's wandb run", default=None)


@contextmanager
def one_wandb_run() -> Iterator[None]:
    """The trainers within share a run, which ends with the block: a rollback is no crash, and a failed export is."""
    connection = WandbRun()
    token = _shared_connection.set(connection)
    try:
        yield
    except BaseException as error:
        connection.finish(error)
        raise
    else:
        connection.finish()
    finally:
        _shared_connection.reset(token)


class WandbLoggingCallback(TrainerCallback):
    """Logs under our metric names, to the run that is open or else to its own, which a resume continues."""

    # A ClmTrainer calls `close` once every callback has had `on_train_end`, so that a user's can still log there.
    is_closed_by_trainer = False

    def __init__(self, config: Mapping[str, Json] | None = None, run_id: str | None = None) -> None:
        self.config = config
        self.run_id = run_id
        self._connection = WandbRun()
        self._continuations: list[Continuation] = []
        self._error_before_opening: BaseException | None = None

    @property
    def run(self) -> "wandb.Run | None":
        return self._connection.run

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if not self._continues_own_run(args, state):
            run_state(state).pop("wandb_id", None)
            run_state(state).pop("wandb_rows", None)
        self._open(args, state)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if control.should_save:  # A user's callback may have logged since we last did.
            self._store_row_count(state)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        record = public_names(Event(kwargs).logs, state.global_step)
        if not record:
            return
        if self.run is None:  # This is an evaluation outside of training.
            self._open(args, state)
        self._log(state, {key: value for key, value in record.items() if value is not None})

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._log_new_continuations(state)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._log_new_continuations(state)
        if args.load_best_model_at_end:  # wandb's summary would otherwise end on the last step's scores.
            scores = public_names(final_scores(args, state), state.global_step)
            self._connection.summarize({key: value for key, value in scores.items() if key.startswith("eval/")})
        cause = stopped_by(state)
        self._connection.exit_code = EXIT_STATUS[cause] if cause else 0
        if not self.is_closed_by_trainer:
            self.close()

    def close(self) -> None:
        """A trainer calls this on its way out, also while an exception passes through it."""
        if self._connection is _shared_connection.get():
            return
        error = sys.exception()
        if error is self._error_before_opening:  # The caller is training within an `except` block.
            error = None
        self._connection.finish(error)

    def _continues_own_run(self, args: TrainingArguments, state: TrainerState) -> bool:
        """A checkpoint also brings its wandb id to another run that merely begins from it."""
        owner = run_state(state).get("wandb_owner")
        if owner and self.run_id:
            return owner == self.run_id
        return (output_dir_of(args) / f"checkpoint-{state.global_step}").is_dir()

    def _open(self, args: TrainingArguments, state: TrainerState) -> None:
        self._connection = _shared_connection.get() or self._connection
        if not state.is_world_process_zero or self._connection.is_broken:
            return
        stored = run_state(state)
        if self.run is None:
            self._error_before_opening = sys.exception()
            self._connection.open(
                args,
                config=self.config or _without_secrets(args),
                run_id=os.environ.get("WANDB_RUN_ID") or stored.get("wandb_id") or self.run_id or uuid.uuid4().hex[:12],
                next_row=_rows_logged_before(state),
            )
        if self.run is not None:
            stored["wandb_id"] = self.run.id
            stored["wandb_owner"] = self.run_id

    def _log_new_continuations(self, state: TrainerState) -> None:
        latest = start_state(state).get("samples", [])
        new = [continuation for continuation in latest if continuation not in self._continuations]
        if not new or self.run is None:
            return
        import wandb

        self._continuations += new
        rows = [list(continuation.values()) for continuation in self._continuations]
        table = wandb.Table(columns=[STEP, "prompt", "text"], data=rows)
        self._log(state, {STEP: state.global_step, "samples": table})

    def _log(self, state: TrainerState, row: Mapping[str, object]) -> None:
        self._connection.log(row)
        self._store_row_count(state)

    def _store_row_count(self, state: TrainerState) -> None:
        if self.run is not None:
            run_state(state)["wandb_rows"] = self._connection.next_row()


def _without_secrets(args: TrainingArguments) -> dict[str, Json]:
    return {key: value for key, value in to_json_value(args.to_dict()).items() if key not in SECRETS}


def _rows_logged_before(state: TrainerState) -> int:
    stored = run_state(state)
    if "wandb_rows" in stored:
        return stored["wandb_rows"]
    if "wandb_id" in stored:  # A checkpoint of an earlier release has no count, but one log for each row.
        return len(state.log_history)
    return 0
