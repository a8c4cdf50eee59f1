"""A DeepSpeed file as its engine will read it. The engine itself starts only once the weights are loaded."""

import copy
import inspect
from types import SimpleNamespace

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedConfig

from hf_clm.config import deepspeed_file, launch
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.errors import UserError, first_line, suggestion
from hf_clm.system.types import JsonObject

STEPS_UNTIL_COUNTED = 1000  # The run's length that is assumed before the data has been read.
_TOTAL_STEPS_KEY = "scheduler.params.total_num_steps"
_ADAM_VALUES = ("lr", "betas", "eps", "weight_decay")
_ADAM_SWITCHES = ("torch_adam", "adam_w_mode", "fp32_optimizer_states")  # The engine reads these itself.


def checked_file(args: ClmTrainingArguments, config: PreTrainedConfig, steps: int | None) -> JsonObject:
    """The file with each "auto" filled in, once DeepSpeed has accepted it. `steps` is None until they are counted."""
    import deepspeed
    from pydantic import ValidationError

    filled = copy.deepcopy(args.hf_deepspeed_config)
    steps = _agreed_steps(steps, stated=filled.get_value(_TOTAL_STEPS_KEY))
    try:
        filled.trainer_config_finalize(args, SimpleNamespace(config=config), steps)
        # `hf-clm check` may plan for more processes than there are.
        deepspeed.DeepSpeedConfig({key: value for key, value in filled.config.items() if key != "train_batch_size"})
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(str(name) for name in problem["loc"])
            problems.append(f"{key}: {problem['msg']}" if key else problem["msg"])
        raise UserError(f"deepspeed: {'; '.join(problems)}. Correct or remove that in the file.") from error
    except Exception as error:  # DeepSpeed asserts as often as it raises.
        raise UserError(f"deepspeed: {first_line(error)}. Correct the file.") from error
    if args.fp16 and not launch.is_planning() and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("deepspeed has no fp16 on this device. Use bf16, or remove fp16.")
    return filled.config


def _agreed_steps(counted: int | None, *, stated: object) -> int:
    if counted is None:
        return stated if isinstance(stated, int) else STEPS_UNTIL_COUNTED
    if stated not in (None, "auto", counted):
        length = deepspeed_file.StatedValue(_TOTAL_STEPS_KEY, "the run's number of steps", stated)
        raise UserError(deepspeed_file.conflict({}, length, counted))
    return counted


def optimizer(file: JsonObject, model: nn.Module) -> Optimizer:
    """DeepSpeed's own optimizers compile a kernel when they are built, so one of torch's takes their place."""
    from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS

    name = str(file["optimizer"].get("type"))
    options = dict(file["optimizer"]["params"])
    is_deepspeeds = name.lower() in DEEPSPEED_OPTIMIZERS
    if not is_deepspeeds and not hasattr(torch.optim, name):
        known = [*DEEPSPEED_OPTIMIZERS, *(subclass.__name__ for subclass in Optimizer.__subclasses__())]
        hint = suggestion(name.lower(), known) or " Try AdamW."
        raise UserError(f"deepspeed: optimizer.type {name!r} is not known to DeepSpeed.{hint}")
    try:
        if name.lower() in ("adam", "adamw"):
            return _adam(file, model, options)
        if is_deepspeeds:
            return torch.optim.SGD(model.parameters(), lr=options["lr"])
        return getattr(torch.optim, name)(model.parameters(), **options)
    except Exception as error:  # An optimizer does arithmetic on whatever it is given.
        raise UserError(f"deepspeed: optimizer {name}: {first_line(error)}. Correct its params.") from error


def _adam(file: JsonObject, model: nn.Module, stated: JsonObject) -> Optimizer:
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    options = {key: value for key, value in stated.items() if key not in _ADAM_SWITCHES}
    if not stated.get("torch_adam"):
        engines_class = DeepSpeedCPUAdam if deepspeed_file.offloads(file, "optimizer") else FusedAdam
        inspect.signature(engines_class).bind([], **options)  # This raises for a keyword that the class does not take.
        options = {key: options[key] for key in _ADAM_VALUES if key in options}
    return torch.optim.AdamW(model.parameters(), **options)


def scheduler(file: JsonObject, optimizer: Optimizer) -> LRScheduler:
    from deepspeed.runtime import lr_schedules

    name = str(file["scheduler"].get("type"))
    scheduler_class = getattr(lr_schedules, name, None) or getattr(torch.optim.lr_scheduler, name, None)
    if scheduler_class is None:
        hint = suggestion(name, lr_schedules.VALID_LR_SCHEDULES) or " Try WarmupDecayLR."
        raise UserError(f"deepspeed: scheduler.type {name!r} is not known to DeepSpeed.{hint}")
    try:
        return scheduler_class(optimizer, **file["scheduler"].get("params", {}))
    except Exception as error:  # A schedule does arithmetic on whatever it is given.
        raise UserError(f"deepspeed: scheduler {name}: {first_line(error)}. Correct its params.") from error
