"""The console's lines for each evaluation."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.system import console
from hf_clm.system.metric_names import public_names

_UNSHOWN = ("tokens", "runtime", "samples_per_second", "steps_per_second", "model_preparation_time")


def describe(record: dict[str, Any]) -> list[str]:
    """One line for each evaluation set in a record with public names."""
    sets: dict[str, list[str]] = {}
    for key, value in record.items():
        name, _, metric = key.removeprefix("eval/").rpartition("/")
        if key.startswith("eval/") and metric not in _UNSHOWN:
            sets.setdefault(name, []).append(f"{metric.replace('_', ' ')} {number(value)}")
    return [(f"{name}: " if name else "") + ", ".join(parts) for name, parts in sets.items()]


def number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}" if abs(value) < 100 else f"{value:,.1f}"


class EvalLoggingCallback(TrainerCallback):
    """Prints `Eval_mean_loss <value>` and the other scores, which are already gathered from all ranks."""

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        record = public_names(kwargs.get("metrics") or {}, state.global_step)
        if "eval/loss" in record:
            console.say(f"Eval_mean_loss {'not finite' if record['eval/loss'] is None else record['eval/loss']}")
        for line in describe(record):
            console.say(f"  step {state.global_step:,}: {line}")
