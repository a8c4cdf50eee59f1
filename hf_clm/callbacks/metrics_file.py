"""metrics.jsonl: one line for each log, with wandb's names."""

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.events import Event
from hf_clm.callbacks.samples import SAMPLES_FILE
from hf_clm.checkpoints.output_dir import output_dir_of
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import evaluated_now
from hf_clm.system import ranks
from hf_clm.system.metric_names import STEP, public_names
from hf_clm.system.types import JsonObject

_METRICS_FILE = "metrics.jsonl"
_LOGS_OF_A_STEP = 3  # The most entries at the history's end that are searched for the checkpoint's step.


class MetricsFileCallback(TrainerCallback):
    """On resume, the lines past the checkpoint go, so that each step is there once."""

    _folder: RunFolder | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        folder = RunFolder(output_dir_of(args))
        self._folder = folder
        ranks.run_and_share(lambda: _bring_to_this_step(folder, state), here=args.should_save)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        record = public_names(Event(kwargs).logs, state.global_step)
        if not record or not args.should_save:
            return
        if self._folder is None:  # This is an evaluation outside of training.
            self._folder = RunFolder(output_dir_of(args))
        self._folder.append(_METRICS_FILE, record)


def _bring_to_this_step(folder: RunFolder, state: TrainerState) -> None:
    folder.refuse_collisions([_METRICS_FILE])
    if not (folder.path / _METRICS_FILE).exists():
        _write_from_history(folder, state)
    _rewind_metrics(folder, state)
    _rewind_samples(folder, state)


def _write_from_history(folder: RunFolder, state: TrainerState) -> None:
    """The history is empty unless the run begins from a checkpoint in another folder."""
    folder.write_text(_METRICS_FILE, "")
    for entry in state.log_history:
        if record := public_names(entry, int(entry["step"])):
            folder.append(_METRICS_FILE, record)


def _rewind_metrics(folder: RunFolder, state: TrainerState) -> None:
    """A line of the checkpoint's own step stays only if it was logged before the checkpoint was saved."""
    step = state.global_step
    names_in_checkpoint: set[str] = set()
    for entry in state.log_history[-_LOGS_OF_A_STEP:]:
        if entry["step"] == step:
            names_in_checkpoint.update(public_names(entry, step))

    def stays(record: JsonObject) -> bool:
        if record[STEP] == step:
            return record.keys() <= names_in_checkpoint
        return record[STEP] < step

    folder.rewind(_METRICS_FILE, stays)


def _rewind_samples(folder: RunFolder, state: TrainerState) -> None:
    last_step = state.global_step if evaluated_now(state) else state.global_step - 1
    folder.rewind(SAMPLES_FILE, lambda record: record[STEP] <= last_step)
