"""The console's lines for each evaluation."""

from collections.abc import Mapping

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.events import Event
from hf_clm.system import console
from hf_clm.system.metric_names import EXAMPLES, public_names

_UNSHOWN = ("tokens", "runtime", "samples_per_second", "steps_per_second", "model_preparation_time", EXAMPLES)
_NOT_FINITE = "not finite"


class EvalLoggingCallback(TrainerCallback):
    """Prints `Eval_mean_loss <value>` and the other scores, which are already gathered from all ranks."""

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        record = public_names(Event(kwargs).metrics, state.global_step)
        if "eval/loss" in record:
            loss = record["eval/loss"]
            console.say(f"Eval_mean_loss {_NOT_FINITE if loss is None else loss}")
        for line in describe(record):
            console.say(f"  step {state.global_step:,}: {line}")


def describe(record: Mapping[str, float | None]) -> list[str]:
    """One line for each evaluation set in a record with public names."""
    scores_by_set: dict[str, list[str]] = {}
    for key, value in record.items():
        set_name, _, metric = key.removeprefix("eval/").rpartition("/")
        if key.startswith("eval/") and metric not in _UNSHOWN:
            scores_by_set.setdefault(set_name, []).append(f"{metric.replace('_', ' ')} {number(value)}")
    lines = []
    for set_name, scores in scores_by_set.items():
        heading = f"{set_name}: " if set_name else ""
        lines.append(heading + ", ".join(scores))
    return lines


def number(value: float | None) -> str:
    """A score as the console shows it. In a record, None stands for NaN and infinity."""
    if value is None:
        return _NOT_FINITE
    if abs(value) < 100:
        return f"{value:.4f}"
    return f"{value:,.1f}"
