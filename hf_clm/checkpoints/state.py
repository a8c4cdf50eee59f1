"""What a run remembers beside Trainer's own state."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainerState

from hf_clm.checkpoints.final_model import step_of_final_model
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.model.origin import ModelOrigin


def remembered(state: TrainerState) -> dict[str, Any]:
    """A mapping for JSON values that every Trainer saves with a checkpoint and restores on resume."""
    return state.stateful_callbacks.setdefault("hf_clm", {})


def stopped_by(state: TrainerState) -> str | None:
    """The signal's name, or "max_minutes", once this start of the run is to end before its last step."""
    return getattr(state, "stopped_by", None)


def finished_epoch(state: TrainerState) -> int | None:
    """The epoch's number, if the step just done was its last."""
    return int(state.epoch) if state.epoch and float(state.epoch).is_integer() else None


def evaluations(state: TrainerState) -> list[dict[str, Any]]:
    return [entry for entry in state.log_history if any(key.startswith("eval_") for key in entry)]


def evaluated_now(state: TrainerState) -> bool:
    latest = itertools.takewhile(lambda entry: entry["step"] == state.global_step, reversed(state.log_history))
    return any(key.startswith("eval_") for entry in latest for key in entry)


def final_scores(args: Any, state: TrainerState) -> dict[str, Any]:
    """The evaluation of the model as training leaves it, if there is one."""
    step = step_of_final_model(state, args.load_best_model_at_end)
    return next((entry for entry in reversed(evaluations(state)) if entry["step"] == step), {})


@dataclass
class RunFacts:
    """What the run folder knows, and a trainer on its own does without."""

    identity: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # as in args.json
    ledger: dict[str, Any] = field(default_factory=dict)
    tracker_id: str | None = None
    passes: Any = None  # how an earlier start cut its steps
    passed_over: list[int] = field(default_factory=list)
    started: float = field(default_factory=time.time)
    folder: RunFolder | None = None  # which knows what the run reads
    ended_early: bool = False  # a callback ended the run at the checkpoint, and only the export is left to do
    origin: ModelOrigin | None = None  # without it, the trainer reads what it can off the model
