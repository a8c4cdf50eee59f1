"""Our state beside Trainer's own, for the whole run and for one start, and what can be read off Trainer's."""

from pathlib import Path
from typing import TypedDict, cast

from transformers import TrainerState, TrainingArguments

from hf_clm.checkpoints.final_model import step_of_final_model
from hf_clm.data.sampling.stream import StreamPosition
from hf_clm.system.run_files import TRAINER_STATE
from hf_clm.system.types import JsonObject

STATE_KEY = "hf_clm"


class OptimizerRecord(TypedDict):
    """What the optimizer has done so far, for the model card."""

    course: list[list[float | None]]  # The first, the highest and the last update, each as step, rate and beta1.
    optimizer: str
    schedule: str


class BranchRecord(TypedDict):
    """Where a branch left its trunk. run.json has it too, and the keys never change."""

    checkpoint: str  # The trunk's, as an absolute path without links.
    named: str  # The same as branch_from gave it, made absolute.
    trunk: str  # The folder that held it.
    trunk_id: str | None  # That run's tracker id, by which it is known after a move.
    step: int
    digest: str  # Of the step and the weights.
    identity: JsonObject  # The trunk's. It is empty if no job of ours wrote the checkpoint.
    backend: str | None  # The one that wrote the optimizer's state, if the checkpoint says so.
    processes: int | None
    config: JsonObject  # The model's, as saved. Adapters are saved without one.
    has_adapters: bool
    tokens: int  # Those trained on up to the step.
    last_rate: float | None  # The learning rate of that step.
    schedule: str | None  # The trunk's so far, in words.
    data: JsonObject  # How far the trunk had read, as `data_of_trunk` gives it.


class HistoryRecord(TypedDict):
    """What a checkpoint has left in the files of `log_history/`. The keys never change."""

    last_file: str
    logs: int  # This and the next count what is in all those files.
    skipped_steps: int
    repeated: int  # The checkpoint's own logs begin with so many evaluations that are in the files too.


class RunState(TypedDict, total=False):
    """What every checkpoint stores. The keys never change, and each is absent until its owner has something to say."""

    # StepLoss
    tokens: int  # Those trained on so far, over all ranks.
    loss_sum: float  # This and its count cover the steps since the last log.
    loss_count: int
    samples_without_target: int  # Left out of the passes so far. A run that began without this key computes them.
    sources: dict[str, JsonObject]  # Of a mixture, by name: the tokens so far, and the loss since the last log.
    # The order of samples
    data: JsonObject  # How far each source has been read, for a branch.
    stream: StreamPosition
    sample_order: str  # Only where it is computed.
    # SpikeGuardCallback
    recent_norms: list[float]
    non_finite_run: int  # The steps in a row whose gradient was not finite.
    skipped_steps: list[int]
    # PatienceCallback
    stopped_early_at: int  # The step.
    # optimizer_record.py
    recipe: OptimizerRecord
    rate_jumps: list[str]  # Each change of the learning rate on a resume, in words.
    # WandbLoggingCallback
    wandb_id: str
    wandb_owner: str | None  # The tracker id of the run folder that opened that wandb run.
    wandb_rows: int
    # branch_point.py
    branch: BranchRecord
    # history.py
    history: HistoryRecord  # Only a checkpoint has it, since a resume makes the history whole.


class Continuation(TypedDict):
    """What the model wrote after a prompt. It is also a line of samples.jsonl."""

    optimizer_step: int
    prompt: str
    text: str


class StartState(TypedDict, total=False):
    """What holds only for this start of the run, so that no checkpoint stores it."""

    # StopSignalCallback
    stopped_by: str
    # SampleCallback
    samples: list[Continuation]  # Those of the latest evaluation.


def run_state(state: TrainerState) -> RunState:
    """It lies within TrainerState, so that every Trainer saves it with a checkpoint and restores it on a resume."""
    return states_by_class(state).setdefault(STATE_KEY, RunState())


def stored_run_state(checkpoint: Path) -> RunState:
    """It is empty if it cannot be read."""
    try:
        return run_state(TrainerState.load_from_json(str(checkpoint / TRAINER_STATE)))
    except (OSError, ValueError, TypeError):
        return RunState()


def steps_of_trunk(state: TrainerState) -> int:
    """The steps that were done before this run began. Only a branch has any."""
    branch = run_state(state).get("branch")
    return branch["step"] if branch else 0


def start_state(state: TrainerState) -> StartState:
    """It lies beside TrainerState's fields, which alone are saved. Each `train()` makes a new TrainerState.

    Users read its values as attributes, such as `trainer.state.stopped_by`.
    """
    return cast(StartState, vars(state))


def states_by_class(state: TrainerState) -> JsonObject:
    """What Trainer stores for its stateful callbacks. Its annotation says a list, which it turns into a dict."""
    return cast(JsonObject, state.stateful_callbacks)


def tokens_seen(state: TrainerState) -> int:
    """A stock Trainer has only its own count."""
    return run_state(state).get("tokens", state.num_input_tokens_seen)


def stopped_by(state: TrainerState) -> str | None:
    """The signal's name, or "max_minutes", once this start of the run is to end before its last step."""
    return start_state(state).get("stopped_by")


def finished_epoch(state: TrainerState) -> int | None:
    """The epoch's number, if the step just done was its last."""
    if state.epoch and float(state.epoch).is_integer():
        return int(state.epoch)
    return None


def evaluations(state: TrainerState) -> list[dict[str, float]]:
    return [entry for entry in state.log_history if is_evaluation(entry)]


def evaluated_now(state: TrainerState) -> bool:
    for entry in reversed(state.log_history):
        if entry["step"] != state.global_step:
            break
        if is_evaluation(entry):
            return True
    return False


def final_scores(args: TrainingArguments, state: TrainerState) -> dict[str, float]:
    """The evaluation of the model as training leaves it, if there is one."""
    step = step_of_final_model(state, args.load_best_model_at_end)
    for entry in reversed(evaluations(state)):
        if entry["step"] == step:
            return entry
    return {}


def is_evaluation(entry: dict[str, float]) -> bool:
    return any(key.startswith("eval_") for key in entry)
