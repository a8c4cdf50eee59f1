"""A run in words, after its last step."""

import math
from collections.abc import Iterator
from pathlib import Path

from transformers import TrainerState, TrainingArguments

from hf_clm.callbacks.eval_logging import number
from hf_clm.checkpoints import best, early_stop, manifests
from hf_clm.checkpoints.final_model import step_of_final_model
from hf_clm.checkpoints.mirror.storage import Storage
from hf_clm.checkpoints.state import evaluations, run_state, steps_of_trunk
from hf_clm.evaluation.tasks.tasks import Tasks
from hf_clm.system.console import count, duration, plural
from hf_clm.system.metric_names import STEP, public_name, public_names, tasks_in
from hf_clm.system.types import JsonObject
from hf_clm.trainer import ClmTrainer


def summary_rows(trainer: ClmTrainer, seconds: float, mirror: Storage | None = None) -> Iterator[tuple[str, str]]:
    args, state = trainer.args, trainer.state
    folder = Path(str(args.output_dir))
    final_step = step_of_final_model(state, args.load_best_model_at_end)
    omitted_steps = trainer.facts.omitted_steps
    cause = early_stop.cause(args, state)

    yield "Trained", f"{_length(state, is_stopped_early=cause is not None)}; this start took {duration(seconds)}"
    if cause:
        yield "Stopped early", f"{cause}; a higher early_stopping_patience continues the run"
    if training_loss := _training_loss(state, omitted_steps):
        yield "Training loss", training_loss
    if skipped_steps := run_state(state).get("skipped_steps"):
        yield "Skipped steps", f"{len(skipped_steps):,}, the first being step {skipped_steps[0]:,}"
    if left_out := run_state(state).get("samples_without_target"):
        yield "No target", f"{plural(left_out, 'sample')}, left out of the passes"
    if omitted_steps:
        yield "Omitted", f"the data of {plural(len(omitted_steps), 'step')}, listed in ledger.json"
    yield from _evaluation_loss_rows(state, final_step)
    if trainer.task_scorer:
        yield from _task_rows(trainer.task_scorer.tasks, state, final_step)
    yield from _best_rows(args, state, final_step)
    if final_step == state.global_step:
        yield "Model", str(folder)
    else:
        yield "Model", f"{folder}, with the weights of step {final_step:,} (load_best_model_at_end)"
    if (folder / "report.html").exists():
        yield "Report", str(folder / "report.html")
    if mirror:
        yield "Mirror", f"{mirror}, up to date"


def _length(state: TrainerState, *, is_stopped_early: bool) -> str:
    steps = plural(state.global_step, "step")
    if state.global_step < state.max_steps:
        steps = f"{state.global_step:,} of {state.max_steps:,} steps"
        if not is_stopped_early:
            steps += ", when a callback ended the run"
    length = f"{steps}, {count(run_state(state).get('tokens', 0))} tokens"
    if steps_of_trunk(state):
        length += f", counting the trunk's {plural(steps_of_trunk(state), 'step')}"
    return length


def _training_loss(state: TrainerState, omitted_steps: list[int]) -> str | None:
    logs = []
    for entry in state.log_history:
        if "loss" not in entry:
            continue
        had_no_data = entry["step"] in omitted_steps and not math.isfinite(entry["loss"])
        if not had_no_data:
            logs.append(_under_public_names(entry))
    if not logs:
        return None
    first, last = logs[0], logs[-1]
    if len(logs) == 1:
        return _value_and_step(first, "train/loss")
    losses = f"{number(first['train/loss'])} → {number(last['train/loss'])}"
    return f"{losses}, logged at steps {first[STEP]:,} and {last[STEP]:,}"


def _evaluation_loss_rows(state: TrainerState, final_step: int) -> Iterator[tuple[str, str]]:
    """Each evaluation set's first loss, and that of the final model."""
    logs = [_under_public_names(entry) for entry in evaluations(state) if entry["step"] <= final_step]
    if not logs:
        return
    final = logs[-1]
    for key in final:
        if key.endswith("/loss") and key.split("/")[1] not in tasks_in(final):
            yield key, _first_and_final(logs, key, higher_is_better=False)


def _task_rows(tasks: Tasks, state: TrainerState, final_step: int) -> Iterator[tuple[str, str]]:
    logs = [_under_public_names(entry) for entry in evaluations(state) if entry["step"] <= final_step]
    if not logs:
        return
    for score, higher_is_better in tasks.higher_is_better.items():
        if f"eval/{score}" in logs[-1]:
            yield f"eval/{score}", _first_and_final(logs, f"eval/{score}", higher_is_better=higher_is_better)


def _first_and_final(logs: list[JsonObject], key: str, *, higher_is_better: bool | None) -> str:
    first = next(log for log in logs if key in log)
    final = logs[-1]
    text = _value_and_step(final, key)
    if first[STEP] != final[STEP]:
        text = f"{_value_and_step(first, key)} → {text}"
    if first[key] is None or higher_is_better is None:
        return text
    is_worse = final[key] is None or (final[key] < first[key] if higher_is_better else final[key] > first[key])
    return f"{text}  (worse)" if is_worse else text


def _under_public_names(entry: dict[str, float]) -> JsonObject:
    """A value that is not finite becomes None."""
    return public_names(entry, int(entry["step"]))


def _value_and_step(log: JsonObject, key: str) -> str:
    when = f"at step {log[STEP]:,}" if log[STEP] else "before"
    return f"{number(log[key])} {when}"


def _best_rows(args: TrainingArguments, state: TrainerState, final_step: int) -> Iterator[tuple[str, str]]:
    """The best of the epochs' exports, if each was scored, and any evaluation that beat it and the final model."""
    metric = best.metric_name(args)
    best_of = max if args.metric_for_best_model and args.greater_is_better else min
    logs = [entry for entry in evaluations(state) if metric in entry]
    scores = {int(entry["step"]): entry[metric] for entry in logs}
    finite_scores = {step: score for step, score in scores.items() if math.isfinite(score)}
    if not finite_scores:
        return
    name = public_name(metric, logs[0])
    scores_shown = [scores.get(final_step)]

    exports = _epoch_exports(Path(str(args.output_dir)), last_step=state.global_step)
    every_export_is_scored = all(step in scores for step in exports)
    candidates = [step for step in exports if step in finite_scores]
    if len(exports) > 1 and every_export_is_scored and candidates:
        step = best_of(candidates, key=lambda step: scores[step])
        scores_shown.append(scores[step])
        yield "Best epoch", f"{exports[step]}, with {name} {number(scores[step])}"

    step = best_of(finite_scores, key=lambda step: scores[step])
    if scores[step] not in scores_shown:
        when = f"at step {step:,}" if step else "before training"
        yield "Best score", f"{name} {number(scores[step])} {when}"


def _epoch_exports(folder: Path, last_step: int) -> dict[int, Path]:
    """By the step that each export records, in order."""
    exports = {}
    for path in sorted(folder.glob("epoch-*")):
        manifest = manifests.read_manifest(path) or {}
        step = manifest.get("step")
        if step is not None and step <= last_step:
            exports[step] = path
    return dict(sorted(exports.items()))
