"""Notices for settings of the optimizer and the schedule that nothing would read."""

from collections.abc import Collection, Iterator

from torch import nn
from transformers import TrainingArguments

from hf_clm import schedule
from hf_clm.config.args_file import to_json_value
from hf_clm.config.recipe import Recipe
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.config.training_options import OurChoice
from hf_clm.optim import stand_in
from hf_clm.system.types import JsonObject

# Values that no user would give, to try in place of the user's.
_OTHER_VALUES = {"adam_beta1": 0.123, "adam_beta2": 0.456, "adam_epsilon": 0.789, "optim_target_modules": None}
_OTHER_VALUE_IN_OPTIM_ARGS = 7


def of_optimizer(
    args: ClmTrainingArguments, model: nn.Module, *, given: Collection[str], deepspeed_config: JsonObject
) -> Iterator[str]:
    """Found by experiment on the stand-in `model`: a setting is idle if another value gives the same optimizer."""
    if "optimizer" in deepspeed_config:
        for key in ("optim", "optim_args", "optim_target_modules"):
            if key in given:
                yield f"{key} has no effect: the deepspeed file has an optimizer block."
        return

    name = to_json_value(args.optim)
    for key, other_value in _OTHER_VALUES.items():
        is_stated = key in given and getattr(args, key) != getattr(TrainingArguments, key)
        if is_stated and _changes_nothing(args, model, **{key: other_value}):
            yield f"{key} has no effect on optim {name}."

    entries = args.optim_args.replace(" ", "").split(",") if args.optim_args else []
    for entry in entries:
        key = entry.partition("=")[0]
        others = [other for other in entries if other != entry]
        left_out = ",".join(others)
        # Leaving it out shows nothing where it states the default, so it is also given another value.
        replaced = ",".join([*others, f"{key}={_OTHER_VALUE_IN_OPTIM_ARGS}"])
        if _changes_nothing(args, model, optim_args=left_out) and _changes_nothing(args, model, optim_args=replaced):
            yield f"optim_args: {key} has no effect on optim {name}."


def _changes_nothing(args: ClmTrainingArguments, model: nn.Module, **changes: object) -> bool:
    try:
        settings = stand_in.group_settings(stand_in.changed(args, **changes), model)
    except (ValueError, TypeError, AttributeError):  # Something reads the setting, since it refuses the new value.
        return False
    return settings == stand_in.group_settings(args, model)


def of_schedule(
    args: ClmTrainingArguments, recipe: Recipe, *, given: Collection[str], deepspeed_config: JsonObject
) -> Iterator[str]:
    if "scheduler" in deepspeed_config:
        for key in ("lr_scheduler_type", "lr_scheduler_kwargs"):
            if key in given:
                yield f"{key} has no effect: the deepspeed file has a scheduler block."
        return

    name = schedule.name_of(args)
    parameters = schedule.parameters_of(name)
    takes_warmup = name == OurChoice.ONECYCLE or "num_warmup_steps" in parameters
    if recipe.warmup and not takes_warmup:
        hint = " constant_with_warmup has a warm-up." if name == "constant" else ""
        yield f"warmup_steps has no effect on lr_scheduler_type {name}.{hint}"
    for key in schedule.kwargs_of(args):
        if key not in parameters:
            yield f"lr_scheduler_kwargs: {key} has no effect on lr_scheduler_type {name}."
        elif key == "pct_start" and recipe.warmup is not None:
            yield "lr_scheduler_kwargs: pct_start has no effect beside warmup_steps."
        elif key.endswith("_momentum") and not args.cycle_beta1:
            yield f"lr_scheduler_kwargs: {key} has no effect without cycle_beta1."
