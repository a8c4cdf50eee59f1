"""The run's optimizer, built as Trainer builds it, over a few parameters that stand in for the model's."""

import copy
import json
import re
from typing import Any

from torch import nn
from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments
from transformers.training_args import OptimizerNames

from hf_clm.config.training_options import OurChoice

_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")


def class_and_options(args: TrainingArguments, model: nn.Module | None = None) -> tuple[type, dict[str, Any]]:
    """Trainer's choice. It hands some of `optim_args` on as text, which fails at the first step."""
    kind, options = Trainer.get_optimizer_cls_and_kwargs(args, model)
    numbers = {key: json.loads(text) for key, text in options.items() if type(text) is str and _NUMBER.fullmatch(text)}
    return kind, options | numbers


def small_model(like: nn.Module | None = None) -> nn.Module:
    """One small layer, and one more under the name of each linear layer of `like`, for `optim_target_modules`."""
    names = [name for name, layer in like.named_modules() if isinstance(layer, nn.Linear)] if like is not None else []
    model = nn.ModuleDict({"stand_in": nn.utils.skip_init(nn.Embedding, 2, 2)})
    for name in names:
        *path, last = name.split(".")
        parent: nn.Module = model
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = parent.get_submodule(part)
        parent.add_module(last, nn.utils.skip_init(nn.Linear, 2, 2))
    return model


def changed(args: TrainingArguments, **changes: object) -> TrainingArguments:
    twin = copy.copy(args)
    vars(twin).update(changes)
    return twin


def _choose(args: TrainingArguments, model: nn.Module) -> tuple[type, dict[str, Any], list[dict[str, Any]]]:
    if args.optim == OurChoice.MUON:  # it has no settings but those of its AdamW half
        args = changed(args, optim=OptimizerNames.ADAMW_TORCH)
    kind, options = class_and_options(args, model)
    groups = options.pop("params", [{"params": list(model.parameters()), "weight_decay": args.weight_decay}])
    return kind, options, groups


def optimizer(args: TrainingArguments, model: nn.Module) -> Optimizer:
    kind, options, groups = _choose(args, model)
    # Some optimizers take the model, or an optimizer for each parameter, in place of the groups.
    subject = options.pop("model", None) or options.pop("optimizer_dict", None) or groups
    return kind(subject, **options)


def group_settings(args: TrainingArguments, model: nn.Module) -> list[dict[str, Any]]:
    """What each parameter group would be trained with."""
    _, options, groups = _choose(args, model)
    return [{**options, **group, "params": None, "model": None, "optimizer_dict": None} for group in groups]
