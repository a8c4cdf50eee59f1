"""Which step's weights a run ends with: its last, or under load_best_model_at_end its best checkpoint's."""

from pathlib import Path

from transformers import TrainerState, TrainingArguments


def step_of_checkpoint(path: str) -> int:
    return int(path.rpartition("checkpoint-")[2])


def step_of_final_model(state: TrainerState, loads_best: bool) -> int:
    """From the checkpoint that Trainer loads. Its `best_global_step` may name an evaluation that had none."""
    if loads_best and state.best_model_checkpoint:
        return step_of_checkpoint(state.best_model_checkpoint)
    return state.global_step


def state_of_final_model(args: TrainingArguments, state: TrainerState) -> TrainerState:
    """The state as it was at that step."""
    step = step_of_final_model(state, args.load_best_model_at_end)
    if step == state.global_step:
        return state
    stored = Path(state.best_model_checkpoint, "trainer_state.json")
    if stored.exists():
        return TrainerState.load_from_json(str(stored))
    # The checkpoint has been removed since, and the logs are all that is left of that step.
    logs = [entry for entry in state.log_history if entry["step"] <= step]
    return TrainerState(global_step=step, log_history=logs)
