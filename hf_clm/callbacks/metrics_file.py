"""metrics.jsonl: one line for each log, with wandb's names."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .. import disk
from ..checkpoints.state import evaluated_now
from ..metrics import STEP, public_names


class MetricsFileCallback(TrainerCallback):
    """On resume, the lines past the checkpoint go, so that each step is there once."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not args.should_save:
            return
        path, step = Path(args.output_dir, "metrics.jsonl"), state.global_step
        logged = {key for entry in state.log_history[-3:] if entry["step"] == step for key in public_names(entry, step)}
        if step and not path.exists():  # the checkpoint came from another folder
            for entry in state.log_history:
                append(path, public_names(entry, entry["step"]))
        rewind(path, lambda record: record[STEP] < step or (record[STEP] == step and record.keys() <= logged))
        rewind(path.with_name("samples.jsonl"), lambda record: record[STEP] < step + evaluated_now(state))
        path.touch()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if args.should_save:
            append(Path(args.output_dir, "metrics.jsonl"), public_names(kwargs["logs"], state.global_step))


def append(path: Path, record: dict[str, Any]) -> None:
    if record:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a", encoding="utf-8") as file:
            file.write(disk.to_json(record) + "\n")


def rewind(path: Path, stays: Callable[[dict[str, Any]], bool]) -> None:
    """Cut lines off the end until one stays. A line that a kill left unfinished never does."""
    if not path.exists():
        return
    with open(path, "r+b") as file:
        data = file.read()
        end = data.rfind(b"\n") + 1
        while end:
            start = data.rfind(b"\n", 0, end - 1) + 1
            try:
                if stays(json.loads(data[start:end])):
                    break
            except (ValueError, KeyError, TypeError):
                pass
            end = start
        if end < len(data):
            file.truncate(end)
