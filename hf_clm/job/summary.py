"""A run in words, after its last step."""

import math
from collections.abc import Iterator
from pathlib import Path

from transformers import TrainerState, TrainingArguments

from hf_clm.callbacks.eval_logging import number
from hf_clm.checkpoints import manifests
from hf_clm.checkpoints.final_model import step_of_final_model
from hf_clm.checkpoints.state import evaluations, run_state
from hf_clm.system.console import count, duration, plural
from hf_clm.system.metric_names import STEP, public_name, public_names
from hf_clm.trainer import ClmTrainer

Row = tuple[str, str]
Scores = dict[str, float]  # one evaluation, under the public names; None where a score is not finite


def summary_rows(trainer: ClmTrainer, seconds: float) -> Iterator[Row]:
    args, state = trainer.args, trainer.state
    folder, saved_step = Path(str(args.output_dir)), step_of_final_model(state, args.load_best_model_at_end)
    scores = [public_names(entry, entry["step"]) for entry in evaluations(state)]
    yield from _training(state, seconds, trainer.facts.omitted_steps)
    yield from _before_and_after(scores, saved_step)
    yield from _best(args, state, saved_step)
    if saved_step == state.global_step:
        yield "Model", str(folder)
    else:
        yield "Model", f"{folder}, with the weights of step {saved_step:,} (load_best_model_at_end)"
    if (folder / "report.html").exists():
        yield "Report", str(folder / "report.html")


def _training(state: TrainerState, seconds: float, passed_over: list[int]) -> Iterator[Row]:
    memory = run_state(state)
    steps = plural(state.global_step, "step")
    if state.global_step < state.max_steps:
        steps = f"{state.global_step:,} of {state.max_steps:,} steps, when a callback ended the run"
    yield "Trained", f"{steps}, {count(memory.get('tokens', 0))} tokens; this start took {duration(seconds)}"
    # A step that was passed over had no data, and so no loss.
    logs = [
        public_names(entry, entry["step"])
        for entry in state.log_history
        if "loss" in entry and (entry["step"] not in passed_over or math.isfinite(entry["loss"]))
    ]
    if len(logs) > 1:
        first, last = logs[0], logs[-1]
        losses = f"{number(first['train/loss'])} → {number(last['train/loss'])}"
        yield "Training loss", f"{losses}, logged at steps {first[STEP]:,} and {last[STEP]:,}"
    elif logs:
        yield "Training loss", f"{number(logs[0]['train/loss'])} {_when(logs[0])}"
    if skipped := memory.get("skipped_steps"):
        yield "Skipped steps", f"{len(skipped):,}, the first being step {skipped[0]:,}"
    if passed_over:
        yield "Passed over", f"the data of {plural(len(passed_over), 'step')}, listed in ledger.json"


def _when(record: Scores) -> str:
    return f"at step {record[STEP]:,}" if record[STEP] else "before"


def _ends(first: Scores, last: Scores, key: str) -> str:
    ends = [last] if first[STEP] == last[STEP] else [first, last]
    return " → ".join(f"{number(record[key])} {_when(record)}" for record in ends)


def _before_and_after(scores: list[Scores], saved_step: int) -> Iterator[Row]:
    """Each set's first loss, and that of the model that was saved."""
    saved = next((record for record in reversed(scores) if record[STEP] <= saved_step), {})
    for key in (key for key in saved if key.endswith("/loss")):
        first = next(record for record in scores if key in record)
        text = _ends(first, saved, key)
        if first[key] is not None and (saved[key] is None or saved[key] > first[key]):
            text += "  (worse)"
        yield key, text


def _best(args: TrainingArguments, state: TrainerState, saved_step: int) -> Iterator[Row]:
    """The best of the epochs' exports, if each was scored, and any evaluation that beat it and the saved model."""
    metric = "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
    choose = max if args.metric_for_best_model and args.greater_is_better else min
    scored = {entry["step"]: entry for entry in evaluations(state) if metric in entry}
    values = {step: entry[metric] for step, entry in scored.items() if math.isfinite(entry[metric])}
    if not values:
        return
    name = public_name(metric, next(iter(scored.values())))
    epochs = _exported_epochs(Path(args.output_dir), state.global_step)
    shown = [saved_step]
    if len(epochs) > 1 and epochs.keys() <= scored.keys() and epochs.keys() & values.keys():
        step = choose((step for step in epochs if step in values), key=values.__getitem__)
        shown.append(step)
        yield "Best epoch", f"{epochs[step]}, with {name} {number(values[step])}"
    step = choose(values, key=values.__getitem__)
    if all(values.get(other) != values[step] for other in shown):
        yield "Best score", f"{name} {number(values[step])} " + (f"at step {step:,}" if step else "before training")


def _exported_epochs(folder: Path, last_step: int) -> dict[int, Path]:
    """By the step that each export records."""
    steps = {path: (manifests.read_manifest(path) or {}).get("step") for path in folder.glob("epoch-*")}
    return dict(sorted((step, path) for path, step in steps.items() if step is not None and step <= last_step))
