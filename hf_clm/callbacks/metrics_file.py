"""metrics.jsonl: one line for each log, with wandb's names."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import evaluated_now
from hf_clm.system import ranks
from hf_clm.system.metric_names import STEP, public_names

_NAME = "metrics.jsonl"


class MetricsFileCallback(TrainerCallback):
    """On resume, the lines past the checkpoint go, so that each step is there once."""

    _folder: RunFolder | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._folder = folder = RunFolder(Path(args.output_dir))
        ranks.run_and_share(lambda: _bring_to_this_step(folder, state), here=args.should_save)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if args.should_save and (record := public_names(kwargs["logs"], state.global_step)):
            self._folder = self._folder or RunFolder(Path(args.output_dir))
            self._folder.append(_NAME, record)


def _bring_to_this_step(folder: RunFolder, state: TrainerState) -> None:
    step = state.global_step
    folder.refuse_collisions([_NAME])
    if not (folder.path / _NAME).exists():
        folder.write_text(_NAME, "")
        for entry in state.log_history:  # of a checkpoint from another folder
            if record := public_names(entry, entry["step"]):
                folder.append(_NAME, record)
    logged = {key for entry in state.log_history[-3:] if entry["step"] == step for key in public_names(entry, step)}
    folder.rewind(_NAME, lambda record: record[STEP] < step or (record[STEP] == step and record.keys() <= logged))
    folder.rewind("samples.jsonl", lambda record: record[STEP] < step + evaluated_now(state))
