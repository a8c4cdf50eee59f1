"""The run's optimizer, built as Trainer builds it, over a few parameters that stand in for the model's."""

import copy
import json
import re
from typing import Any, NamedTuple, TypeAlias, cast

from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.training_args import OptimizerNames

from hf_clm.config.training_options import OurChoice

# An optimizer's keywords, or one of its parameter groups.
Options: TypeAlias = dict[str, Any]

_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")
_KEYS_OF_PARAMETERS = ("params", "model", "optimizer_dict")


class _Choice(NamedTuple):
    optimizer_class: type
    options: Options
    groups: list[Options]


def class_and_options(args: TrainingArguments, model: nn.Module | None = None) -> tuple[type, Options]:
    """Trainer's choice. It hands some numbers in `optim_args` on as text, which would fail at the first step."""
    optimizer_class, options = Trainer.get_optimizer_cls_and_kwargs(args, cast(PreTrainedModel | None, model))
    numbers = {}
    for key, value in options.items():
        if type(value) is str and _NUMBER.fullmatch(value):
            numbers[key] = json.loads(value)
    return optimizer_class, options | numbers


def small_model(like: nn.Module | None = None) -> nn.Module:
    """One small layer, and one more under the name of each linear layer of `like`, for `optim_target_modules`."""
    model = nn.ModuleDict({"stand_in": nn.utils.skip_init(nn.Embedding, 2, 2)})
    if like is not None:
        for name, layer in like.named_modules():
            if isinstance(layer, nn.Linear):
                _add_small_layer(model, name)
    return model


def _add_small_layer(model: nn.Module, dotted_name: str) -> None:
    *parent_names, layer_name = dotted_name.split(".")
    parent = model
    for name in parent_names:
        if not hasattr(parent, name):
            parent.add_module(name, nn.Module())
        parent = parent.get_submodule(name)
    parent.add_module(layer_name, nn.utils.skip_init(nn.Linear, 2, 2))


def changed(args: TrainingArguments, **changes: object) -> TrainingArguments:
    """A copy in which nothing else is settled again."""
    copied = copy.copy(args)
    vars(copied).update(changes)
    return copied


def optimizer(args: TrainingArguments, model: nn.Module) -> Optimizer:
    optimizer_class, options, groups = _choose(args, model)
    # Some optimizers take the model, or an optimizer for each parameter, in place of the groups.
    first_argument = options.pop("model", None) or options.pop("optimizer_dict", None) or groups
    return optimizer_class(first_argument, **options)


def group_settings(args: TrainingArguments, model: nn.Module) -> list[Options]:
    """What each parameter group would be trained with, without the parameters themselves."""
    choice = _choose(args, model)
    settings = []
    for group in choice.groups:
        settings.append(
            {key: value for key, value in (choice.options | group).items() if key not in _KEYS_OF_PARAMETERS}
        )
    return settings


def _choose(args: TrainingArguments, model: nn.Module) -> _Choice:
    if args.optim == OurChoice.MUON:  # It has no settings but those of its AdamW half.
        args = changed(args, optim=OptimizerNames.ADAMW_TORCH)
    optimizer_class, options = class_and_options(args, model)
    groups = options.pop("params", [{"params": list(model.parameters()), "weight_decay": args.weight_decay}])
    return _Choice(optimizer_class, options, groups)
