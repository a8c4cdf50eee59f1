"""The names under which metrics reach metrics.jsonl and wandb."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hf_clm.system.disk import finite_or_null

STEP = "optimizer_step"


def public_names(logs: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Trainer's log under wandb's names. Its closing summary gives nothing, since that is not a step's."""
    if "train_loss" in logs:
        return {}
    record: dict[str, Any] = {STEP: step}
    sets = _set_names(logs)
    for key, value in logs.items():
        if key == "train_tokens_per_second":  # Trainer's counts evaluating and saving too, so ours goes first
            record.setdefault("train/tokens_per_second", value)
        elif key not in ("step", "train_runtime"):
            record[_renamed(key, sets)] = value
    return finite_or_null(record)


def public_name(key: str, logs: Mapping[str, Any]) -> str:
    """Of one key of `logs`."""
    return _renamed(key, _set_names(logs))


def _set_names(logs: Mapping[str, Any]) -> list[str]:
    return sorted((key[5:-5] for key in logs if re.fullmatch(r"eval_.+_loss", key)), key=len, reverse=True)


def _renamed(key: str, sets: Sequence[str]) -> str:
    if not key.startswith("eval_"):
        return f"train/{key.removeprefix('train_')}"
    name = next((name for name in sets if key.startswith(f"eval_{name}_")), None)
    return f"eval/{name}/{key[len(name) + 6 :]}" if name else f"eval/{key[5:]}"
