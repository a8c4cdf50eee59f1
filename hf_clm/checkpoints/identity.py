"""What makes two starts the same run: every setting that affects the weights."""

import json
from collections.abc import Mapping
from typing import Any

from hf_clm.config import args_file, deepspeed_file
from hf_clm.config.recipe import Recipe
from hf_clm.config.settings import Settings
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.system import disk

STEPS, RATE, BATCH = "steps", "learning_rate", "global batch"
DATA, COMMITS = "training data", "hub commits"
# The names of a user's own trainer class, loss, collator and optimizer. A run without any has no such key.
EXTENSIONS = "extensions"
_SETTLED = (
    *(RATE, "seed", "data_seed", "optim_args", "optim_target_modules", "weight_decay", "weight_decay_scope"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "cycle_beta1", "max_grad_norm", "lr_scheduler_type", "warmup_steps"),
    *("lr_scheduler_kwargs", "label_smoothing_factor", "neftune_noise_alpha", "dataloader_drop_last", "fp8"),
    *("train_sampling_strategy", "average_tokens_across_devices"),
)
_MODEL = ("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules")
_DIGESTS = ("base model", "tokenizer")


def of_settings(settings: Settings, args: ClmTrainingArguments, recipe: Recipe) -> dict[str, Any]:
    identity = {name: getattr(args, name) for name in _SETTLED} | {name: settings.get(name) for name in _MODEL}
    identity["warmup_steps"] = recipe.warmup
    # The default precision follows the hardware, and a run may move.
    identity |= {"bf16": settings.get("bf16"), "dtype": settings.get("dtype") or "float32"}
    identity["fp16"] = settings.get("fp16")  # as given, since a launcher's choice has never been part of it
    identity |= {BATCH: recipe.global_batch, "optim": args_file.to_json_value(args.optim).removesuffix("_fused")}
    for block in ("optimizer", "scheduler"):
        stated = dict(deepspeed_file.config_of(args).get(block, {}))
        # The rate and the length are compared on their own.
        parameters = {
            k: v for k, v in stated.get("params", {}).items() if k not in ("lr", "warmup_max_lr", "total_num_steps")
        }
        identity[f"deepspeed {block}"] = {**stated, "params": parameters} if stated else None
    return identity


def as_json(identity: dict[str, Any]) -> dict[str, Any]:
    """As it will be when read back, so that it compares equal."""
    return json.loads(disk.to_json(args_file.to_json_value(identity)))


def changed_extensions(before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Here a key that only one side has is a difference, since no run without the key can have had any."""
    if STEPS not in before or STEPS not in now or before.get(EXTENSIONS) == now.get(EXTENSIONS):
        return None
    then, at_present = (json.dumps(side[EXTENSIONS]) if EXTENSIONS in side else "none" for side in (before, now))
    return f"the extensions were {then} and are now {at_present}"


def digest(identity: Mapping[str, Any]) -> str:
    """What names a default run folder. Commits stay out, so that a moved branch leads to the same run."""
    return disk.digest_of({key: value for key, value in identity.items() if key != COMMITS})[:8]


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Each difference in words. What only one side knows, as after an upgrade, is none."""
    found = {}
    for key in (key for key in now if key in before and before[key] != now[key]):
        if isinstance(before[key], dict) and isinstance(now[key], dict):
            if inner := differences(before[key], now[key]):
                found[key] = f"{key}: {'; '.join(list(inner.values())[:4])}"
        elif key in _DIGESTS:
            found[key] = f"the {key} is another"
        else:
            found[key] = f"{key} was {json.dumps(before[key])} and is now {json.dumps(now[key])}"
    if change := changed_extensions(before, now):
        found[EXTENSIONS] = change
    return found
