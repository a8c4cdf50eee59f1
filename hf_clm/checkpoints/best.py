"""Finding the best model's checkpoint again, after its folder has been moved or the checkpoint has been lost."""

from pathlib import Path

from transformers import TrainerState, TrainingArguments

from hf_clm.checkpoints import catalog, manifests, stock
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import evaluations
from hf_clm.system import console, ranks


def metric_name(args: TrainingArguments) -> str:
    return "eval_" + str(args.metric_for_best_model).removeprefix("eval_")


def is_better(args: TrainingArguments, score: float, than: float | None) -> bool:
    if than is None:
        return True
    return score > than if args.greater_is_better else score < than


def relocate(state: TrainerState, resumed_from: Path) -> None:
    """A checkpoint names the best one by the path of its own time. In a moved or copied folder, that is beside it."""
    stored = TrainerState.load_from_json(str(resumed_from / "trainer_state.json")).best_model_checkpoint
    if stored is not None:
        beside = resumed_from.with_name(Path(stored).name)
        state.best_model_checkpoint = str(beside) if beside.is_dir() else stored


def verify(state: TrainerState, args: TrainingArguments, folder: RunFolder) -> None:
    """Before the best model is loaded: if it is gone or damaged, take the best that is left. Every rank calls this."""
    if state.best_model_checkpoint is None:
        return
    wanted = Path(state.best_model_checkpoint)
    problem = ranks.run_and_share(lambda: _problem(wanted), here=ranks.is_main())
    if problem is None:
        return
    step, score = ranks.run_and_share(lambda: _best_left(state, args, folder), here=ranks.is_main())
    state.best_global_step, state.best_metric = step, score
    state.best_model_checkpoint = None if step is None else str(folder.path / f"checkpoint-{step}")
    instead = "the last step's" if step is None else f"the best that is left, of step {step:,}"
    console.warn(f"the best model was {wanted}, but {problem}. The final model is {instead}.")


def _problem(path: Path) -> str | None:
    if not path.is_dir():
        return "it is gone"
    return None if stock.is_stock(path) else manifests.damage(path)


def _best_left(state: TrainerState, args: TrainingArguments, folder: RunFolder) -> tuple[int | None, float | None]:
    scores = {entry["step"]: entry.get(metric_name(args)) for entry in evaluations(state)}
    best_step, best_score = None, None
    for checkpoint in catalog.current(folder.path, folder.read()):
        score = scores.get(checkpoint.step)
        if score is not None and is_better(args, score, best_score) and _problem(checkpoint.path) is None:
            best_step, best_score = checkpoint.step, score
    return best_step, best_score
