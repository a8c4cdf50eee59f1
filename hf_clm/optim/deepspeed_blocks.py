"""A DeepSpeed file as its engine will read it. The engine itself starts only once the weights are loaded."""

import copy
import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedConfig

from hf_clm.config import deepspeed_file, launch
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.errors import UserError, first_line, suggestion

_ADAM_VALUES = ("lr", "betas", "eps", "weight_decay")
_ADAM_SWITCHES = ("torch_adam", "adam_w_mode", "fp32_optimizer_states")  # the engine reads these itself


def checked_file(args: ClmTrainingArguments, config: PreTrainedConfig, steps: int | None) -> dict[str, Any]:
    """The file with each "auto" filled in, once DeepSpeed has accepted it. `steps` is None until they are counted."""
    import deepspeed
    from pydantic import ValidationError

    filled = copy.deepcopy(args.hf_deepspeed_config)
    stated = filled.get_value("scheduler.params.total_num_steps")
    if steps is None:
        steps = stated if isinstance(stated, int) else 1000
    elif stated not in (None, "auto", steps):
        length = deepspeed_file.StatedValue("scheduler.params.total_num_steps", "the run's number of steps", stated)
        raise UserError(deepspeed_file.conflict({}, length, steps))
    try:
        filled.trainer_config_finalize(args, SimpleNamespace(config=config), steps)
        # `hf-clm check` may plan for more processes than there are.
        deepspeed.DeepSpeedConfig({key: value for key, value in filled.config.items() if key != "train_batch_size"})
    except ValidationError as error:
        found = "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
        raise UserError(f"deepspeed: {found.removeprefix(': ')}. Correct or remove that in the file.") from error
    except Exception as error:  # DeepSpeed asserts as often as it raises
        raise UserError(f"deepspeed: {first_line(error)}. Correct the file.") from error
    if args.fp16 and not launch.is_planning() and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("deepspeed has no fp16 on this device. Use bf16, or remove fp16.")
    return filled.config


def optimizer(file: dict[str, Any], model: nn.Module) -> Optimizer:
    """DeepSpeed's own optimizers compile a kernel when they are built, so one of torch's takes their place."""
    from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS

    name, options = str(file["optimizer"].get("type")), dict(file["optimizer"]["params"])
    known = [*DEEPSPEED_OPTIMIZERS, *(kind.__name__ for kind in Optimizer.__subclasses__())]
    if name.lower() not in DEEPSPEED_OPTIMIZERS and not hasattr(torch.optim, name):
        hint = suggestion(name.lower(), known) or " Try AdamW."
        raise UserError(f"deepspeed: optimizer.type {name!r} is not known to DeepSpeed.{hint}")
    try:
        if name.lower() in ("adam", "adamw"):
            return _adam(file, model, options)
        if name.lower() in DEEPSPEED_OPTIMIZERS:
            return torch.optim.SGD(model.parameters(), lr=options["lr"])
        return getattr(torch.optim, name)(model.parameters(), **options)
    except Exception as error:  # an optimizer does arithmetic on whatever it is given
        raise UserError(f"deepspeed: optimizer {name}: {first_line(error)}. Correct its params.") from error


def _adam(file: dict[str, Any], model: nn.Module, stated: dict[str, Any]) -> Optimizer:
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    options = {key: value for key, value in stated.items() if key not in _ADAM_SWITCHES}
    if not stated.get("torch_adam"):
        inspect.signature(DeepSpeedCPUAdam if deepspeed_file.offloads(file, "optimizer") else FusedAdam).bind(
            [], **options
        )
        options = {key: options[key] for key in _ADAM_VALUES if key in options}
    return torch.optim.AdamW(model.parameters(), **options)


def scheduler(file: dict[str, Any], optimizer: Optimizer) -> Any:
    from deepspeed.runtime import lr_schedules

    name = str(file["scheduler"].get("type"))
    kind = getattr(lr_schedules, name, None) or getattr(torch.optim.lr_scheduler, name, None)
    if kind is None:
        hint = suggestion(name, lr_schedules.VALID_LR_SCHEDULES) or " Try WarmupDecayLR."
        raise UserError(f"deepspeed: scheduler.type {name!r} is not known to DeepSpeed.{hint}")
    try:
        return kind(optimizer, **file["scheduler"].get("params", {}))
    except Exception as error:  # a schedule does arithmetic on whatever it is given
        raise UserError(f"deepspeed: scheduler {name}: {first_line(error)}. Correct its params.") from error
