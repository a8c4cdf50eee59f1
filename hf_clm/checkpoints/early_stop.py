"""Whether a run has used up its patience. That is read off its logs, so a resume and a rollback need nothing more."""

import math
from pathlib import Path

from transformers import TrainerState

from hf_clm.checkpoints import best, catalog
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import evaluations, run_state, steps_of_trunk
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.system import console
from hf_clm.system.console import plural
from hf_clm.system.metric_names import public_name
from hf_clm.system.run_files import TRAINER_STATE


def is_out_of_patience(args: ClmTrainingArguments, state: TrainerState) -> bool:
    patience = args.early_stopping_patience
    return patience is not None and _evaluations_without_improvement(args, state) >= patience


def _evaluations_without_improvement(args: ClmTrainingArguments, state: TrainerState) -> int:
    """As transformers' EarlyStoppingCallback counts: a gain below the threshold is none, yet it sets a new best."""
    metric = best.metric_name(args)
    # Trainer does not take a score from before the first step for the best one.
    logs = [entry for entry in evaluations(state) if entry["step"] > steps_of_trunk(state)]
    scores = {entry["step"]: entry[metric] for entry in logs if metric in entry}
    sign = 1 if args.metric_for_best_model and args.greater_is_better else -1
    highest = -math.inf
    count = 0
    for number, score in enumerate(scores.values()):
        gain = sign * score - highest
        count = 0 if number == 0 or gain > args.early_stopping_threshold else count + 1
        if gain > 0:
            highest = sign * score
    return count


def cause(args: ClmTrainingArguments, state: TrainerState) -> str | None:
    """In words, if early stopping has ended the run at this step."""
    if run_state(state).get("stopped_early_at") != state.global_step:
        return None
    metric = best.metric_name(args)
    name = public_name(metric, evaluations(state)[-1])
    margin = f" by more than {args.early_stopping_threshold:g}" if args.early_stopping_threshold else ""
    return f"{name} did not improve{margin} in {plural(_evaluations_without_improvement(args, state), 'evaluation')}"


def is_lifted(args: ClmTrainingArguments, folder: Path) -> bool:
    """Whether early stopping ended the run in this run folder or checkpoint, and would not with these arguments."""
    try:
        state = TrainerState.load_from_json(str(folder / TRAINER_STATE))
    except (OSError, ValueError, TypeError):  # The run has not ended, or the file is not Trainer's.
        return False
    return run_state(state).get("stopped_early_at") == state.global_step and not is_out_of_patience(args, state)


def reopens(args: ClmTrainingArguments, folder: RunFolder) -> bool:
    """Whether a run that early stopping has finished goes on, since it now has more patience or none is set."""
    if not is_lifted(args, folder.path):
        return False
    if any(checkpoint.resumable for checkpoint in catalog.current(folder.path, folder.read())):
        return True
    console.note("the run would not stop early with these settings, but it has no checkpoint to go on from.")
    return False
